"""The time that counts towards a job's limit: that in which the governor lets it work."""

import time
from contextlib import suppress
from pathlib import Path

from governor.core.errors import Problem
from governor.jobs import api
from governor.kernel import pauses

LONGEST_STEP_S = 1.0  # after a longer gap between two looks, the job may have been paused with us
ASK_EVERY_S = 5.0  # a new daemon does not know how long inner jobs waited under the last


class Clock:
    def __init__(self, pid: int, spool: Path) -> None:
        self.pid = pid
        self.spool = spool
        self.inner_waits = 0.0  # the daemon's last figure
        self.reset()

    def reset(self) -> None:
        self.ran = 0.0
        self.looked = self.asked = time.monotonic()

    def has_reached(self, limit: float) -> bool:
        """Count the time since the last call. Call it several times a second."""
        now = time.monotonic()
        if not pauses.is_paused(self.pid):
            self.ran += min(now - self.looked, LONGEST_STEP_S)
        self.looked = now
        if self.ran >= limit or now - self.asked >= ASK_EVERY_S:
            self.asked = now
            self._deduct_inner_waits()
        return self.ran >= limit

    def _deduct_inner_waits(self) -> None:
        with suppress(Problem):
            total = float(api.ask(api.Request("inner_waits", ids=[self.pid]), [self.spool]))
            new = total - self.inner_waits if total >= self.inner_waits else total
            self.ran, self.inner_waits = max(self.ran - new, 0.0), total
