"""The time that counts towards a job's limit: that in which the governor lets it work."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from governor.api import api
from governor.core import text
from governor.core.errors import Problem
from governor.linux import pauses
from governor.report import view

WATCH_S = 0.2  # between looks at a job that waits, or has a time limit
LONGEST_STEP_S = 1.0  # after a longer gap between two looks, the job may have been paused with us
ASK_FIRST_S = 0.5  # a shorter job is not worth a question about the rules
ASK_EVERY_S = 5.0  # a new daemon does not know how long inner jobs waited under the last


class Clock:
    def __init__(self, pid: int, spools: list[Path] | None, limit: float | None) -> None:
        self.limit = self.asked_for = limit
        self.knows_limit = limit is not None  # else a rule may have one
        self.pid = pid
        self.spools = spools
        self.inner_waits = 0.0  # the daemon's last figure
        self.reset()

    def reset(self) -> None:
        self.ran = 0.0
        self.looked = time.monotonic()
        self.asked = self.looked + ASK_FIRST_S - ASK_EVERY_S

    def catch_up(self) -> None:
        """Count the time for which the job has run already, if the daemon knows it."""
        with suppress(Problem):
            known = (job.ran for job in view.queue(self.spools) if job.pid == self.pid)
            self.ran, self.inner_waits = next(known, self.ran), 0.0

    def change(self, limit: float | None) -> None:
        """Take a new limit, if there is one. A job that had none has not been timed."""
        if not limit or limit == self.asked_for:
            return
        if not self.is_needed:
            now = time.monotonic()
            self.ran, self.looked = self.ran + now - self.looked, now
            self.catch_up()
        self.limit, self.asked_for, self.knows_limit = limit, limit, True

    def reason(self) -> str:
        return f"its limit was {text.duration(self.limit or 0)}"

    @property
    def is_needed(self) -> bool:
        return self.limit is not None or not self.knows_limit

    def is_up(self) -> bool:
        """Count the time since the last call. Call it several times a second."""
        now = time.monotonic()
        if not pauses.is_paused(self.pid):
            self.ran += min(now - self.looked, LONGEST_STEP_S)
        self.looked = now
        if self._has_reached_limit() or now - self.asked >= ASK_EVERY_S:
            self.asked = now
            with suppress(Problem):
                self._ask_daemon()
        return self._has_reached_limit()

    def _has_reached_limit(self) -> bool:
        return self.limit is not None and self.ran >= self.limit

    def _ask_daemon(self) -> None:
        answer = api.ask(api.Request("timing", ids=[self.pid]), self.spools)
        timing = msgspec.convert(answer, api.Timing)
        total = timing.inner_waits
        new = total - self.inner_waits if total >= self.inner_waits else total
        self.ran, self.inner_waits = max(self.ran - new, 0.0), total
        limits = filter(None, (self.asked_for or timing.time_limit, timing.most_time))
        self.limit, self.knows_limit = min(limits, default=None), True
