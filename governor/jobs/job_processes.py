"""Which processes belong to a job: those in its cgroup or, without one, its descendants."""

import os

from governor.core.job import Job
from governor.jobs import job_cgroups
from governor.linux import proc


class JobProcesses:
    """A descendant that has been seen stays in its job when it is orphaned."""

    def __init__(self) -> None:
        self.seen: dict[int, dict[tuple[int, int], int]] = {}  # by job: each one's first parent

    def track(self, job: Job) -> None:
        """Start following a job. One with a cgroup too, to keep it out of an outer job's tree."""
        self.seen[job.pid] = {}

    def forget(self, job: Job) -> None:
        del self.seen[job.pid]

    def of(self, job: Job) -> list[proc.Process]:
        """Return the job's processes. Without a cgroup, parents come before their children."""
        if job.cgroup:
            if inside := list(filter(None, map(proc.find, job_cgroups.pids_in(job.cgroup)))):
                return inside
            shim = proc.find(job.pid, job.start)  # it may have yet to enter
            return [shim] if shim and shim.image == job.first_image else []
        seen = self.seen.get(job.pid, {})
        known = (proc.find(*key) for key in [(job.pid, job.start), *job.stopped_by_us])
        orphans = (p for key in seen if (p := proc.find(*key)) and p.parent != seen[key])
        roots = [*filter(None, known), *(each for each in orphans if each.pid not in self.seen)]
        # A daemon that a job has started must not stop itself with it.
        ours = os.getpid()
        found = proc.with_descendants(roots, lambda _, p: p.pid not in self.seen and p.pid != ours)
        if job.pid in self.seen:
            self.seen[job.pid] = {
                (p.pid, p.start): seen.get((p.pid, p.start), p.parent) for p in found
            }
        return found
