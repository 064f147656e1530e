"""Which processes belong to a job: those in its cgroup or, without one, its descendants."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from governor.core.job import Job
from governor.jobs import job_cgroups
from governor.linux import proc
from governor.linux.process_table import ProcessTable, Reader

FULL_LOOK_S = 1.0
PRUNE_EVERY = 100  # a parent's list of children drops the ended ones at each multiple of this
TRUST_PIDS_S = 5.0  # too short for the kernel to run through every pid and reuse one


class JobProcesses:
    """A descendant that has been seen stays in its job when it is orphaned."""

    def __init__(self, table: ProcessTable | None = None) -> None:
        self.table = ProcessTable() if table is None else table
        self.members: dict[int, dict[int, int]] = {}  # by job: each pid and its start
        self.owners: dict[int, int] = {}  # each pid's job
        self.outsiders: dict[int, list[int]] = {}  # by parent: its children that are in no job
        self.reader = Reader(self.table)
        self.refreshed_at = 0.0
        self.in_round = self.is_fresh = False

    def track(self, job: Job) -> None:
        """Start following a job. One with a cgroup too, to keep it out of an outer job's tree."""
        self.forget(job)
        self.members[job.pid] = {}
        for pid, start in [(job.pid, job.start), *job.stopped_by_us]:
            self._claim(pid, start, job.pid)
        parents = [job.pid] if job.launched and not job.cgroup else []
        for parent in parents:  # it may have children that were seen before it was a job
            for child in filter(None, map(proc.find, self.outsiders.pop(parent, []))):
                if child.parent == parent and child.pid not in self.members:
                    self._claim(child.pid, child.start, job.pid)
                    parents.append(child.pid)

    def forget(self, job: Job) -> None:
        for pid in self.members.pop(job.pid, {}):
            del self.owners[pid]

    def of(self, job: Job) -> list[proc.Process]:
        """Return the job's processes. Without a cgroup, parents come before their children."""
        if job.cgroup:
            found = [proc.find(pid) for pid in job_cgroups.pids_in(job.cgroup)]
        else:
            if job.pid not in self.members:
                self.track(job)
            if job.launched and not self.is_fresh:
                self._refresh(quickly=self.in_round)
                self.is_fresh = self.in_round
            found = [proc.find(pid, start) for pid, start in self.members[job.pid].items()]
        return [process for process in found if process]

    def glance(self, job: Job) -> list[proc.Process]:
        """Return the job's processes quickly. A new one can be missed for up to a second."""
        if self.in_round:
            return self.of(job)
        with self.one_look():
            return self.of(job)

    @contextmanager
    def one_look(self) -> Iterator[None]:
        """Surround a round over many jobs, for which one quick search for new processes will do."""
        self.in_round = True
        try:
            yield
        finally:
            self.in_round = self.is_fresh = False

    def _claim(self, pid: int, start: int, owner: int) -> None:
        self._release(pid)
        self.owners[pid] = owner
        self.members[owner][pid] = start

    def _release(self, pid: int) -> None:
        if pid in self.owners:
            del self.members[self.owners.pop(pid)][pid]

    def _refresh(self, quickly: bool) -> None:
        """Find the jobs' new descendants. A quick look can miss one until the next full look."""
        now = time.monotonic()
        if quickly and now - self.refreshed_at < FULL_LOOK_S:
            new = set(self.reader.new(now))
        else:
            if now - self.refreshed_at > TRUST_PIDS_S:
                self.reader, self.outsiders = Reader(self.table), {}
            self.refreshed_at = now
            new = set(self.reader.new(now, scan_every=0))
            for pid in [pid for pid in (*self.owners, *self.outsiders) if pid not in self.table]:
                self._release(pid)
                self.outsiders.pop(pid, None)
        new.discard(os.getpid())  # a daemon that a job has started must not stop itself with it
        found = (proc.find(pid) for pid in new if pid not in self.members)
        for process in sorted(filter(None, found), key=lambda p: (p.start, p.pid)):
            owner = self.owners.get(process.parent)
            if owner and proc.find(process.parent, self.members[owner][process.parent]):
                self._claim(process.pid, process.start, owner)
            else:
                siblings = self.outsiders.get(process.parent, [])
                if len(siblings) % PRUNE_EVERY == 0:
                    siblings = [pid for pid in siblings if pid in self.table]
                siblings.append(process.pid)
                self.outsiders[process.parent] = siblings
