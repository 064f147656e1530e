"""Locks that belong to an open file. Unlike flock's, `take`'s can be tested without being taken."""

import fcntl
import os
import struct
from pathlib import Path

FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length and pid


def flock(descriptor: int, is_shared: bool = False) -> bool:
    """Lock a file or a directory, and return whether that worked. It does not wait."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _request(kind: int, byte: int | None) -> bytes:
    return FLOCK.pack(kind, os.SEEK_SET, byte or 0, byte is not None, 0)


def take(descriptor: int, is_shared: bool = False, byte: int | None = None) -> bool:
    """Lock a file or one byte of it, and return whether that worked. It does not wait."""
    kind = fcntl.F_RDLCK if is_shared else fcntl.F_WRLCK
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _request(kind, byte))
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_held(path: Path | str, byte: int | None = None) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            question = _request(fcntl.F_WRLCK, byte)
            kind: int = FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, question))[0]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    return kind != fcntl.F_UNLCK
