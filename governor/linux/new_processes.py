"""Finding the processes that have appeared since the last look, without listing all of them."""

import math

import psutil

from governor.linux import proc

MAX_PROBES = 200  # beyond this many new pids, listing /proc is quicker
SCAN_PAUSE_S = 0.05  # for each process that a scan has to list


class NewProcesses:
    def __init__(self) -> None:
        self.known: set[int] = set()  # some may have ended
        self.newest = 0
        self.missing: list[int] = []  # handed out, but not there at the last look
        self.forked_at = self.scanned_at = -math.inf

    def find(self, now: float, pause: float = SCAN_PAUSE_S) -> list[int]:
        """Try the pids that have been handed out. A scan finds one that was slow to appear."""
        before, self.newest = self.newest, proc.newest_pid()
        if self.newest != before:
            self.forked_at = now
        fresh = range(before + 1, self.newest + 1)
        is_due = now - self.scanned_at >= pause * len(self.known)
        if is_due or self.newest < before or len(fresh) > min(MAX_PROBES, len(self.known) // 2):
            earlier, self.known, self.scanned_at = self.known, set(psutil.pids()), now
            found = [pid for pid in self.known if pid in fresh or pid not in earlier]
        else:
            found = list(filter(proc.exists, [*self.missing, *fresh]))
            self.known.update(found)
        self.missing = [pid for pid in fresh[-MAX_PROBES:] if pid not in self.known]
        return sorted(found)
