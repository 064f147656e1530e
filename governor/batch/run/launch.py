"""The process of a job that cannot be spawned in a place: it waits for its turn as a shim does.

Such a job needs GPUs, may go to Slurm, or has limits or priorities that its supervisor lacks.
"""

import _socket
import os
import posix
import resource
import signal
import time
from typing import NoReturn

from governor import wrapper
from governor.batch.run import spawn, variables
from governor.batch.run.spawn import Refused
from governor.batch.run.task import Task, request_for
from governor.batch.store import attempt
from governor.batch.store.attempt import Refusal, Start
from governor.batch.store.context import Context
from governor.batch.store.directory import Directory
from governor.batch.store.job import State
from governor.linux import proc
from governor.shim import files, program, protocol


def identity(pid: int) -> tuple[int, int]:
    """Return the pid and start of a process, which may have ended but not been waited for."""
    return pid, int(files.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[19])


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class Launch(wrapper.Turn):
    """Unlike a shim, it runs only when a daemon says so.

    If it exits and has left no note in its attempt, the job is queued again.
    """

    def __init__(self, directory: Directory, task: Task, supervisor: tuple[int, int]) -> None:
        super().__init__([], {})
        self.directory, self.task, self.supervisor = directory, task, supervisor
        self.job = task.jobs[0]
        self.attempt = attempt.of(directory, self.job.label)
        self.verdict = b""

    def run(self, context: Context) -> NoReturn:
        job = self.job
        try:
            self._take(context)
            spawn.enter_directory(job)
            name, *arguments = job.argv_to_run
            self.argv = [program.find(name, program.places_of(name)), *arguments]
            self.request = request_for(job, self.argv, self.task.has_place)
            self.request.joins = True
            self.wait()
            if self.verdict != protocol.RUN:
                os._exit(protocol.EXIT_REFUSED)
            self.take_gpus()
            self._claim()
            context.set_resource_limits()
            raise program.become(self.argv)
        except program.CannotRun as problem:
            self.refuse(str(problem), problem.status)
        except Refused as refused:
            self.refuse(refused.reason)

    def _take(self, context: Context) -> None:
        if escape := context.escape():
            raise Refused(escape)
        context.enter(variables.of(self.job, context.variables()))
        # The shim's code reads this copy. The program gets the real environment, which stays.
        posix.environ.update({b"GOVERNOR_SPOOL": self.task.spool, b"LOAD": b"quiet"})
        posix.environ.pop(b"LC_CTYPE", None)

    def _claim(self) -> None:
        """Record that the job starts. This fails if it has been withdrawn."""
        spawn.enter_directory(self.job)  # it may have been removed or replaced in the wait
        us = identity(os.getpid())
        self.attempt.claim(Start(proc.THIS_BOOT, us, self.supervisor, time.time(), peak_memory()))
        self.directory.tell_runners()

    def refuse(
        self, reason: str, status: int = protocol.EXIT_REFUSED, state: State = State.FAILED
    ) -> NoReturn:
        self.attempt.write(Refusal(state, reason))
        os._exit(status)

    def ask(self) -> tuple[bytes, bytes]:
        self.verdict = b""
        return super().ask()

    def prepare(self, spool: bytes) -> None:
        """Start no anchor, which the supervisor would adopt. The runner holds one."""

    def converse(self, connection: _socket.socket) -> tuple[bytes, bytes]:
        self.verdict, detail = super().converse(connection)
        return self.verdict, detail

    def overflow(self, terms: bytes) -> bytes:
        self._claim()
        shown, self.request.argv = self.request.argv, self.argv
        report = super().overflow(terms)
        self.request.argv = shown
        self.attempt.erase(Start)  # Slurm has not started it, and now never will
        return report

    def give_up(self, cause: str) -> NoReturn:
        if protocol.REMOVED in signal.sigpending():
            self.refuse("", state=State.REMOVED)
        self.refuse(cause)
