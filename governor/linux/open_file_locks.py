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


def take(descriptor: int, is_shared: bool = False) -> bool:
    """Lock a file, and return whether that worked. It does not wait."""
    kind = fcntl.F_RDLCK if is_shared else fcntl.F_WRLCK
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, FLOCK.pack(kind, 0, 0, 0, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_held(path: Path) -> bool:
    try:
        with path.open("rb", buffering=0) as file:
            question = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
            kind: int = FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, question))[0]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    return kind != fcntl.F_UNLCK
