"""One attempt to run a job: a directory that decides whether it starts, and says how it ended.

A note is put in the directory before the program runs. To withdraw the job, anyone removes the
directory, which works only while it is empty. So exactly one of them wins.

A note is a symbolic link, named after its class, whose target is JSON, since a link appears
whole or not at all.
"""

import errno
import fcntl
import os
import time
from contextlib import suppress
from typing import TypeVar

import msgspec

from governor.batch.store.directory import Directory, sync
from governor.batch.store.job import Result, State
from governor.linux import proc
from governor.linux.open_file_locks import flock

T = TypeVar("T")


class Intent(msgspec.Struct):
    """A supervisor is about to spawn the job. After a power cut, nobody can say that it has not."""

    boot: str


class Start(msgspec.Struct):
    boot: str
    process: tuple[int, int]  # pid and start
    supervisor: tuple[int, int]
    began: float
    memory: int  # bytes that the process had used before it became the program

    def is_alive(self) -> bool:
        return self.boot == proc.THIS_BOOT and proc.find(*self.process) is not None


class Refusal(msgspec.Struct):
    """Why the program could not be run, or why someone other than its supervisor ends it."""

    state: State
    reason: str


class Waiter(msgspec.Struct):
    """A `governor wait` inside the job, which waits for all jobs."""

    process: tuple[int, int]


Note = Intent | Start | Refusal | Result | Waiter


class Attempt:
    """Its paths are strings, since pathlib would cost a brief job more than the system calls do."""

    def __init__(self, directory: Directory, label: str) -> None:
        self.path = f"{directory.attempts}/{label}"
        self.spawned = f"{self.path}/spawned"  # a file that the job's process makes before its exec

    def create(self) -> int:
        """Make the directory, and return the lock that its runner or supervisor is to hold."""
        os.mkdir(self.path, 0o700)
        fcntl.flock(lock := os.open(self.path, os.O_RDONLY), fcntl.LOCK_EX)
        return lock

    def exists(self) -> bool:
        return os.access(self.path, os.F_OK)

    def take_over(self, is_shared: bool = False) -> int | None:
        """Return the lock, unless someone has it, or the attempt has gone."""
        with suppress(FileNotFoundError):
            if flock(lock := os.open(self.path, os.O_RDONLY), is_shared):
                return lock
            os.close(lock)
        return None

    def write(self, note: Note, is_durable: bool = True) -> None:
        """Add a note. Raises FileNotFoundError if the attempt has been withdrawn."""
        os.symlink(msgspec.json.encode(note), self._place(type(note)))
        if is_durable:
            sync(self.path)

    def has(self, kind: type) -> bool:
        return os.access(self._place(kind), os.F_OK, follow_symlinks=False)

    def read(self, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode(os.readlink(os.fsencode(self._place(kind))), type=kind)
        except (FileNotFoundError, UnicodeError, msgspec.DecodeError):
            return None

    def has_started(self) -> bool:
        return self.has(Start) or os.access(self.spawned, os.F_OK)

    def erase(self, kind: type) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._place(kind))

    def _place(self, kind: type) -> str:
        return f"{self.path}/{kind.__name__.lower()}"

    def withdraw(self) -> bool:
        """Make sure that this attempt never starts. Returns False if it is too late."""
        is_given_up = self.has(Intent) and not (self.is_supervised() or self.has_started())
        if is_given_up and self.read(Intent) == Intent(proc.THIS_BOOT):
            self.erase(Intent)
        try:
            os.rmdir(self.path)
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        return True

    def is_supervised(self) -> bool:
        if (lock := self.take_over(is_shared=True)) is not None:
            os.close(lock)
        return lock is None and self.exists()

    def is_over(self) -> bool:
        if self.has(Result):
            return True
        if self.is_supervised():
            return False
        start = self.read(Start)
        return not (start and start.is_alive())

    def result(self) -> Result:
        """Return the result of an attempt that is over, and could not be withdrawn."""
        result = Result(State.INTERRUPTED, time.time(), "its supervisor was killed")
        if start := self.read(Start):
            result.pid, result.began = start.process[0], start.began
        elif self.has(Intent):
            result.began = os.lstat(self._place(Intent)).st_mtime
        if (first := start or self.read(Intent)) and first.boot != proc.THIS_BOOT:
            result.reason = "the machine was restarted"
            result.ended = max(result.began or 0, proc.epoch_of(0))
        if refusal := self.read(Refusal):
            result.state, result.reason = refusal.state, refusal.reason
        return self.read(Result) or result

    def delete(self) -> None:
        with suppress(OSError):
            for name in os.listdir(self.path):
                os.unlink(f"{self.path}/{name}")
            os.rmdir(self.path)
