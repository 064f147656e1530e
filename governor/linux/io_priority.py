"""This process's I/O priority, as a class and a level.

psutil serves on any machine, but importing it takes longer than all the work of a `submit`.
"""

import ctypes
import os
import sys
from contextlib import suppress

SYS_IOPRIO_SET = {"x86_64": 251, "aarch64": 30, "riscv64": 30}  # `ioprio_get` is the next one
WHO_PROCESS = 1
CLASS_SHIFT = 13
LEVEL_MASK = 7
WITH_LEVELS = (1, 2)  # the real-time and best-effort classes

_number = SYS_IOPRIO_SET.get(os.uname().machine) if sys.maxsize > 2**32 else None
_syscall = ctypes.CDLL(None).syscall


def current() -> tuple[int, int]:
    if _number:
        value = max(_syscall(*map(ctypes.c_long, (_number + 1, WHO_PROCESS, 0))), 0)
        io_class, level = value >> CLASS_SHIFT, value & LEVEL_MASK
    else:
        import psutil

        io_class, level = psutil.Process().ionice()
    return int(io_class), level if io_class in WITH_LEVELS else 0


def change(io_class: int, level: int) -> None:
    """Take on a priority, if this process may."""
    if _number:
        _syscall(*map(ctypes.c_long, (_number, WHO_PROCESS, 0, io_class << CLASS_SHIFT | level)))
        return
    import psutil

    with suppress(psutil.AccessDenied, ValueError):
        psutil.Process().ionice(io_class, level)
