"""One attempt to run a job: its notes decide whether it starts, and say how it ended.

A note is written before the program runs. To withdraw the job, anyone writes a note that counts
only if it is the first. So exactly one of them wins.
"""

import errno
import os
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TypeVar

import msgspec

from governor.batch.store import journal
from governor.batch.store.directory import Directory
from governor.batch.store.job import Result, State
from governor.batch.store.journal import ERASED, NO_JOB, NO_NOTES, RUNNERS_BYTE, WITHDRAWN
from governor.core.errors import Problem
from governor.linux import open_file_locks, proc

TOKEN_LENGTH = 10  # that of the third format's tokens was 8

T = TypeVar("T")


class Intent(msgspec.Struct):
    """A supervisor is about to spawn the job. After a power cut, nobody can say that it has not."""

    boot: str
    supervisor: tuple[int, int]


class Reservation(msgspec.Struct):
    """A supervisor may spawn these brief jobs before their own notes have reached the disk."""

    boot: str
    numbers: list[int]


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


def _name(kind: type) -> str:
    return kind.__name__.lower()


def new_token() -> str:
    return os.urandom(TOKEN_LENGTH // 2).hex()


def of(directory: Directory, label: str) -> "Attempt":
    is_new = len(label.partition(".")[2]) == TOKEN_LENGTH
    return (Attempt if is_new else AttemptDirectory)(directory, label)


class Attempt:
    """Its notes are in the journal that its token names."""

    def __init__(self, directory: Directory, label: str) -> None:
        id_, _, token = label.partition(".")
        self.directory, self.label, self.number = directory, label, int(id_[1:])
        self.journal = journal.at(f"{directory.attempts}/{token}")
        self.lock: int | None = None  # if this process has it

    # Where its notes are

    def _notes(self) -> dict[str, msgspec.Raw]:
        self.journal.catch_up(self.lock)
        return self.last_seen

    @property
    def last_seen(self) -> dict[str, msgspec.Raw]:
        """Its notes, as they were when this process last read the journal."""
        return self.journal.notes.get(self.number, NO_NOTES)

    def _find(self, kind: type) -> bytes | None:
        is_final = kind is Result and _name(kind) in self.last_seen
        found = (self.last_seen if is_final else self._notes()).get(_name(kind))
        return found and bytes(found)

    def _append(self, name: str, note: object, number: int | None = None) -> None:
        with self._file() as descriptor:
            self.journal.append(descriptor, self.number if number is None else number, name, note)

    def _file(self) -> AbstractContextManager[int]:
        return self.journal.opened() if self.lock is None else nullcontext(self.lock)

    def sync(self) -> None:
        with self._file() as descriptor:
            os.fdatasync(descriptor)

    def write(self, note: Note) -> None:
        self._append(_name(type(note)), note)

    def claim(self, note: Intent | Start, is_reserved: bool = False) -> None:
        """Note durably that the job starts. Raises FileExistsError if it is not ours to start."""
        self.write(note)
        if self._find(type(note)) != msgspec.json.encode(note):
            raise FileExistsError(errno.EEXIST, "the job has been withdrawn or started")
        if not is_reserved:
            self.sync()

    def reserve(self, numbers: list[int]) -> None:
        """Stand for jobs of this journal that are about to be claimed, so that one sync will do."""
        self._append(self.label, Reservation(proc.THIS_BOOT, numbers), NO_JOB)
        self.sync()

    def end_reservation(self) -> None:
        self.sync()
        self._append(self.label, ERASED, NO_JOB)

    def _was_reserved_in_a_power_cut(self) -> bool:
        for note in list(self.journal.notes.get(NO_JOB, NO_NOTES).values()):
            with suppress(UnicodeError, msgspec.DecodeError):
                reservation = msgspec.json.decode(note, type=Reservation)
                if reservation.boot != proc.THIS_BOOT and self.number in reservation.numbers:
                    return True
        return False

    def set_time_limit(self, seconds: float) -> None:
        """It is filed under no job, since a job that has a note cannot be claimed."""
        with suppress(FileNotFoundError):
            self._append(f"limit {self.number}", ERASED, NO_JOB)
            self._append(f"limit {self.number}", seconds, NO_JOB)

    def time_limit(self) -> float | None:
        """Return the limit that its owner has set since it was offered."""
        self.journal.catch_up(self.lock)
        note = self.journal.notes.get(NO_JOB, NO_NOTES).get(f"limit {self.number}")
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(note, type=float) if note else None
        return None

    def erase(self, kind: type) -> None:
        with suppress(FileNotFoundError):
            self._append(_name(kind), ERASED)

    def exists(self) -> bool:
        return not (WITHDRAWN in self._notes() or self.journal.has_gone)

    def _close(self) -> bool:
        if not (self._notes() or self._was_reserved_in_a_power_cut()):
            with suppress(FileNotFoundError):
                self._append(WITHDRAWN, True)
        return not self.exists()

    def take_over(self) -> bool:
        """Take the lock, unless someone has it or the attempt has gone."""
        with suppress(FileNotFoundError):
            if open_file_locks.take(lock := self.journal.open(), byte=self.number):
                self.lock = lock
            else:
                os.close(lock)
        return self.lock is not None

    def is_supervised(self) -> bool:
        """Until it has a note, its runner will do. So the notes must be read first."""
        places = [self.number] if self._notes() else [RUNNERS_BYTE, self.number]
        return any(open_file_locks.is_held(self.journal.path, byte) for byte in places)

    # What they mean

    def let_go(self) -> None:
        if self.lock is not None:
            os.close(self.lock)
        self.lock = None

    def has(self, kind: type) -> bool:
        return self._find(kind) is not None

    def read(self, kind: type[T]) -> T | None:
        with suppress(UnicodeError, msgspec.DecodeError):
            return msgspec.json.decode(found, type=kind) if (found := self._find(kind)) else None
        return None

    def has_started(self) -> bool:
        return self.has(Start) or _name(Intent) in self.last_seen

    def withdraw(self) -> bool:
        """Make sure that this attempt never starts. Returns False if it is too late."""
        if (intent := self.read(Intent)) and self._has_been_given_up(intent):
            self.erase(Intent)
        return self._close()

    def _has_been_given_up(self, intent: Intent) -> bool:
        """Whether its supervisor has died before the spawn; see `Directory.trigger`."""
        if intent.boot != proc.THIS_BOOT or self.is_supervised() or len(self._notes()) > 1:
            return False
        with suppress(FileNotFoundError):
            return self.directory.trigger(intent.supervisor).stat().st_size == self.number
        return False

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
        if first := start or self.read(Intent):
            if first.boot != proc.THIS_BOOT:
                result.reason = "the machine was restarted"
                result.ended = max(result.began or 0, proc.epoch_of(0))
            result.began = result.began or result.ended
        elif self._was_reserved_in_a_power_cut():
            result.reason = "the machine was restarted, perhaps just before it began"
        if refusal := self.read(Refusal):
            result.state, result.reason = refusal.state, refusal.reason
        return self.read(Result) or result


class AttemptDirectory(Attempt):
    """An attempt from before the fourth format, whose job may still wait or run.

    Each note is a symbolic link whose target is JSON. Removing the directory withdraws it.
    """

    def __init__(self, directory: Directory, label: str) -> None:
        super().__init__(directory, label)
        self.path = directory.attempts / label

    def _find(self, kind: type) -> bytes | None:
        with suppress(FileNotFoundError):
            return os.readlink(bytes(self.path / _name(kind)))
        return None

    def write(self, note: Note) -> None:
        os.symlink(msgspec.json.encode(note), self.path / _name(type(note)))

    def erase(self, kind: type) -> None:
        (self.path / _name(kind)).unlink(missing_ok=True)

    def set_time_limit(self, seconds: float) -> None:
        raise Problem(f"an earlier release has taken up b{self.number}, so its limit cannot change")

    def exists(self) -> bool:
        return self.path.exists()

    def _close(self) -> bool:
        with suppress(OSError):
            self.path.rmdir()
        return not self.exists()

    def take_over(self, is_shared: bool = False) -> bool:
        with suppress(FileNotFoundError):
            if open_file_locks.flock(lock := os.open(self.path, os.O_RDONLY), is_shared):
                self.lock = lock
            else:
                os.close(lock)
        return self.lock is not None

    def is_supervised(self) -> bool:
        is_free = (probe := AttemptDirectory(self.directory, self.label)).take_over(is_shared=True)
        probe.let_go()
        return not is_free and self.exists()
