"""A runner's post: the lock that it holds, and the pipe that wakes it.

A process cannot shed a hard ulimit, a nice value or a namespace. So a job is started by a runner
that has inherited the same as its `submit`, and each kind of inheritance has a post of its own.

Two runners at one post would be wasteful but safe, since the store gives a job to only one.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from governor.config.machine import pid_namespace
from governor.linux import open_file_locks, pauses, proc
from governor.shim import files, locate

STARTING_S = 10.0  # from taking the lock to starting the runner, on a very slow machine


def own_key() -> str:
    """Return the name of the post that suits the jobs of this process."""
    from governor.batch.store import limits
    from governor.linux import inheritance

    cgroups = (limit.cgroup for limit in limits.of(os.getpid()))
    return locate.digest(b"\0".join([inheritance.fingerprint(), *cgroups])).decode()


class Post:
    def __init__(self, posts: Path, key: str) -> None:
        self.key = key
        self.pipe = posts / key  # a FIFO that exists while there may be work for this post
        self.lock_file = posts / f"{key}.lock"

    def open(self) -> bool:
        """Note that there may be work. Returns whether that is new."""
        self.pipe.parent.mkdir(0o700, exist_ok=True)
        try:
            os.mkfifo(self.pipe, 0o600)
        except FileExistsError:
            return False
        return True

    def close(self) -> None:
        self.pipe.unlink(missing_ok=True)
        self.lock_file.unlink(missing_ok=True)

    def take(self) -> int | None:
        """Take the lock and return its descriptor, unless a working runner has it."""
        if open_file_locks.is_held(self.lock_file):
            if self.is_attended():
                return None
            self.lock_file.unlink(missing_ok=True)  # its holder leaves when it notices
        self.open()
        lock = os.open(self.lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        if not open_file_locks.is_held(self.lock_file):
            os.ftruncate(lock, 0)  # first, or the last runner's signature would seem to be ours
        if open_file_locks.take(lock):
            return lock
        os.close(lock)
        return None

    def is_held_by(self, lock: int) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(lock), self.lock_file.stat())
        return False

    def sign(self, lock: int, pid: int) -> None:
        with suppress(OSError):  # a full disk
            if runner := proc.find(pid):
                os.pwrite(lock, f"{pid} {runner.start} {pid_namespace()}".ljust(64).encode(), 0)

    def _signature(self) -> list[str]:
        return files.read(str(self.lock_file)).decode(errors="replace").split()

    def is_out_of_sight(self) -> bool:
        """Whether its runner is in another pid namespace."""
        return self._signature()[2:] not in ([], [pid_namespace()])

    def runner(self) -> proc.Process | None:
        with suppress(ValueError):
            pid, start, namespace = self._signature()
            return proc.find(int(pid), int(start)) if namespace == pid_namespace() else None
        return None

    def is_attended(self) -> bool:
        """Whether a runner works here, or is about to. One that was stopped is continued."""
        if not open_file_locks.is_held(self.lock_file):
            return False
        if runner := self.runner():
            if runner.stopped:
                proc.send(runner.pid, runner.start, signal.SIGCONT)
            return not pauses.is_frozen(runner.pid)
        with suppress(FileNotFoundError):
            return self.tell(b"") or time.time() - self.lock_file.stat().st_mtime < STARTING_S
        return False

    def tell(self, message: bytes) -> bool:
        """Return whether a runner is listening."""
        try:
            descriptor = os.open(self.pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:  # ENXIO: nobody reads it
            return False
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(descriptor, message)
        os.close(descriptor)
        return True
