"""Each terminal's one extra job above the limit, which keeps brief jobs from waiting."""

from collections import Counter
from typing import NamedTuple

from governor.core.job import Job, State
from governor.memory.estimates import Program
from governor.policy.activity import Activity
from governor.policy.cpus import Count, Cpus, Load
from governor.policy.ledger import Part
from governor.policy.shares import Account, Shares

ALONE_S = 0.1  # by then a parallel build's second job has arrived
BRIEF_WAIT_S = 1.0  # a job that has waited this long is behind long ones


class Extra(NamedTuple):
    terminal: Account
    is_alone: bool  # it is its terminal's only job
    counted: Count


class Extras(Part):
    def __init__(self, activity: Activity, shares: Shares, cpus: Cpus) -> None:
        self.activity = activity
        self.shares = shares
        self.cpus = cpus
        self.jobs: dict[Job, Extra] = {}  # the oldest first
        self.load = Load()
        self.by_terminal: Counter[Account] = Counter()
        self.by_program: Counter[Program] = Counter()
        self.alone_by_program: Counter[Program] = Counter()

    def candidate(self, terminal: Account, has_frozen: bool, now: float) -> Job | None:
        """Return the job that a terminal may start above the limit, if any.

        That is its next job if it has nothing running, and else its only job that may be brief.
        Extra jobs take the places of those that end, so a favoured terminal has one in its turn.
        """
        is_its_turn = terminal.cpus and not terminal.share and self._is_next(terminal)
        if (terminal.cpus and not is_its_turn) or has_frozen:
            job = next(iter(terminal.brief)) if len(terminal.brief) == 1 else None
        else:
            job = terminal.waiting.first()
        if job is None or job.stated_cpus:
            return None
        program, limit = (job.uid, job.program), self.limits.load
        is_behind_long_jobs = terminal.brief == {job} and now - job.since >= BRIEF_WAIT_S
        if is_behind_long_jobs and not self.cpus.is_exceeded_by_jobs(job.cpu_pool):
            has_place = True  # any extra jobs are above the limit only because of other work
        elif self.by_terminal[terminal]:
            has_place = False
        elif terminal.jobs > 1:  # builds leave half of the places to jobs that come one at a time
            has_place = self.by_program[program] < limit / 2
        elif now - job.since < ALONE_S:
            has_place = self.by_program[program] < limit
        else:
            has_place = self.alone_by_program[program] < limit
        return job if has_place else None

    def _is_next(self, terminal: Account) -> bool:
        return next(iter(self.shares), None) is terminal.waiting.first()

    def update(self, job: Job, now: float) -> None:
        """Take note of a change to a job, before `cpus` does."""
        may_be_extra = not (self.limits.strict or job.pinned or job.heavy)
        is_starting = job.state is State.RUNNING and job not in self.cpus.counts
        if is_starting and may_be_extra and not self.cpus.has_room(job.cpu_pool):
            self._add(job, Count(job.stated_cpus or 1.0, pool=job.cpu_pool))
        elif job.state is not State.RUNNING:
            self.discard(job)

    def review(self) -> None:
        """After a sample, keep the extra jobs that are awake and still above the limit."""
        awake = [job for job in self.jobs if job in self.activity.awake]
        self.jobs, self.load = {}, Load()
        self.by_terminal, self.by_program, self.alone_by_program = Counter(), Counter(), Counter()
        for job in awake:
            self._add(job, self.cpus.counts[job])
        for job in list(self.jobs):
            self._drop_if_it_fits(job)

    def remove(self, job: Job, now: float) -> None:
        """Let the oldest extra jobs have the room that an exit has made."""
        self.discard(job)
        while self.jobs and self._drop_if_it_fits(next(iter(self.jobs))):
            pass

    def _drop_if_it_fits(self, job: Job) -> bool:
        others = self.cpus.governed.less(self.load)
        if fits := self.cpus.has_room(self.jobs[job].counted.pool, load=others):
            self.discard(job)
        return fits

    def _add(self, job: Job, count: Count) -> None:
        _, terminal = self.shares.of(job)
        self.jobs[job] = Extra(terminal, terminal.jobs == 1, count)
        self._tally(job, 1)

    def discard(self, job: Job) -> None:
        if job in self.jobs:
            self._tally(job, -1)
            del self.jobs[job]

    def _tally(self, job: Job, change: int) -> None:
        terminal, is_alone, count = self.jobs[job]
        self.load.add(count.pool, change * count.cpus)
        self.by_terminal[terminal] += change
        self.by_program[job.uid, job.program] += change
        self.alone_by_program[job.uid, job.program] += change * is_alone
