"""Ending processes: first a signal that they can handle, and later SIGKILL."""

import math
import signal
import time
from collections.abc import Callable, Iterable

from governor.linux import proc

KILL_AFTER_S = 5.0  # for cleaning up
DYING_S = 2.0  # after SIGKILL, unless a process is stuck in the kernel
OVER_WITHIN_S = KILL_AFTER_S + DYING_S


class Ending:
    """It reaches only what the user `uid` could signal. A process that was found once is kept."""

    def __init__(
        self,
        uid: int,
        find: Callable[[list[proc.Process]], Iterable[proc.Process]],
        is_spared: Callable[[proc.Process], bool] = lambda process: False,
        kill_after: float = KILL_AFTER_S,
    ) -> None:
        """`find` is given the processes that are left, and returns any more to be ended."""
        self.uid, self.find, self.is_spared = uid, find, is_spared
        self.found: list[proc.Process] = []
        self.kill_after, self.kill_at = kill_after, math.inf

    def left(self) -> list[proc.Process]:
        alive = [now for each in self.found if (now := proc.find(each.pid, each.start))]
        by_pid = {
            each.pid: each for each in (*self.find(alive), *alive) if not self.is_spared(each)
        }
        self.found = [each for each in by_pid.values() if proc.may_signal(self.uid, each.pid)]
        return self.found

    def send(self, *numbers: int) -> None:
        """A stopped process would never act on them, so here alone we continue a user's stop."""
        self.kill_at = min(self.kill_at, time.monotonic() + self.kill_after)
        for each in self.left():
            proc.send(each.pid, each.start, *numbers, *[signal.SIGCONT] * each.stopped)

    def is_over(self) -> bool:
        """Whether all have ended. This sends SIGKILL if it is time for that."""
        if time.monotonic() >= self.kill_at:
            self.send(signal.SIGKILL)
        return not self.left()
