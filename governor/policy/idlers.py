"""The batch jobs that do nothing, and so lend the CPUs and memory that they keep.

Such a job may be waiting for one that needs those. But it may also be one of a sweep of jobs that
all sleep before they compute, so while a job that has borrowed sleeps too, no other may borrow.
"""

import math
from dataclasses import dataclass

from governor.core.job import Job, State
from governor.policy.activity import STALL_S
from governor.policy.cpus import Cpus, Load
from governor.policy.model import Sample

IDLE_S = 120.0  # without progress, before a job lends
BORROWER_IDLE_S = 600.0  # the same for one that has borrowed
START_UP_S = 2.0  # until then, a job that computes may only be getting ready to sleep
PROGRESS_BYTES = 2**20  # a job that has written this much is at work, as a download is


@dataclass(slots=True)
class Progress:
    at: float
    written: int = 0  # bytes, by then
    counts_from: float = -math.inf  # what it did before its last `governor wait` does not count


class Idlers:
    def __init__(self, cpus: Cpus) -> None:
        self.cpus, self.activity = cpus, cpus.activity
        self.progress: dict[Job, Progress] = {}  # of the running batch jobs and borrowers
        self.borrowers: set[Job] = set()

    def update(self, job: Job, now: float) -> None:
        if job.state is not State.RUNNING:
            self.progress.pop(job, None)
            return
        if job.batch or job in self.borrowers:
            self.progress.setdefault(job, Progress(now))
        self._note_progress(job, job.since)

    def remove(self, job: Job) -> None:
        self.progress.pop(job, None)
        self.borrowers.discard(job)

    def observe(self, sample: Sample) -> None:
        for job, demand in self.activity.read_in(sample) if self.progress else ():
            self._note_progress(job, demand.active_at)
            progress, written = self.progress.get(job), demand.usage.written
            if progress and abs(written - progress.written) >= PROGRESS_BYTES:
                progress.at, progress.written = sample.now, written

    def _note_progress(self, job: Job, when: float) -> None:
        for each in (job, *job.outers):
            if (progress := self.progress.get(each)) and when > progress.counts_from:
                progress.at = max(progress.at, when)

    def note_loan(self, job: Job, now: float) -> None:
        if job.state is State.RUNNING:  # its user may have stopped it meanwhile
            self.borrowers.add(job)
            self.progress[job] = Progress(now)

    def note_wait(self, job: Job, now: float) -> None:
        """Let a job lend at once, since it has begun to wait for other batch jobs."""
        if job in self.progress:
            demand = self.activity.running[job]
            demand.note_stall(now)
            self.progress[job] = Progress(-math.inf, demand.usage.written, now)

    def idle(self, now: float) -> set[Job]:
        return {
            job
            for job, progress in self.progress.items()
            if now - progress.at >= (BORROWER_IDLE_S if job in self.borrowers else IDLE_S)
        }

    def lenders(self, now: float) -> set[Job]:
        """Return the jobs that another may borrow from now."""
        idle = self.idle(now)
        borrowers = self.borrowers.intersection(self.progress) - idle
        if not all(self._is_at_work(job, now) for job in borrowers):
            return set()
        return {job for job in idle if self.cpus.spare_of(job) or (job.batch and job.stated_memory)}

    def may_wait_for(self, lender: Job, job: Job) -> bool:
        """Whether a lender has said that it waits for jobs of this job's user."""
        return lender.uid == job.uid and self.progress[lender].at == -math.inf

    def _is_at_work(self, job: Job, now: float) -> bool:
        at = self.progress[job].at
        return at - job.since >= START_UP_S and now - at < STALL_S

    def have_cpus_for(self, job: Job, lenders: set[Job]) -> bool:
        """Whether a job fits once these lend their CPUs, or they are all that its user runs."""
        cpus, lent = self.cpus, Load()
        for each in lenders:
            lent.add(cpus.counts[each].pool, cpus.spare_of(each))
        own = sum(cpus.shares.members[each].share for each in lenders if each.uid == job.uid)
        if own and cpus.shares.of(job)[0].share <= round(own, 6):
            return True
        return cpus.has_room(job.cpu_pool, job.stated_cpus or 1.0, load=cpus.governed.less(lent))
