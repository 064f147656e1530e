"""The CPUs: what running jobs and other work count for, and whether one more job fits."""

import math
from collections import deque
from typing import NamedTuple

from governor.core.estimates import Estimates
from governor.core.job import CpuPool, Job, State
from governor.core.policy.activity import BUSY_ABOVE, Activity, Demand
from governor.core.policy.ledger import Obstacle, Resource
from governor.core.policy.model import PAUSED, Sample, is_waiting
from governor.core.policy.shares import LEAST_TURN_S, Shares
from governor.core.settings import Limits

SLACK = 0.35  # of a CPU; waiting until a whole one is free would leave it idle
BLIP_S = 0.3  # a page load or a `git status` is over before this
BATCH_SLEEP_S = 30.0  # a batch job may load its data for this long before it computes
BURST_S = 1.0  # if all the sleeping batch jobs wake together, they should be done in this time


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
    def __init__(
        self, limits: Limits, activity: Activity, shares: Shares, estimates: Estimates
    ) -> None:
        self.limits = limits
        self.activity = activity
        self.shares = shares
        self.estimates = estimates
        self.counts: dict[Job, Count] = {}
        self.governed = Load()
        self.heavy = Load()  # heavy jobs never wait for a CPU, so they count as other work
        self.others = OtherWork()
        self.overloaded_since = math.inf
        self.kept_for: Job | None = None
        # The jobs inside a batch job use the CPUs that it keeps.
        self.lender: dict[Job, Job] = {}  # the batch job around each of them
        self.lent: dict[Job, float] = {}  # what the running ones count for, by batch job
        self.borrowers: dict[Job, dict[Job, None]] = {}  # the waiting ones, by batch job

    # Whether a job fits

    @property
    def total(self) -> float:
        return self.governed.total + self._other_work()

    def _other_work(self) -> float:
        """Unless the limit is strict, other work counts for at most half of it."""
        most = math.inf if self.limits.strict else self.limits.load / 2
        return min(self.others.cpus + self.heavy.total, most)

    def load(self) -> float:
        return self.governed.total + self.heavy.total + self.others.cpus

    def has_room(
        self,
        pool: CpuPool | None = None,
        cpus: float = 1.0,
        spare: float = 0.0,
        without: Load | None = None,
    ) -> bool:
        """Whether a job of `cpus` fits under the limit, and in its pool."""
        load = self.governed.less(without) if without else self.governed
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

    def obstacle(self, job: Job, now: float) -> Obstacle | None:
        if self.limits.load == 0:
            return Obstacle(self, PAUSED)
        wanted, spare = job.stated_cpus or 1.0, 0.0
        if (lender := self.lender.get(job)) and (spare := self.counts.get(lender, NOTHING).spare):
            if not self.activity.running[lender].busy and self.lent[lender] <= BUSY_ABOVE:
                return None  # the batch job may be waiting for this one, however much it wants
        elif self.kept_for not in (None, job):
            return Obstacle(self, "the CPUs are kept for a job that needs several", True)
        if self.has_room(job.cpu_pool, wanted, spare):
            return None
        if self.has_room(None, wanted, spare):
            return Obstacle(self, "the CPUs that it may use are busy", True)
        other = f", {self.others.cpus:.0f} of it other work" if self.others.cpus >= 0.5 else ""
        needs = f"needs {wanted:g} CPUs; " if job.stated_cpus else ""
        reason = f"{needs}load {self.load():.1f}{other}, limit {self.limits.load:g}"
        return Obstacle(self, reason, holds_up_terminal=True)

    def keep_for(self, job: Job, passed_since: float) -> None:
        if job.stated_cpus and not self.kept_for:
            starts = (each.since for each, count in self.counts.items() if count.cpus > BUSY_ABOVE)
            if min(starts, default=passed_since) > passed_since:
                self.kept_for = job

    # The account

    def update(self, job: Job, now: float) -> None:
        self._leave(job, now, stays=job.state is State.RUNNING)
        if job.batch:
            self.lent.setdefault(job, 0.0)
        elif lender := next((outer for outer in self.activity.around(job) if outer.batch), None):
            self.lender[job] = lender
            if is_waiting(job):
                self.borrowers.setdefault(lender, {})[job] = None
        if job.state is State.RUNNING:
            self._count(job, self.activity.running[job], now)

    def remove(self, job: Job, now: float) -> None:
        self._leave(job, now, stays=False)
        self.lender.pop(job, None)
        self.lent.pop(job, None)

    def _leave(self, job: Job, now: float, stays: bool) -> None:
        if job is self.kept_for:
            self.kept_for = None
        if (lender := self.lender.get(job)) and lender in self.borrowers:
            self.borrowers[lender].pop(job, None)
            if not self.borrowers[lender]:
                del self.borrowers[lender]
        if job in self.counts and not stays:
            self._set(job, NOTHING, 0, now)
            self.shares.charge(job, job.cpu, now, at_least=LEAST_TURN_S)
            del self.counts[job]

    def observe(self, sample: Sample) -> None:
        now, self.kept_for = sample.now, None
        self.others.observe(sample.others, now)
        for job, demand in self.activity.read_in(sample):
            self._count(job, demand, now)
            self.shares.charge(job, demand.usage.cpu, now)
        is_overloaded = self.total > self.limits.load
        self.overloaded_since = min(self.overloaded_since, now) if is_overloaded else math.inf

    def _count(self, job: Job, demand: Demand, now: float) -> None:
        """Count what a job uses, or what it keeps if that is more."""
        used, kept, limit = demand.cpus, 0.0, self.limits.load
        if job.stated_cpus and demand.busy:  # asleep, it may be waiting for another job
            used = min(used, job.stated_cpus) if job in self.lent else job.stated_cpus
        if job in self.lent:
            kept = min(self._kept_by(job, demand, now), limit) - self.lent[job]
        # A measurement counts for whole CPUs in the shares, so that noise does not reorder them.
        share = max(used if job.stated_cpus and demand.busy else round(used), kept)
        count = Count(max(used, kept), max(kept - used, 0.0), demand.usage.cpu_pool)
        self._set(job, count, min(share, max(limit, 1)), now)

    def _kept_by(self, job: Job, demand: Demand, now: float) -> float:
        """Return the CPUs that a batch job keeps while it sleeps, since many compute only later."""
        if job.stated_cpus:
            return job.stated_cpus
        if now - demand.active_at >= BATCH_SLEEP_S:
            return 0.0
        earlier = self.estimates.of_similar(job)
        if earlier and job.time_in(State.RUNNING, now) < 2 * earlier.seconds:
            return min(earlier.cpu / BURST_S, 1.0)
        return 1.0

    def _set(self, job: Job, count: Count, share: float, now: float) -> None:
        old, self.counts[job] = self.counts.get(job, NOTHING), count
        self.shares.set_share(job, share)
        if count != old:
            load = self.heavy if job.heavy else self.governed
            load.add(old.pool, -old.cpus)
            load.add(count.pool, count.cpus)
            if (lender := self.lender.get(job)) and lender in self.lent:
                self.lent[lender] += count.cpus - old.cpus
                if lender in self.activity.running:
                    self._count(lender, self.activity.running[lender], now)
