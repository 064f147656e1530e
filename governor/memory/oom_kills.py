"""Telling which job the OOM killer took. The kernel only counts its victims, for each cgroup."""

import os
import re

from governor.core.job import Job
from governor.shim import files

WORTH_WATCHING = 2**24  # bytes; watching smaller jobs would cost every short compile two reads
ENDS_WITHIN_S = 2.0  # of the kill, also where the victim was a child, such as cc1plus


def count(counter: str) -> int:
    found = re.search(rb"(?m)^oom_kill (\d+)", files.read(counter))
    return int(found[1]) if found else 0


def has_oomd_killed(cgroup: str) -> bool:
    """Whether systemd-oomd is killing a cgroup. It leaves this mark first."""
    try:
        return bool(os.getxattr(cgroup, "user.oomd_ooms"))
    except OSError:
        return False


class OomKills:
    """It takes the biggest process, unless it is aimed. If that job fails just then, it was hit."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self.sizes: dict[str, dict[Job, tuple[bool, int]]] = {}  # by counter; aimed at, and size
        self.suspected_at: dict[Job, float] = {}

    def note(self, job: Job, counter: str, size: int) -> None:
        if counter not in self.sizes and size >= WORTH_WATCHING:
            self.counts[counter], self.sizes[counter] = count(counter), {}
        if size >= WORTH_WATCHING or job in self.sizes.get(counter, ()):
            self.sizes[counter][job] = bool(job.aim), size

    def check(self, now: float) -> None:
        """Call this before noting new sizes, which a victim's would no longer show."""
        for counter, sizes in self.sizes.items():
            before, self.counts[counter] = self.counts[counter], count(counter)
            if kills := max(self.counts[counter] - before, 0):
                biggest = sorted(sizes, key=sizes.__getitem__)[-kills:]
                self.suspected_at |= dict.fromkeys(biggest, now)

    def took(self, job: Job, counter: str, now: float) -> bool:
        """Forget a job that has ended, and return whether the OOM killer ended it."""
        if job not in self.sizes.get(counter, ()):
            return False
        self.check(now)
        del self.sizes[counter][job]
        if not self.sizes[counter]:
            del self.sizes[counter], self.counts[counter]
        return job in self.suspected_at and now - self.suspected_at.pop(job) < ENDS_WITHIN_S
