"""Where a user's batch queue is kept, and how its runner is woken or started.

Every command imports this, so it imports little.
"""

import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path

from governor.config import paths
from governor.shim import files

LOOK = b"l"  # to the runner: something has changed
START_DAEMON = b"s"  # the same, and it may start a daemon even after `ctl stop`
JOIN_ONLY = b"j"  # to a new runner: a service is starting the daemon, so wait for that one


def sync(directory: Path) -> None:
    """Make a directory's entries survive a power cut."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Directory:
    """One host's queue. A home directory may be shared between hosts."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or paths.user_state() / "batch" / os.uname().nodename
        self.database = self.path / "jobs.db"
        self.attempts = self.path / "attempts"
        self.outputs = self.path / "output"
        self.lock_file = self.path / "lock"  # the runner holds it, and writes its pid in it
        self.pipe = self.path / "wake"  # a FIFO that exists while there may be work
        self.problem = self.path / "problem"  # why the runner can start nothing just now
        self.errors = self.path / "errors"

    def exists(self) -> bool:
        """Whether this user has a queue. After `su`, HOME can still be another user's."""
        try:
            return self.database.stat().st_uid == os.geteuid()
        except OSError:
            return False

    def create(self) -> None:
        for each in (*self.path.parents[1::-1], self.path, self.attempts, self.outputs):
            each.mkdir(0o700, parents=True, exist_ok=True)
        # Not opened if it exists: closing it would drop this process's SQLite locks.
        with suppress(FileExistsError):
            self.database.touch(0o600, exist_ok=False)
            sync(self.path.parent)

    def output(self, number: int) -> Path:
        return self.outputs / f"b{number}"

    def expect_work(self) -> None:
        with suppress(FileExistsError):
            os.mkfifo(self.pipe, 0o600)
            sync(self.path)

    def lock(self) -> int | None:
        """Take the runner's lock and return its descriptor, unless another process has it."""
        descriptor = os.open(self.lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        os.ftruncate(descriptor, 0)
        return descriptor

    def runner(self) -> int | None:
        """Return the pid of the runner, if one is listening."""
        pid = files.read(str(self.lock_file)) if self.tell_runner(b"") else b""
        return int(pid) if pid else None

    def obstacle(self) -> str:
        """Return the runner's reason for starting nothing, if it has one."""
        return files.read(str(self.problem)).decode(errors="replace")

    def tell_runner(self, message: bytes = LOOK) -> bool:
        """Return whether a runner is listening."""
        try:
            descriptor = os.open(self.pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:  # ENXIO: nobody reads it
            return False
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(descriptor, message)
        os.close(descriptor)
        return True

    def resume(self, message: bytes = LOOK) -> bool:
        """Wake the runner, or start one if there may be work. Returns whether it started one."""
        if not (self.exists() and self.pipe.exists()):
            return False
        if message == START_DAEMON:
            self.problem.unlink(missing_ok=True)  # the runner is about to try again
        if self.tell_runner(message):
            return False
        if (lock := self.lock()) is None:  # one is starting, or ending and about to look again
            return False

        import subprocess

        try:
            with open(os.open(self.errors, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)) as log:
                subprocess.Popen(
                    [sys.executable, "-EP", "-m", "governor", "runner", self.path, message],
                    stdin=lock,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    start_new_session=True,
                )
        finally:
            os.close(lock)
        return True
