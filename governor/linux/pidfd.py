"""Handles on processes. conda-forge's and uv's builds of Python lack `os.pidfd_open`."""

import ctypes
import os

# These numbers are the same on every architecture but Alpha and MIPS.
SYS_PIDFD_SEND_SIGNAL = 424
SYS_PIDFD_OPEN = 434
SYS_PIDFD_GETFD = 438

_syscall = ctypes.CDLL(None, use_errno=True).syscall


def _call(*numbers: int) -> int:
    result: int = _syscall(*map(ctypes.c_long, numbers))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def open_process(pid: int) -> int:
    return _call(SYS_PIDFD_OPEN, pid, 0)


def send_signal(handle: int, number: int) -> None:
    _call(SYS_PIDFD_SEND_SIGNAL, handle, number, 0, 0)


def copy_descriptor(handle: int, number: int) -> int:
    return _call(SYS_PIDFD_GETFD, handle, number, 0)
