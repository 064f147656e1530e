"""Polling for the processes that have started or ended."""

import math

import psutil

from governor.kernel import proc

MAX_PROBES = 200  # beyond this many new pids, listing /proc is quicker


class PidPoller:
    def __init__(self) -> None:
        self.known: set[int] = set()
        self.newest = 0
        self.missing: list[int] = []  # handed out, but not there at the last look
        self.forked_at = -math.inf

    def probe(self, now: float) -> list[int]:
        """Return new pids quickly, by trying the numbers that were handed out since the last call.

        A process that is slow to appear can be missed. The next `scan` finds it.
        """
        newest = proc.newest_pid()
        if not self.newest or not 0 <= newest - self.newest <= MAX_PROBES:
            return sorted(self.scan(now)[0])
        fresh = range(self.newest + 1, newest + 1)
        if fresh:
            self.newest, self.forked_at = newest, now
        new = [pid for pid in self.missing if pid not in self.known and proc.exists(pid)]
        new += filter(proc.exists, fresh)
        self.missing = [pid for pid in fresh if pid not in new]
        self.known.update(new)
        return new

    def scan(self, now: float) -> tuple[set[int], set[int]]:
        """Return all the pids that have appeared, and those that have gone."""
        newest = proc.newest_pid()
        if newest != self.newest:
            self.newest, self.forked_at = newest, now
        before, self.known = self.known, set(psutil.pids())
        return self.known - before, before - self.known
