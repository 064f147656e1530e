"""Which processes belong to a job that has no cgroup to say so."""

import os
import time

import psutil

from governor import proc
from governor.job import Job

FORK_S = 1.0  # a pid is handed out some time before its process shows in /proc
TRUST_PIDS_S = 5.0  # too short for the kernel to run through every pid and reuse one


class Trees:
    """Follows jobs' descendants. One that has been seen stays a member when it is orphaned."""

    def __init__(self) -> None:
        self.members: dict[int, dict[int, int]] = {}  # job, then pid: start
        self.owners: dict[int, int] = {}
        self.seen: set[int] = set()
        self.newest = b""
        self.refreshed = self.forked_at = 0.0

    def track(self, job: Job) -> None:
        """Jobs with a cgroup are tracked too, which keeps them out of an outer job's tree."""
        self.members[job.pid] = {}
        for pid, start in [(job.pid, job.start), *job.stopped_by_us]:
            self._claim(pid, start, job.pid)
        if job.launched:  # it may have children that we have passed over
            self.refreshed = 0.0

    def forget(self, job: Job) -> None:
        for pid in self.members.pop(job.pid, {}):
            del self.owners[pid]

    def _claim(self, pid: int, start: int, owner: int) -> None:
        self._release(pid)
        self.owners[pid] = owner
        self.members[owner][pid] = start

    def _release(self, pid: int) -> None:
        if pid in self.owners:
            del self.members[self.owners.pop(pid)][pid]

    def _refresh(self) -> None:
        now, newest = time.monotonic(), proc.read("/proc/loadavg").split()[-1]
        if now - self.refreshed > TRUST_PIDS_S:
            self.seen, self.newest = set(self.members), b""
        self.refreshed = now
        if newest != self.newest:
            self.newest, self.forked_at = newest, now
        elif now - self.forked_at > FORK_S:
            return
        pids = set(psutil.pids())
        for pid in self.seen - pids:
            self._release(pid)
        # A daemon that a job has started must not stop itself with that job.
        fresh = filter(None, map(proc.find, pids - self.seen - self.members.keys() - {os.getpid()}))
        for process in sorted(fresh, key=lambda p: (p.start, p.pid)):  # parents first
            owner = self.owners.get(process.parent)
            if owner and proc.find(process.parent, self.members[owner][process.parent]):
                self._claim(process.pid, process.start, owner)
        self.seen = pids

    def processes(self, job: Job) -> list[proc.Process]:
        """Parents come before their children."""
        if job.pid not in self.members:
            self.track(job)
        if job.launched:
            self._refresh()
        found = (proc.find(pid, start) for pid, start in self.members[job.pid].items())
        return [process for process in found if process]
