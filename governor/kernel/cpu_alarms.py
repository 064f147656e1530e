"""Hearing that a sleeping process has begun to work, without polling it."""

import ctypes
import signal

SIGNAL = signal.SIGALRM  # what a timer sends by default
AFTER_NS = 30_000_000  # of CPU time

_libc = ctypes.CDLL("librt.so.1" if not hasattr(ctypes.CDLL(None), "timer_create") else None)


class CpuAlarms:
    """POSIX timers on other processes' CPU clocks, which needs no privilege."""

    def __init__(self) -> None:
        self.timers: list[ctypes.c_void_p] = []

    def set(self, pid: int) -> bool:
        clock, timer = ctypes.c_int(), ctypes.c_void_p()
        if _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
            return False
        if _libc.timer_create(clock, None, ctypes.byref(timer)):
            return False
        self.timers.append(timer)
        once = (ctypes.c_long * 4)(0, 0, 0, AFTER_NS)  # struct itimerspec
        return bool(_libc.timer_settime(timer, 0, once, None) == 0)

    def clear(self) -> None:
        while self.timers:
            _libc.timer_delete(self.timers.pop())
