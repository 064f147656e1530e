"""One attempt to run a job: a directory that decides whether it starts, and says how it ended.

The job's process puts a note in the directory before it runs the program. To withdraw the job,
anyone removes the directory, which works only while it is empty. So exactly one of them wins.

A note is a symbolic link whose target is JSON, since a link appears whole or not at all.
"""

import errno
import fcntl
import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from governor.batch.store.directory import Directory, sync
from governor.batch.store.job import Result, State
from governor.linux import proc
from governor.linux.open_file_locks import flock

T = TypeVar("T")


class Start(msgspec.Struct):
    boot: str
    process: tuple[int, int]  # pid and start
    supervisor: tuple[int, int]
    began: float
    memory: int  # bytes that the process had used before it became the program

    def is_alive(self) -> bool:
        return self.boot == proc.THIS_BOOT and proc.find(*self.process) is not None


class Refusal(msgspec.Struct):
    """Why the program could not be run, or why it was ended while it had no supervisor."""

    state: State
    reason: str


class Waiter(msgspec.Struct):
    """A `governor wait` inside the job, which waits for all jobs."""

    process: tuple[int, int]


NOTES: dict[type, str] = {Start: "start", Refusal: "refusal", Result: "result", Waiter: "waiter"}


class Attempt:
    def __init__(self, directory: Directory, label: str) -> None:
        self.path: Path = directory.attempts / label

    def create(self) -> int:
        """Make the directory, and return the lock that its supervisor is to hold."""
        self.path.mkdir(0o700, parents=True)
        fcntl.flock(lock := os.open(self.path, os.O_RDONLY), fcntl.LOCK_EX)
        return lock

    def take_over(self, is_shared: bool = False) -> int | None:
        """Return the lock, unless a supervisor or a stand-in has it, or the attempt has gone."""
        with suppress(FileNotFoundError):
            if flock(lock := os.open(self.path, os.O_RDONLY), is_shared):
                return lock
            os.close(lock)
        return None

    def write(self, note: Start | Refusal | Result | Waiter) -> None:
        """Add a note, durably. Raises FileNotFoundError if the attempt has been withdrawn."""
        if isinstance(note, Start):  # a job whose attempt a power cut erased would run again
            sync(self.path.parent)
        os.symlink(msgspec.json.encode(note), self._place(type(note)))
        sync(self.path)

    def read(self, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode(os.readlink(bytes(self._place(kind))), type=kind)
        except (FileNotFoundError, UnicodeError, msgspec.DecodeError):
            return None

    def has_started(self) -> bool:
        return self._place(Start).is_symlink()

    def age(self) -> float:
        """Return the seconds since it was made or got its last note."""
        try:
            return abs(time.time() - self.path.stat().st_mtime)
        except FileNotFoundError:
            return math.inf

    def erase(self, kind: type) -> None:
        self._place(kind).unlink(missing_ok=True)

    def _place(self, kind: type) -> Path:
        return self.path / NOTES[kind]

    def withdraw(self) -> bool:
        """Make sure that this attempt never starts. Returns False if it is too late."""
        try:
            self.path.rmdir()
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
        return lock is None and self.path.exists()

    def is_over(self) -> bool:
        if self.read(Result):
            return True
        if self.is_supervised():
            return False
        start = self.read(Start)
        return not (start and start.is_alive())

    def result(self) -> Result:
        """Return the result of an attempt that is over, and could not be withdrawn."""
        if result := self.read(Result):
            return result
        result = Result(State.INTERRUPTED, time.time(), "its supervisor was killed")
        if start := self.read(Start):
            result.pid, result.began = start.process[0], start.began
            if start.boot != proc.THIS_BOOT:
                result.reason = "the machine was restarted"
                result.ended = max(start.began, proc.epoch_of(0))
        if refusal := self.read(Refusal):
            result.state, result.reason = refusal.state, refusal.reason
        return result

    def delete(self) -> None:
        with suppress(OSError):
            for note in self.path.iterdir():
                note.unlink()
            self.path.rmdir()
