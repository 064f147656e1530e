"""Whose turn it is: users share equally, then a user's builds, then first come, first served.

Each level is fair queueing. An account is billed for the CPU time that its jobs get, a clock
advances by the average bill, and the account that is furthest behind goes next.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from sortedcontainers import SortedKeyList, SortedList

from governor.core.job import Job, State
from governor.core.policy.base import Rank

TURN_S = 3.0  # long enough for most compiles to finish, short enough to start a new job in 10 s
MAX_LEAD_S = 2 * TURN_S  # the past counts for this much, so nobody saves up or pays off for long
RESUME_FIRST_S = TURN_S / 2  # the head start of a frozen or inner job: work that has begun
BATCH_S = 1.5  # of CPU time
REMEMBER_S = 10.0  # an account outlives its jobs, or each pause between two would wipe its bill


def _frozen_first() -> "SortedKeyList[Job, tuple[bool, float, Rank]]":
    def key(job: Job) -> tuple[bool, float, Rank]:
        frozen = job.state is State.FROZEN
        return not frozen, job.since if frozen else 0.0, job.rank

    return SortedKeyList(key=key)


@dataclass(eq=False)
class Account:
    name: int
    bill: float = 0.0  # CPU seconds, over the jobs' weights
    rate: float = 0.0  # how fast the bill now grows
    ticket: tuple[float, Rank, int] | None = None  # its entry in the line, if it has jobs waiting

    @property
    def score(self) -> float:
        """What the bill will be after a turn. The lowest goes first."""
        return self.bill + TURN_S * self.rate


class Ledger:
    """The accounts that share one thing."""

    def __init__(self) -> None:
        self.clock = 0.0
        self.line: SortedList[tuple[float, Rank, int]] = SortedList()
        self.busy: set[Account] = set()

    def wake(self, account: Account) -> None:
        if account.ticket is None and account not in self.busy:
            account.bill = max(account.bill, self.clock)

    def file(self, account: Account, head: Job | None, head_start: float = 0.0) -> None:
        """Put the account in line by its present score, given its next job."""
        if account.ticket is not None:
            self.line.remove(account.ticket)
        account.ticket = None
        if head is not None:
            account.ticket = (round(account.score - head_start, 6), head.rank, account.name)
            self.line.add(account.ticket)

    def add_rate(self, account: Account, change: float) -> None:
        self.wake(account)
        account.rate += change
        if account.rate > 1e-9:
            self.busy.add(account)
        else:
            account.rate = 0.0
            self.busy.discard(account)

    def advance(self, seconds: float) -> None:
        if not self.busy:
            return
        active = len(self.line) + sum(account.ticket is None for account in self.busy)
        self.clock += seconds * sum(account.rate for account in self.busy) / active
        for account in self.busy:
            lead = account.bill + seconds * account.rate - self.clock
            account.bill = self.clock + max(-MAX_LEAD_S, min(lead, MAX_LEAD_S))


@dataclass(eq=False)
class Build(Account):
    waiting: "SortedKeyList[Job, tuple[bool, float, Rank]]" = field(default_factory=_frozen_first)
    jobs: set[Job] = field(default_factory=set)


@dataclass(eq=False)
class User(Account):
    builds: dict[int, Build] = field(default_factory=dict)
    ledger: Ledger = field(default_factory=Ledger)

    def heads(self) -> Iterator[Job]:
        return (self.builds[name].waiting[0] for _, _, name in self.ledger.line)

    def batch(self) -> Iterator[Job]:
        """The next job of a build that is running, if it is not yet far ahead.

        With more builds than CPUs they take turns anyway, and it is better to do so build by build:
        the kernel weighs sessions, so an editor competes with one of them rather than with several.
        """
        best = self.builds[self.ledger.line[0][2]]
        running = (self.builds[account.name] for account in self.ledger.busy)
        ready = [b for b in running if b.waiting and b.bill < best.bill + BATCH_S]
        if best.waiting[0].state is State.FROZEN:  # a batch is no reason to start another job
            ready = [build for build in ready if build.waiting[0].state is State.FROZEN]
        if ready:
            yield max(ready, key=lambda build: (build.rate, -build.bill, build.name)).waiting[0]


def _interleave(lanes: Iterable[tuple[float, Iterable[Job]]]) -> Iterator[Job]:
    def scored(score: float, jobs: Iterable[Job]) -> Iterator[tuple[float, Rank, Job]]:
        return ((score + n * TURN_S, job.rank, job) for n, job in enumerate(jobs))

    return (job for _, _, job in heapq.merge(*(scored(*lane) for lane in lanes)))


class FairShare:
    def __init__(self) -> None:
        self.users: dict[int, User] = {}
        self.ledger = Ledger()
        self.rates: dict[Job, float] = {}
        self.emptied: OrderedDict[tuple[User, Build], float] = OrderedDict()
        self.unserved: OrderedDict[Build, None] = OrderedDict()  # none of their jobs has run yet

    def accounts(self, job: Job) -> tuple[User, Build]:
        if job.uid not in self.users:
            self.users[job.uid] = User(job.uid)
        user = self.users[job.uid]
        if job.build not in user.builds:
            user.builds[job.build] = Build(job.build)
        return user, user.builds[job.build]

    def enrol(self, job: Job) -> None:
        user, build = self.accounts(job)
        if not build.jobs and self.emptied.pop((user, build), None) is None:
            self.unserved[build] = None
        build.jobs.add(job)
        if job.state in (State.RUNNING, State.FROZEN):
            self.unserved.pop(build, None)

    def forget(self, job: Job, now: float) -> None:
        user, build = self.accounts(job)
        build.jobs.remove(job)
        if not build.jobs:
            self.unserved.pop(build, None)
            self.emptied[user, build] = now
        while self.emptied and next(iter(self.emptied.values())) < now - REMEMBER_S:
            (user, build), _ = self.emptied.popitem(last=False)
            del user.builds[build.name]
            if not user.builds:
                del self.users[user.name]

    def join_line(self, job: Job) -> None:
        user, build = self.accounts(job)
        self.ledger.wake(user)
        user.ledger.wake(build)
        build.waiting.add(job)
        self._file(user, build)

    def leave_line(self, job: Job) -> None:
        user, build = self.accounts(job)
        build.waiting.remove(job)
        self._file(user, build)

    def charge(self, job: Job, cpus: float) -> None:
        """From now on, bill the job for this many CPUs."""
        change = cpus / job.terms.weight - self.rates.pop(job, 0.0)
        if cpus:
            self.rates[job] = cpus / job.terms.weight
        if change:
            user, build = self.accounts(job)
            self.ledger.add_rate(user, change)
            user.ledger.add_rate(build, change)
            self._file(user, build)

    def advance(self, seconds: float) -> None:
        self.ledger.advance(seconds)
        for user in (self.users[account.name] for account in self.ledger.busy):
            user.ledger.advance(seconds)
            for account in user.ledger.busy:
                self._file(user, user.builds[account.name])

    def _file(self, user: User, build: Build) -> None:
        head = build.waiting[0] if build.waiting else None
        resumes = head is not None and (head.state is State.FROZEN or head.outer is not None)
        user.ledger.file(build, head, RESUME_FIRST_S if resumes else 0.0)
        self.ledger.file(user, next(user.heads(), None))

    def heads(self, cpus: float) -> Iterator[Job]:
        """Each build's next job, the most deserving first."""
        for _, _, name in self.ledger.line:
            user = self.users[name]
            if len(user.ledger.line) > cpus:
                yield from user.batch()
            yield from user.heads()

    def queued_heads(self) -> Iterator[Job]:
        """As `heads`, passing over frozen jobs."""
        for user in (self.users[name] for _, _, name in self.ledger.line):
            for build in (user.builds[name] for _, _, name in user.ledger.line):
                yield from islice(build.waiting.irange_key((True, 0.0, ())), 1)

    def each_users_head(self) -> Iterator[Job]:
        return (next(self.users[name].heads()) for _, _, name in self.ledger.line)

    def newcomer(self) -> Job | None:
        """The first job of the oldest build that has had nothing yet."""
        return next((build.waiting[0] for build in self.unserved if build.waiting), None)

    def newest(self) -> Job | None:
        """The first job of the newest build that has had nothing yet."""
        return next((build.waiting[0] for build in reversed(self.unserved) if build.waiting), None)

    def has_queue(self, job: Job) -> bool:
        """Whether the job's build has jobs yet to start."""
        waiting = self.accounts(job)[1].waiting
        return bool(waiting) and waiting[-1].state is State.QUEUED

    def standing(self, job: Job) -> tuple[float, float]:
        """The higher, the more the job's user, and then its build, has had."""
        user, build = self.accounts(job)
        return user.score, build.score

    def batched_standing(self, job: Job, cpus: float) -> tuple[float, float]:
        """As `standing`, but keeping a build's jobs together where `User.batch` would."""
        user, build = self.accounts(job)
        if len(user.ledger.line) <= cpus:
            return user.score, build.score
        has_company = build.rate - self.rates.get(job, 0.0) > 0.1
        return user.score, build.bill - BATCH_S * has_company

    def is_owed(self, job: Job, by: Job) -> bool:
        """Whether shares would be more equal if `job` ran in place of the running job `by`."""
        level = 0 if job.uid != by.uid else 1
        after = self.standing(by)[level] - TURN_S * self.rates.get(by, 0.0)
        return self.standing(job)[level] < after

    def line(self) -> Iterator[Job]:
        def of(user: User) -> Iterator[Job]:
            return _interleave((s, user.builds[name].waiting) for s, _, name in user.ledger.line)

        return _interleave((s, of(self.users[name])) for s, _, name in self.ledger.line)
