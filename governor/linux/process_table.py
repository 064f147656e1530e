"""The one list of the machine's processes, which every part of the daemon reads.

Whoever hears of an exec, or needs fresh news, brings it up to date for all. Each reader then takes
the processes that are new to it.
"""

import math
from collections.abc import Iterator
from itertools import takewhile

import psutil

from governor.linux import proc

MAX_PROBES = 200  # beyond this many new pids, listing /proc is quicker


class ProcessTable:
    def __init__(self) -> None:
        self._arrivals: dict[int, int] = {}  # each pid with its number in order of arrival
        self._newest_pid = 0
        self._missing: list[int] = []  # handed out, but not there at the last probe
        self.count = 0  # of all arrivals so far
        self.forked_at = self.scanned_at = -math.inf

    def __contains__(self, pid: int) -> bool:
        return pid in self._arrivals

    def __iter__(self) -> Iterator[int]:
        return iter(self._arrivals)

    def since(self, count: int) -> list[int]:
        """Return the pids that have arrived after the first `count`, oldest first."""
        later = takewhile(lambda pid: self._arrivals[pid] > count, reversed(self._arrivals))
        return list(later)[::-1]

    def update(self, now: float, scan_every: float = math.inf) -> None:
        """Find new processes quickly, by trying the pids that have been handed out.

        That can miss a process that is slow to appear, and it drops none that has ended. A scan
        does both, and is made instead if the last one is `scan_every` seconds old.
        """
        newest = proc.newest_pid()
        fresh = range(self._newest_pid + 1, newest + 1)
        has_wrapped = newest < self._newest_pid
        if newest != self._newest_pid:
            self._newest_pid, self.forked_at = newest, now
        if now - self.scanned_at >= scan_every or has_wrapped or len(fresh) > MAX_PROBES:
            self._scan(now)
            return
        found = [pid for pid in self._missing if pid not in self and proc.exists(pid)]
        found += filter(proc.exists, fresh)
        self._missing = [pid for pid in fresh if pid not in found]
        for pid in found:
            self._add(pid)

    def _scan(self, now: float) -> None:
        self.scanned_at, self._missing = now, []
        present = psutil.pids()
        for pid in self._arrivals.keys() - present:
            del self._arrivals[pid]
        for pid in present:
            if pid not in self._arrivals:
                self._add(pid)

    def _add(self, pid: int) -> None:
        self.remove(pid)  # the pid has been used again
        self.count += 1
        self._arrivals[pid] = self.count

    def remove(self, pid: int) -> None:
        self._arrivals.pop(pid, None)

    def all(self, now: float, scan_every: float = 0.0) -> list[int]:
        """Bring the table up to date, and return a copy that a thread may use."""
        self.update(now, scan_every)
        return list(self)


class Reader:
    """One part's place in the table."""

    def __init__(self, table: ProcessTable) -> None:
        self.table = table
        self.count = 0

    def new(self, now: float, scan_every: float = math.inf) -> list[int]:
        """Bring the table up to date, and return the pids that this reader has yet to see."""
        self.table.update(now, scan_every)
        pids, self.count = self.table.since(self.count), self.table.count
        return pids
