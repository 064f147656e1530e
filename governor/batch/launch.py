"""A batch job's own process: it waits for its turn as a shim does, and becomes the program."""

import _socket
import os
import posix
import resource
import signal
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

from governor import wrapper
from governor.batch.attempt import Attempt, Refusal, Start
from governor.batch.context import Context, find_program
from governor.batch.directory import Directory
from governor.batch.job import BatchJob, State
from governor.jobs.spool import boot_id
from governor.kernel import proc
from governor.shim import program, protocol

MAX_REASON = 150  # characters, so that with escapes a note fits in a symbolic link


class Offer(NamedTuple):
    directory: Directory
    job: BatchJob
    context: Context
    spool: Path
    has_place: bool  # its owner has said how many such jobs may run at once

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.directory, self.job.label)


def _identity(pid: int) -> tuple[int, int]:
    if (process := proc.find(pid)) is None:
        raise ProcessLookupError(pid)
    return pid, process.start


class Launch(wrapper.Turn):
    """Unlike a shim, it runs only when a daemon says so.

    If it exits and has left no note in its attempt, the job is queued again.
    """

    def __init__(self, offer: Offer, supervisor: int, in_line: int) -> None:
        self.offer = offer
        self.supervisor = supervisor
        self.in_line: int | None = in_line  # closing it tells the runner to offer the next job
        self.verdict = b""
        self._take_context()
        self._enter_directory()
        name, *arguments = offer.job.argv_to_run
        try:
            argv = [find_program(name), *arguments]
        except program.CannotRun as problem:
            self.refuse(str(problem), problem.status)
        options = offer.job.options
        memory = offer.job.lane.memory or options.memory  # more, after it has run out
        self.argv = argv
        super().__init__(argv, {b"--memory": memory or 0, b"--cpus": options.cpus or 0})
        self.request.has_place = offer.has_place
        if options.shell:  # rules know the lines of a file as `sh`, whichever shell runs them
            self.request.argv = offer.job.argv
        self.request.shell = offer.job.label.encode()

    def _take_context(self) -> None:
        if escape := self.offer.context.escape():
            self.refuse(escape)
        self.offer.context.enter()
        if self.offer.job.item is not None:
            os.environb[b"GOVERNOR_INDEX"] = self.offer.job.item.encode()
        # The shim's code reads this copy. The program gets the real environment, which stays.
        posix.environ.update({b"GOVERNOR_SPOOL": bytes(self.offer.spool), b"LOAD": b"quiet"})
        posix.environ.pop(b"LC_CTYPE", None)

    def _enter_directory(self) -> None:
        try:
            os.chdir(self.offer.job.directory)
        except FileNotFoundError:
            self.refuse("its directory has gone")
        except OSError as error:
            self.refuse(f"its directory cannot be entered: {error.strerror}")

    def run(self) -> NoReturn:
        self.wait()
        if self.verdict != protocol.RUN:
            os._exit(protocol.EXIT_REFUSED)
        self._enter_directory()  # it may have been removed or replaced during the wait
        self._claim()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        self.offer.context.set_resource_limits()
        problem = program.become(self.argv)
        self.refuse(str(problem), problem.status)

    def _claim(self) -> None:
        """Record that the job starts. This fails if it has been withdrawn."""
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        identities = _identity(os.getpid()), _identity(self.supervisor)
        self.offer.attempt.write(Start(boot_id(), *identities, time.time(), memory))
        self.offer.directory.tell_runners()

    def refuse(
        self, reason: str, status: int = protocol.EXIT_REFUSED, state: State = State.FAILED
    ) -> NoReturn:
        self.offer.attempt.write(Refusal(state, reason[:MAX_REASON]))
        os._exit(status)

    def ask(self) -> tuple[bytes, bytes]:
        self.verdict = b""
        return super().ask()

    def converse(self, connection: _socket.socket) -> tuple[bytes, bytes]:
        self.verdict, detail = super().converse(connection)
        if self.in_line is not None and self.verdict != protocol.POLL:
            os.close(self.in_line)  # now, since we are frozen as soon as we hang up
            self.in_line = None
        return self.verdict, detail

    def overflow(self, terms: bytes) -> bytes:
        self._enter_directory()
        self._claim()
        shown, self.request.argv = self.request.argv, self.argv
        report = super().overflow(terms)
        self.request.argv = shown
        self.offer.attempt.erase(Start)  # Slurm has not started it, and now never will
        return report

    def give_up(self, cause: str) -> NoReturn:
        if cause == protocol.REMOVED_CAUSE.decode():
            self.refuse("", state=State.REMOVED)
        self.refuse(cause)
