"""How much memory each job holds, and what it is expected to grow into.

Freezing frees nothing. So each job that is still growing claims what it may grow into. Each sample
renews the claims.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from governor.core.job import Job, State
from governor.core.trend import Trend
from governor.memory.estimates import MARGIN, Estimates
from governor.policy.activity import Activity
from governor.policy.ledger import Resource
from governor.policy.loans import Loans
from governor.policy.model import MACHINE, Sample, Usage, pools_of

UNSEEN_NEED = 2**30  # bytes, for a program that has never run: a heavy C++ compile
GROWTH = 4  # a growing job with no known peak may yet reach this multiple of its size
MAX_LARGE_CLAIMS = 4  # the margin is enough for the others, since few jobs are huge together
MAX_SHARE_OF_POOL = 0.8  # for a claim that is not known, so that small jobs can run in the rest
HORIZON_S = 30.0  # a job claims no more than it would take in this time, at its pace
NEGLIGIBLE_SHARE = 0.01  # of a pool
SETTLED_BUSY_S = 3.0  # a job that works this long without growing has shown its size
SETTLED_IDLE_S = 0.5  # a job that idles this long without growing has shown its size
SETTLED_SHARE = 0.05  # of its size; a job that gains less in that time is not growing
LAG_S = 0.02  # a job has grown for about this long since it was read


@dataclass(slots=True)
class Started:
    """What is kept of a job that has started."""

    size: int = 0
    trend: Trend = field(default_factory=Trend)  # the sensors' own
    has_taught: bool = False  # its size is part of its program's estimate
    growing: bool = True
    pace: float = 0.0  # its average rate of growth since it became a job

    @property
    def speed(self) -> float:
        """The rate to expect. At any one reading it may have been waiting for a CPU."""
        return max(self.trend.rate, self.pace)


NOT_STARTED = Started()


class Claim(NamedTuple):
    growth: float = 0.0  # the bytes that a job has yet to take, on the evidence
    guess: float = 0.0  # what it may take besides, if it has yet to show its size
    is_unknown: bool = False


NO_CLAIM = Claim()


class Pool:
    """The memory of one pool, and the claims on it since the last sample."""

    def __init__(self, name: str, free: int, held: int, reserve: int) -> None:
        self.name = name
        self.free = free
        self.capacity = max(free + held, 0)
        self.negligible = NEGLIGIBLE_SHARE * self.capacity
        self.leeway = reserve / 2 if name == MACHINE else 0
        self.claims: dict[Job, Claim] = {}
        self.claimed = self.guessed = 0.0
        self.unknown_claims = 0
        self.frozen: set[Job] = set()  # the started jobs that have been refused memory

    def put(self, job: Job, claim: Claim) -> None:
        old = self.claims.pop(job, NO_CLAIM)
        if claim is not NO_CLAIM:
            self.claims[job] = claim
        self.claimed += claim.growth - old.growth
        self.guessed += claim.guess - old.guess
        self.unknown_claims += claim.is_unknown - old.is_unknown


class Claims(Resource):
    def __init__(self, activity: Activity, estimates: Estimates, loans: Loans) -> None:
        self.activity, self.estimates, self.loans = activity, estimates, loans
        self.pools: dict[str, Pool] = {}
        self.held: Counter[str] = Counter()  # by started jobs, in each pool
        self.started: dict[Job, Started] = {}
        self.claiming: set[Job] = set()  # the started jobs that are expected to grow
        self.keepers: set[Job] = set()  # the started batch jobs that have stated their memory
        self.out_of_room: set[Job] = set()  # those that are stopped because memory has run out
        # Running jobs that grow, and could be frozen. They claim again only once they are served.
        self.unserved: set[Job] = set()

    def update(self, job: Job, now: float) -> None:
        if job.has_run and job not in self.started:
            self.started[job] = Started()
            self.claiming.add(job)
        self._forget(job)
        if job.has_run and job.stated_memory and job.batch:
            self.keepers.add(job)
        if job.out_of_room:
            self.out_of_room.add(job)
        if job in self.keepers or (job in self.claiming and job.state is State.RUNNING):
            self.serve(job)

    def remove(self, job: Job, now: float) -> None:
        self._forget(job)
        if started := self.started.pop(job, None):
            self.claiming.discard(job)
            for name in pools_of(job):
                self.held[name] -= started.size
            self.held = +self.held  # without the workspaces that have gone
            for pool in self.pools_around(job):
                pool.free += started.size
            self.estimates.learn_run(job, job.time_in(State.RUNNING, now))

    def _forget(self, job: Job) -> None:
        for jobs in (self.keepers, self.unserved, self.out_of_room):
            jobs.discard(job)
        for pool in self.pools_around(job):
            pool.put(job, NO_CLAIM)

    def observe(self, sample: Sample) -> None:
        for job, demand in self.activity.read_in(sample):
            self._measure(job, demand.usage, sample.now)
        self.pools = {
            name: Pool(name, free, self.held[name], sample.reserve)
            for name, free in sample.free.items()
        }
        self.unserved = set()
        for job in self.claiming:
            started, runs = self.started[job], job in self.activity.running
            is_astir = job in self.activity.awake or started.trend.has_risen
            grows = runs and started.growing and started.size and is_astir
            if grows and self.activity.may_freeze(job, sample.now):
                self.unserved.add(job)
            elif (runs or job in self.keepers) and job not in self.loans.lending:
                self.serve(job)

    def _measure(self, job: Job, usage: Usage, now: float) -> None:
        size = usage.memory
        started, ran = self.started[job], job.time_in(State.RUNNING, now)
        for name in pools_of(job):
            self.held[name] += size - started.size
        trend = started.trend = usage.trend
        started.size, started.pace = size, trend.gain(ran) / max(ran, 0.001)
        is_at_work = job in self.activity.awake or trend.gain(SETTLED_IDLE_S / 2) > 0
        patience = SETTLED_BUSY_S if is_at_work else SETTLED_IDLE_S
        started.growing = ran < patience or trend.gain(patience) > SETTLED_SHARE * size
        if not started.growing and not started.has_taught:
            started.has_taught = True
            self.estimates.learn_size(job)
        known = self.estimates.of(job)
        before_peak = known and job.peak_memory * MARGIN < known.memory and ran < 2 * known.seconds
        if started.growing or before_peak or size < (job.stated_memory or 0):
            self.claiming.add(job)
        else:
            self.claiming.discard(job)

    def serve(self, job: Job) -> None:
        """Enter a job's claim in each of its pools."""
        self.unserved.discard(job)
        for pool in self.pools_around(job):
            pool.put(job, self.claim(job, pool))

    def use(self) -> tuple[int, int]:
        if (pool := self.pools.get(MACHINE)) is None:
            return 0, 0
        return self.held[MACHINE], round(max(min(pool.claimed + pool.guessed, pool.free), 0))

    # What a job is expected to need

    def size(self, job: Job) -> int:
        return self.started[job].size if job in self.started else 0

    def pools_around(self, job: Job) -> list[Pool]:
        return [self.pools[name] for name in pools_of(job) if name in self.pools]

    def known_peak(self, job: Job) -> float | None:
        """Return what was stated, or else what the command needed before, unless it is outgrown."""
        known = self.estimates.of(job)
        peak = job.stated_memory or (known.memory * MARGIN if known else None)
        return peak if peak is not None and job.peak_memory <= peak else None

    def guess(self, job: Job, pool: Pool) -> float:
        typical = self.estimates.typical_memory(job)
        if typical is None:
            return min(UNSEEN_NEED, (1 - MAX_SHARE_OF_POOL) * pool.capacity)
        return min(typical * MARGIN, MAX_SHARE_OF_POOL * pool.capacity)

    def claim(self, job: Job, pool: Pool) -> Claim:
        size = self.size(job)
        if (peak := self.known_peak(job)) is not None:
            return Claim(max(peak - size, 0.0))
        started = self.started.get(job, NOT_STARTED)
        # A frozen job's claim must not shrink because smaller jobs have been served after it.
        is_large = pool.unknown_claims < MAX_LARGE_CLAIMS or job in pool.frozen
        peak = (job.peak_memory + started.trend.rate * LAG_S) * (GROWTH if is_large else MARGIN)
        peak = max(min(peak, MAX_SHARE_OF_POOL * pool.capacity), job.peak_memory * MARGIN)
        growth = min(peak - size, started.speed * HORIZON_S)
        return Claim(growth, max(self.guess(job, pool) - size - growth, 0.0), is_unknown=True)
