"""Forking, adopting orphans, and waiting for signals beside descriptors."""

import ctypes
import os
import signal
import struct
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from governor.shim import protocol

PR_SET_CHILD_SUBREAPER = 36
SIGNAL_INFO = struct.Struct("=I 8x I 112x")  # struct signalfd_siginfo

_libc = ctypes.CDLL(None, use_errno=True)


def fork(work: Callable[[], object], *kept: int) -> int:
    """Do some work in a child, which has only these descriptors and the standard three."""
    if pid := os.fork():
        return pid
    try:
        # Some builds of Python close a range one by one, and the limit can be 2**30.
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
            with suppress(OSError):  # that of the listing itself
                os.close(descriptor)
        work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(protocol.EXIT_REFUSED)  # a launch that returns must not look like a success


def adopt_orphans() -> None:
    _libc.prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def block_and_watch(numbers: Collection[int]) -> int:
    """Block just these signals, and return a descriptor that is readable while one is pending."""
    signal.pthread_sigmask(signal.SIG_SETMASK, numbers)
    mask = ctypes.create_string_buffer(128)  # a sigset_t
    for number in numbers:
        _libc.sigaddset(mask, number)
    if (descriptor := _libc.signalfd(-1, mask, os.O_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def take_signals(descriptor: int) -> Iterator[tuple[int, int]]:
    """Yield the number and the sender of each pending signal. With none, it waits for one."""
    return SIGNAL_INFO.iter_unpack(os.read(descriptor, 8 * SIGNAL_INFO.size))
