"""Starting a job that has a place, at about the cost of its program's own start."""

import errno
import os
import posix
import resource
import signal
from contextlib import suppress

from governor.batch.run import variables
from governor.batch.store.attempt import Attempt, Intent
from governor.batch.store.context import FILES, Context
from governor.batch.store.job import BatchJob
from governor.linux import proc
from governor.shim import program, protocol

PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EAGAIN, errno.ENOMEM, errno.ENFILE)
RESERVED = 32  # brief jobs for each sync, which on many disks takes longer than such a job


class Refused(Exception):
    """The job cannot be run, now or later."""

    def __init__(self, reason: str, status: int = protocol.EXIT_REFUSED) -> None:
        self.reason, self.status = reason, status


def enter_directory(job: BatchJob) -> None:
    try:
        os.chdir(job.directory)
    except FileNotFoundError:
        raise Refused("its directory has gone") from None
    except OSError as error:
        raise Refused(f"its directory cannot be entered: {error.strerror}") from None


class Spawner:
    """Starts the jobs of one task."""

    def __init__(
        self, jobs: list[BatchJob], context: Context, supervisor: tuple[int, int], trigger: str
    ) -> None:
        self.jobs, self.context, self.trigger = jobs, context, trigger
        self.reserved: dict[int, Attempt] = {}  # by number, with the attempt that stands for them
        self.intent = Intent(proc.THIS_BOOT, supervisor)
        self.trigger_file = -1
        self.variables = context.variables()
        self.found: dict[bytes, tuple[bytes, bytes]] = {}  # by name

    def close(self) -> None:
        self.end_reservation()
        if self.trigger_file >= 0:
            os.close(self.trigger_file)
        os.chdir("/")

    def end_reservation(self) -> None:
        for each in set(self.reserved.values()):
            with suppress(OSError):  # the disk is full, or all its jobs have been settled
                each.end_reservation()
        self.reserved = {}

    def claim(self, job: BatchJob, attempt: Attempt) -> None:
        """Raises FileExistsError if the job has been withdrawn or started."""
        if self.trigger_file < 0:
            self.trigger_file = os.open(self.trigger, os.O_WRONLY | os.O_CREAT, 0o600)
            resource.setrlimit(FILES, self.context.resources[FILES])
        elif job.number not in self.reserved:  # the last job was brief
            first = next(index for index, each in enumerate(self.jobs) if each is job)
            due = self.jobs[first : first + RESERVED]
            numbers = [each.number for each in due if each.token == job.token]
            attempt.reserve(numbers)
            self.reserved = dict.fromkeys(numbers, attempt)
        os.ftruncate(self.trigger_file, attempt.number)
        attempt.claim(self.intent, is_reserved=job.number in self.reserved)

    def spawn(self, job: BatchJob, output: int) -> int:
        """Return its pid. After an error it has not started."""
        try:
            enter_directory(job)
            name, *arguments = job.argv_to_run
            path, trail = self.found.get(name) or self.found.setdefault(name, self._find(name))
            environment = variables.of(job, self.variables)
            environment |= {program.TRAIL: trail} if trail else {}
            return self._become([path, *arguments], environment, output)
        except program.CannotRun as problem:
            raise Refused(str(problem), problem.status) from None

    def _find(self, name: bytes) -> tuple[bytes, bytes]:
        own, posix.environ = posix.environ, self.variables  # the shim's code reads this
        try:
            return program.choose(name, program.places_of(name))
        finally:
            posix.environ = own

    def _become(self, argv: list[bytes], environment: dict[bytes, bytes], output: int) -> int:
        actions = [
            (os.POSIX_SPAWN_DUP2, output, 1),
            (os.POSIX_SPAWN_DUP2, output, 2),
            (os.POSIX_SPAWN_OPEN, output, self.trigger, os.O_WRONLY | os.O_TRUNC, 0),
            (os.POSIX_SPAWN_CLOSE, output),
        ]
        umask = os.umask(self.context.umask)
        try:
            return os.posix_spawn(
                argv[0],
                argv,
                environment,
                file_actions=actions,
                setsid=True,  # or a script's `kill 0` would reach other jobs
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these
            )
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # as execvp does, take it for a script with no `#!`
                return self._become([b"/bin/sh", *argv], environment, output)
            raise error if error.errno in PASSING else program.failure(argv[0], error) from None
        finally:
            os.umask(umask)
