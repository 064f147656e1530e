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
from governor.batch.store.attempt import Attempt, Refusal, Start
from governor.batch.store.context import Context
from governor.batch.store.directory import Directory
from governor.batch.store.job import BatchJob, State
from governor.linux import proc
from governor.shim import locate, program, protocol

MAX_REASON = 150  # characters, so that with escapes a note fits in a symbolic link


class Offer(NamedTuple):
    directory: Directory
    job: BatchJob
    context: Context
    spool: Path
    program: bytes  # the name that rules know it by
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
        self.in_line: int | None = in_line  # a pipe, to be closed once the daemon has answered
        self.verdict = b""
        self._take_context()
        self._enter_directory()
        name, *arguments = offer.job.argv_to_run
        try:
            argv = [program.find(name, program.places_of(name)), *arguments]
        except program.CannotRun as problem:
            self.refuse(str(problem), problem.status)
        options = offer.job.options
        memory = offer.job.lane.memory or options.memory  # more, after it has run out
        self.argv = argv
        needs = {b"--memory": memory or 0, b"--cpus": options.cpus or 0}
        needs |= {b"--gpus": options.gpus or 0, b"--gpu-memory": options.gpu_memory or 0}
        super().__init__(argv, needs)
        if options.gpu_ask and options.name:
            self.request.gpu_group = int(locate.digest(options.name.encode()), 16)
        self.request.max_memory = options.max_memory or 0
        self.request.has_place = offer.has_place
        if options.has_lines:
            self.request.argv = [offer.program, arguments[-1]]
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
        self.take_gpus()
        self._enter_directory()  # it may have been removed or replaced during the wait
        self._claim()
        self.offer.context.set_resource_limits()
        problem = program.become(self.argv)
        self.refuse(str(problem), problem.status)

    def _claim(self) -> None:
        """Record that the job starts. This fails if it has been withdrawn."""
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        identities = _identity(os.getpid()), _identity(self.supervisor)
        self.offer.attempt.write(Start(proc.THIS_BOOT, *identities, time.time(), memory))
        self.offer.directory.tell_runners()

    def refuse(
        self, reason: str, status: int = protocol.EXIT_REFUSED, state: State = State.FAILED
    ) -> NoReturn:
        self.offer.attempt.write(Refusal(state, reason[:MAX_REASON]))
        os._exit(status)

    def ask(self) -> tuple[bytes, bytes]:
        self.verdict = b""
        return super().ask()

    def prepare(self, spool: bytes) -> None:
        """Start no anchor, which the supervisor would adopt. The runner holds one."""

    def converse(self, connection: _socket.socket) -> tuple[bytes, bytes]:
        self.verdict, detail = super().converse(connection)
        if self.in_line is not None and self.verdict != protocol.POLL:
            os.close(self.in_line)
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
        if protocol.REMOVED in signal.sigpending():
            self.refuse("", state=State.REMOVED)
        self.refuse(cause)
