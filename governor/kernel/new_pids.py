"""Polling for the processes that have started or ended."""

import math

import psutil

from governor.kernel import proc

FORK_S = 1.0  # a pid is handed out some time before its process shows in /proc


class PidPoller:
    """Lists /proc only when something has forked lately, so that an idle machine costs little."""

    def __init__(self) -> None:
        self.known: set[int] = set()
        self.newest = 0
        self.forked_at = -math.inf

    def poll(self, now: float) -> tuple[set[int], set[int]]:
        """Return the pids that have appeared, and those that have gone, since the last call."""
        newest = proc.newest_pid()
        if newest != self.newest:
            self.newest, self.forked_at = newest, now
        elif now - self.forked_at > FORK_S:
            return set(), set()
        before, self.known = self.known, set(psutil.pids())
        return self.known - before, before - self.known
