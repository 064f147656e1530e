"""The CPUs: what running jobs and other work count for, and whether one more job fits."""

import heapq
import math
from collections import deque
from itertools import islice
from typing import NamedTuple

from governor.core.job import CpuPool, Job, State
from governor.policy.activity import BUSY_ABOVE, Activity
from governor.policy.ledger import Obstacle, Resource
from governor.policy.loans import Loans
from governor.policy.model import PAUSED, Sample
from governor.policy.shares import LEAST_TURN_S, Shares

SLACK = 0.35  # of a CPU; waiting until a whole one is free would leave it idle
BLIP_S = 0.3  # a page load or a `git status` is over before this
MAX_COMPARED = 16  # jobs, to name the busiest; this keeps the cost of a sample flat


class OtherWork:
    """The ungoverned load that lasts.

    An average would count what comes and goes: keystrokes, make between two jobs, and above all
    the shims' own start-up. The lower quartile ignores those, and drops as soon as the load does.
    """

    def __init__(self) -> None:
        self.readings: deque[tuple[float, float]] = deque()
        self.cpus = 0.0

    def observe(self, runnable: float, now: float) -> None:
        self.readings.append((now, runnable))
        while self.readings[0][0] < now - BLIP_S:
            self.readings.popleft()
        values = [value for _, value in self.readings]
        self.cpus = min(sorted(values)[len(values) // 4], max(values[-2:]))


class Load:
    """A sum of CPUs. Jobs that may use only a few CPUs count for at most those."""

    def __init__(self) -> None:
        self.by_pool: dict[CpuPool | None, float] = {}
        self.total = 0.0

    def add(self, pool: CpuPool | None, cpus: float) -> None:
        if (cpus := self.by_pool.pop(pool, 0.0) + cpus) > 1e-6:
            self.by_pool[pool] = cpus
        self.total = sum(min(each, p[1]) if p else each for p, each in self.by_pool.items())

    def less(self, other: "Load") -> "Load":
        rest = Load()
        for pool, cpus in self.by_pool.items():
            rest.add(pool, cpus - other.by_pool.get(pool, 0.0))
        return rest


class Count(NamedTuple):
    """What one running job counts for."""

    cpus: float = 0.0
    spare: float = 0.0  # the part of that which a batch job keeps without using it
    pool: CpuPool | None = None


NOTHING = Count()


class Cpus(Resource):
    def __init__(self, activity: Activity, shares: Shares, loans: Loans) -> None:
        self.activity, self.shares, self.loans = activity, shares, loans
        self.counts: dict[Job, Count] = {}
        self.within: dict[str, set[Job]] = {}  # the jobs that count for something, by workspace
        self.governed = Load()
        self.heavy = Load()  # heavy jobs never wait for a CPU, so they count as other work
        self.others = OtherWork()
        self.overloaded_since = math.inf
        self.kept_for: Job | None = None
        self.busiest: tuple[Job, ...] = ()

    # Whether a job fits

    @property
    def total(self) -> float:
        return self.governed.total + self._other_work()

    def _other_work(self) -> float:
        """Return the other work that counts: at most half of the limit, unless that is strict."""
        most = math.inf if self.limits.strict else self.limits.load / 2
        return min(self.others.cpus + self.heavy.total, most)

    def load(self) -> float:
        return self.governed.total + self.heavy.total + self.others.cpus

    def has_room(
        self, pool: CpuPool | None, cpus: float = 1, spare: float = 0, load: Load | None = None
    ) -> bool:
        """Whether a job of `cpus` fits under the limit and in its pool, beside the jobs' `load`."""
        load = load or self.governed
        levels = [(load.total + self._other_work(), self.limits.load)]
        if pool:
            levels.append((load.by_pool.get(pool, 0.0), pool[1]))
        for used, most in levels:
            # A job that wants more than there is needs all that there is.
            if max(most - used, 0) + spare <= max(min(cpus, most) - 1, 0) + min(SLACK, most / 2):
                return False
        return True

    def is_exceeded_by_jobs(self, pool: CpuPool | None) -> bool:
        """Whether jobs alone, without other work, want more than the limit or than this pool."""
        in_pool = self.governed.by_pool.get(pool, 0.0) - pool[1] if pool else 0.0
        return max(self.governed.total - self.limits.load, in_pool) > SLACK

    def spare_of(self, job: Job) -> float:
        return self.counts.get(job, NOTHING).spare

    def obstacle(self, job: Job, now: float) -> Obstacle | None:
        if self.limits.load == 0:
            return Obstacle(self, PAUSED)
        wanted, spare = job.stated_cpus or 1.0, 0.0
        if (lender := self.loans.keeper_around(job)) and (spare := self.spare_of(lender)):
            lent = self.loans.keepers[lender].inner_cpus
            if lent <= BUSY_ABOVE and not self.activity.running[lender].busy:
                return None  # the batch job may be waiting for this one, however much it wants
        elif self.kept_for not in (None, job):
            return Obstacle(self, "the CPUs are kept for a job that needs several", True)
        if self.has_room(job.cpu_pool, wanted, spare):
            return None
        if self.has_room(None, wanted, spare):
            return Obstacle(self, "the CPUs that it may use are busy", True, self.busiest)
        other = f", {self.others.cpus:.0f} of it other work" if self.others.cpus >= 0.5 else ""
        needs = f"needs {wanted:g} CPUs; " if job.stated_cpus else ""
        reason = f"{needs}load {self.load():.1f}{other}, limit {self.limits.load:g}"
        return Obstacle(self, reason, holds_up_terminal=True, in_the_way=self.busiest)

    def keep_for(self, job: Job, passed_since: float) -> None:
        if job.stated_cpus and not self.kept_for:
            starts = (each.since for each, count in self.counts.items() if count.cpus > BUSY_ABOVE)
            if min(starts, default=passed_since) > passed_since:
                self.kept_for = job

    # The account

    def update(self, job: Job, now: float) -> None:
        (self._count if job.state is State.RUNNING else self.remove)(job, now)
        if job is self.kept_for:
            self.kept_for = None

    def remove(self, job: Job, now: float) -> None:
        if job is self.kept_for:
            self.kept_for = None
        if job in self.counts:
            self._set(job, NOTHING, now)
            del self.counts[job]
            self.shares.set_share(job, 0, now)
            used = job.time_in(State.RUNNING, now) if job.is_ticket else job.cpu
            self.shares.charge(job, used, now, at_least=LEAST_TURN_S)

    def observe(self, sample: Sample) -> None:
        now, self.kept_for = sample.now, None
        self.others.observe(sample.others, now)
        for job, demand in self.activity.read_in(sample):
            self._count(job, now)
            self.shares.charge(job, demand.usage.cpu, now)
        awake = islice(self.activity.awake, MAX_COMPARED)
        self.busiest = tuple(heapq.nlargest(3, awake, key=lambda job: self.counts[job].cpus))
        is_overloaded = self.total > self.limits.load
        self.overloaded_since = min(self.overloaded_since, now) if is_overloaded else math.inf

    def _count(self, job: Job, now: float) -> None:
        """Count what a job uses, or what it keeps if that is more."""
        demand, keeper = self.activity.running[job], self.loans.keepers.get(job)
        # A measurement counts for whole CPUs in the shares, so that noise does not reorder them.
        used, share = demand.cpus, float(round(demand.cpus))
        if job.stated_cpus and demand.busy:  # asleep, it may be waiting for another job
            used = share = min(used, job.stated_cpus) if keeper else job.stated_cpus
        kept = 0.0
        if keeper:
            kept = min(self.loans.cpus_kept_by(job, now), self.limits.load) - keeper.inner_cpus
        self._set(job, Count(max(used, kept), max(kept - used, 0.0), demand.usage.cpu_pool), now)
        self.shares.set_share(job, min(max(share, kept), max(self.limits.load, 1)), now)

    def _set(self, job: Job, count: Count, now: float) -> None:
        old, self.counts[job] = self.counts.get(job, NOTHING), count
        if bool(count.cpus) != bool(old.cpus):
            for workspace in job.place.within:
                if members := self.within.pop(workspace, set()) ^ {job}:
                    self.within[workspace] = members
        if count != old:
            load = self.heavy if job.heavy else self.governed
            load.add(old.pool, -old.cpus)
            load.add(count.pool, count.cpus)
            if lender := self.loans.keeper_around(job):
                self.loans.keepers[lender].inner_cpus += count.cpus - old.cpus
                if lender in self.counts:
                    self._count(lender, now)
