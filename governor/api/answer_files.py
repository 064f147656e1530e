"""Writing the files of `answers.py`, when a command knocks."""

import fcntl
import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from governor.api.answers import DIRECTORY, KNOCK, PUBLIC, Answers
from governor.jobs.spool import log, replace
from governor.linux.exec_events import IN_OPEN, FileOpens
from governor.linux.timer import Reader
from governor.report.history import History
from governor.report.reports import Reports, as_seen_by

REST_FACTOR = 9  # anyone can knock, so answering takes at most a tenth of the daemon's time
LEAST_REST_S = 0.1  # and it wakes the daemon at most ten times a second
NOBODY = -1
UNKNOWN = {
    "freezer": "unknown",
    "priority": "unknown",
    "notes": ["this sandbox forbids Unix sockets, so the daemon cannot tell which terminal asks"],
}


class AnswerFiles:
    def __init__(
        self, spool: Path, reports: Reports, history: History, status: Callable[[], dict[str, Any]]
    ) -> None:
        self.directory = spool / DIRECTORY
        self.reports = reports
        self.history = history
        self.status = status
        self.opened = ExitStack()

    def open(self) -> None:
        self.close()
        knock = self.directory / KNOCK
        events = self.opened.enter_context(closing(FileOpens(bytes(knock), IN_OPEN)))
        try:
            self.directory.mkdir(0o755, exist_ok=True)
            replace(knock, b"", 0o600)
            fcntl.flock(self.opened.enter_context(knock.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not events.watch():
                raise OSError("inotify is not available")
            knock.chmod(0o644)  # only now, since whoever can open a lock can hold it
        except OSError as error:
            log.warning("commands in a sandbox will get no answer: %s", error)
            self.close()
            return
        self.opened.callback(Reader(events.descriptor, lambda: self._answer(events)).close)

    def close(self) -> None:
        self.opened.close()

    def _answer(self, events: FileOpens) -> float:
        """Return how long to rest. The kernel merges the knocks meanwhile."""
        began = time.monotonic()
        events.drain()
        queue = self.reports.queue(None)
        self.write_own(queue)
        public = Answers(self.status() | UNKNOWN, [as_seen_by(NOBODY, job) for job in queue])
        with suppress(OSError):
            replace(self.directory / PUBLIC, msgspec.json.encode(public), 0o644)
        return max(LEAST_REST_S, REST_FACTOR * (time.monotonic() - began))

    def write_own(self, queue: list[dict[str, Any]]) -> None:
        """Write each user's file. It also lets them read their history once root's daemon ends."""
        own: defaultdict[int, Answers] = defaultdict(Answers)
        for job in queue:
            own[job["uid"]].queue.append(job)
        for entry in self.history.of([]):
            own[entry.get("uid", os.geteuid())].history.append(entry)
        with suppress(OSError):
            for path in self.directory.glob("[0-9]*"):
                if path.name not in map(str, own):
                    path.unlink()
        for uid, answers in own.items():
            with suppress(OSError):
                replace(self.directory / str(uid), msgspec.json.encode(answers), reader=uid)
