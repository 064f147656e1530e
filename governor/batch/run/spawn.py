"""Starting a job that has a place, at about the cost of its program's own start."""

import errno
import os
import posix
import resource
import signal

from governor.batch.store.attempt import Attempt, Intent
from governor.batch.store.context import FILES, Context
from governor.batch.store.job import BatchJob
from governor.linux import proc
from governor.shim import program, protocol

PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EAGAIN, errno.ENOMEM, errno.ENFILE)
INDEX = b"GOVERNOR_INDEX"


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
    """Starts jobs that have one context."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.variables = context.variables()

    def spawn(self, job: BatchJob, attempt: Attempt, output: int) -> int:
        """Return its pid. After an OSError it has not started, and has left no note."""
        try:
            enter_directory(job)
            name, *arguments = job.argv_to_run
            own, posix.environ = posix.environ, self.variables  # for the search
            try:
                path, trail = program.choose(name, program.places_of(name))
            finally:
                posix.environ = own
            added = {INDEX: job.item.encode()} if job.item is not None else {}
            added |= {program.TRAIL: trail} if trail else {}
            attempt.write(Intent(proc.THIS_BOOT))
            return self._become([path, *arguments], self.variables | added, attempt, output)
        except program.CannotRun as problem:
            raise Refused(str(problem), problem.status) from None
        except OSError:
            if attempt.has_started():
                os.unlink(attempt.spawned)
            attempt.erase(Intent)
            raise
        finally:
            os.chdir("/")

    def _become(
        self, argv: list[bytes], variables: dict[bytes, bytes], attempt: Attempt, output: int
    ) -> int:
        actions = [
            (os.POSIX_SPAWN_DUP2, output, 1),
            (os.POSIX_SPAWN_DUP2, output, 2),
            (os.POSIX_SPAWN_OPEN, output, attempt.spawned, os.O_CREAT, 0o600),
            (os.POSIX_SPAWN_CLOSE, output),
        ]
        umask, files = os.umask(self.context.umask), resource.getrlimit(FILES)
        resource.setrlimit(FILES, self.context.resources[FILES])
        try:
            return os.posix_spawn(
                argv[0],
                argv,
                variables,
                file_actions=actions,
                setsid=True,  # or a script's `kill 0` would reach other jobs
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these
            )
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # as execvp does, take it for a script with no `#!`
                return self._become([b"/bin/sh", *argv], variables, attempt, output)
            raise error if error.errno in PASSING else program.failure(argv[0], error) from None
        finally:
            os.umask(umask)
            resource.setrlimit(FILES, files)
