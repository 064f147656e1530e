"""A file of notes on the jobs that a runner has taken up together. Anyone may append to it.

The order of its lines settles every race: the first note of each kind counts, and a job can be
claimed or withdrawn only while it has no note. A line that was cut short is no JSON, and so counts
for nothing. A file for each note would cost a brief job more than its program does.
"""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import msgspec
from msgspec import Raw

from governor.linux import open_file_locks

CLAIM, WITHDRAWN = "intent", "withdrawn"  # the kinds of note that must be a job's first
ERASED = Raw(b"null")
RUNNERS_BYTE = 0  # its runner locks this one, and a job's supervisor the one with the job's number
NO_JOB = 0  # the number for a note on several
NO_NOTES: dict[str, Raw] = {}

_decode = msgspec.json.Decoder(tuple[int, str, Raw]).decode


class Journal:
    def __init__(self, path: str) -> None:
        self.path = path
        self.notes: dict[int, dict[str, Raw]] = {}  # by job and kind, as far as it has been read
        self.has_gone = False
        self._offset = 0
        self._reading = threading.Lock()

    def create(self) -> int:
        """Make the file, and return the lock that its runner is to hold."""
        lock = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        open_file_locks.take(lock, byte=RUNNERS_BYTE)
        return lock

    def open(self) -> int:
        return os.open(self.path, os.O_RDWR | os.O_APPEND)

    @contextmanager
    def opened(self) -> Iterator[int]:
        descriptor = self.open()
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def append(self, descriptor: int, number: int, kind: str, note: object) -> None:
        line = b"\n" + msgspec.json.encode((number, kind, note))
        if os.write(descriptor, line) < len(line):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def catch_up(self, descriptor: int | None = None) -> None:
        """Read what has been appended."""
        with self._reading:
            try:
                own = os.open(self.path, os.O_RDONLY) if descriptor is None else descriptor
            except FileNotFoundError:
                self.has_gone = True
                return
            try:
                new = os.pread(
                    own, max(os.lseek(own, 0, os.SEEK_END) - self._offset, 0), self._offset
                )
            finally:
                if descriptor is None:
                    os.close(own)
            self._offset += len(new)
            is_whole, line = True, b""
            for line in filter(None, new.split(b"\n")):
                is_whole = self._apply(line)
            if not is_whole:  # the rest of it may be on its way
                self._offset -= len(line) + new.endswith(b"\n")

    def _apply(self, line: bytes) -> bool:
        try:
            number, kind, note = _decode(line)
        except (UnicodeError, msgspec.DecodeError):
            return False
        notes = self.notes.setdefault(number, {})
        if note == ERASED:
            notes.pop(kind, None)
        elif not (notes and (kind in (CLAIM, WITHDRAWN) or WITHDRAWN in notes)):
            notes.setdefault(kind, note)
        return True


at = lru_cache(64)(Journal)
