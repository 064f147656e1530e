"""Hearing that a sleeping process has begun to work, without polling it."""

import ctypes
import signal
from collections.abc import Iterator

SIGNAL = signal.SIGALRM  # what a timer sends by default; the kernel queues each timer's
AFTER_NS = 30_000_000  # of CPU time
Times = ctypes.c_long * 4  # struct itimerspec: an interval, and then the time that is left

_libc = ctypes.CDLL("librt.so.1" if not hasattr(ctypes.CDLL(None), "timer_create") else None)


class CpuAlarms:
    """POSIX timers on other processes' CPU clocks, which needs no privilege."""

    def __init__(self) -> None:
        self.timers: dict[int, ctypes.c_void_p] = {}  # by pid

    def set(self, pid: int) -> bool:
        clock, timer = ctypes.c_int(), ctypes.c_void_p()
        self._cancel(pid)
        if _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
            return False
        if _libc.timer_create(clock, None, ctypes.byref(timer)):
            return False
        self.timers[pid] = timer
        return bool(_libc.timer_settime(timer, 0, Times(0, 0, 0, AFTER_NS), None) == 0)

    def take_rung(self) -> Iterator[int]:
        """Yield the processes that have worked or ended, those that slept least first."""
        for pid in list(reversed(self.timers)):
            _libc.timer_gettime(self.timers[pid], left := Times())
            if not (left[2] or left[3]):
                self._cancel(pid)
                yield pid

    def _cancel(self, pid: int) -> None:
        if pid in self.timers:
            _libc.timer_delete(self.timers.pop(pid))
