"""Keeping the spool in order: its sockets, its listing and history, and making it again."""

import socket
from collections.abc import Callable
from contextlib import suppress

from governor.core.errors import Problem
from governor.core.job import Job
from governor.jobs import guardian
from governor.jobs.background_file import BackgroundFile
from governor.jobs.registry import Observer, Registry
from governor.jobs.spool import Spool, log, replace
from governor.linux.timer import Timer
from governor.report.history import History
from governor.service.life import Life
from governor.shim import locate

PUBLISH_AFTER_S = 1.0


class Upkeep(Observer):
    def __init__(
        self,
        life: Life,
        spool: Spool,
        registry: Registry,
        history: History,
        listing: Callable[[], bytes],
        listen: Callable[[socket.socket, socket.socket], None],
    ) -> None:
        """`listen` is given the sockets for shims and for control, in place of earlier ones."""
        self.life, self.listen = life, listen
        self.spool = spool
        self.registry = registry
        self.history = history
        self.listing = listing
        self.timer = Timer(self._publish)
        self.copy = BackgroundFile(history.prepare_copy, "the history will end with this boot", 0)

    def open(self) -> None:
        self.spool.sign_lock()
        self.spool.mark(locate.RESCUE_COMMAND, guardian.COMMAND)
        self.listen(*self.spool.listen())
        self.write_listing(b"")

    async def close(self) -> None:
        self.history.flush()
        self.copy.changed()
        await self.copy.close()

    def write_listing(self, content: bytes) -> None:
        with suppress(OSError):
            replace(self.spool.path / "list", content, 0o644)

    def changed(self, job: Job) -> None:
        self.timer.within(PUBLISH_AFTER_S)

    def ended(self, job: Job) -> None:
        self.history.add(job)
        self.changed(job)

    def _publish(self) -> None:
        self.repair()
        if not self.life.is_ending:
            self.history.flush()
            self.copy.changed()
            self.write_listing(self.listing())

    def repair(self) -> None:
        """Make a deleted spool again, or nobody could reach the daemon or recover its jobs."""
        if self.life.is_ending or self.spool.is_intact():
            return
        try:
            if not self.spool.path.parent.exists():
                raise Problem("the directory above it is gone too")
            self.spool.create()
            self.spool.unlock()
            if not self.spool.lock():
                raise Problem("another daemon has it")
            self.spool.start_log()
            self.open()
        except (OSError, Problem) as error:
            log.error("the spool was deleted, and cannot be made again: %s; all jobs run", error)
            self.life.end(let_go=True)
            return
        log.warning("the spool was deleted, and has been made again")
        for job in self.registry.jobs.values():
            self.registry.record(job)
