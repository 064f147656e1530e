"""How much memory jobs are expected to need, and whether one more fits.

Freezing frees nothing. So each job that is still growing claims what it may grow into, and a job
runs only if its claim fits beside those of the bigger ones.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from governor.core import text
from governor.core.estimates import Estimates, Run
from governor.core.job import Job, State
from governor.core.policy.model import MACHINE

MARGIN = 1.1  # a peak can fall between two readings
UNSEEN_NEED = 2**30  # bytes, for a program that has never run: a heavy C++ compile
# A growing job with no known peak may yet reach this multiple of its size. The margin is enough
# for all but the biggest few, since many are unlikely to be huge together.
GROWTH = 4
FEW = 4
MOST = 0.8  # of a pool, for any claim that is not known; small jobs can run in the rest
NEGLIGIBLE = 0.01  # of a pool
TINY = 2**25  # bytes; such a job may use half of the machine's reserve
SETTLED_BUSY_S = 3.0  # a job that works this long without growing has shown its size
SETTLED_IDLE_S = 0.5  # the same for an idle job, unless it grew for a shorter time than that
LAG_S = 0.02  # a job has grown for about this long since it was read
REACTION_S = 0.1  # of growth, from a reading until a freeze has certainly taken effect


@dataclass(slots=True)
class Footprint:
    """A started job's. Its times count only while the job runs."""

    known: Run | None
    size: int = 0
    grown_to: int = 0
    grew_at: float = 0.0
    read_at: float = 0.0
    rate: float = 0.0  # of its recent growth, in bytes a second
    growing: bool = True


def pools_of(job: Job) -> tuple[str, ...]:
    return (MACHINE, *job.pools)


class Memory:
    def __init__(self, estimates: Estimates) -> None:
        self.estimates = estimates
        self.free: dict[str, int] = {}
        self.reserve = 0
        self.held: Counter[str] = Counter()  # by started jobs, in each pool
        self.started: dict[Job, Footprint] = {}
        self.claiming: set[Job] = set()  # started, and expected to grow

    def start(self, job: Job) -> None:
        if job not in self.started:
            self.started[job] = Footprint(self.estimates.of(job))
            self.claiming.add(job)

    def end(self, job: Job, now: float) -> None:
        if footprint := self.started.pop(job, None):
            self.claiming.discard(job)
            for pool in pools_of(job):
                self.held[pool] -= footprint.size
                if pool in self.free:
                    self.free[pool] += footprint.size
            self.estimates.learn_run(job, job.time_in(State.RUNNING, now))

    def observe(self, job: Job, size: int, is_idle: bool, now: float) -> None:
        footprint, ran = self.started[job], job.time_in(State.RUNNING, now)
        for pool in pools_of(job):
            self.held[pool] += size - footprint.size
        had_size = footprint.size or not job.heavy  # a heavy job grew before it was found
        rate = (size - footprint.size) / max(ran - footprint.read_at, 0.001) if had_size else 0
        footprint.size, footprint.read_at = size, ran
        footprint.rate = max(rate, footprint.rate / 2)
        patience = min(footprint.grew_at, SETTLED_IDLE_S) if is_idle else SETTLED_BUSY_S
        if size > footprint.grown_to * 1.05:
            footprint.grown_to, footprint.grew_at, footprint.growing = size, ran, True
        elif footprint.growing and ran - footprint.grew_at >= patience:
            footprint.growing = False
            self.estimates.learn_size(job)
        known = footprint.known
        before_peak = known and job.peak_memory * MARGIN < known.memory and ran < 2 * known.seconds
        if footprint.growing or before_peak or size < (job.stated_memory or 0):
            self.claiming.add(job)
        else:
            self.claiming.discard(job)

    def size(self, job: Job) -> int:
        return self.started[job].size if job in self.started else 0

    def is_growing(self, job: Job) -> bool:
        return self.started[job].growing and self.started[job].size > 0

    def known_peak(self, job: Job) -> float | None:
        """Return what was stated, or else what the command needed before, unless it is outgrown."""
        known = self.started[job].known if job in self.started else self.estimates.of(job)
        peak = job.stated_memory or (known.memory * MARGIN if known else None)
        return peak if peak is not None and job.peak_memory <= peak else None


class Room:
    """The memory of one pool, as one decision hands it out: to running jobs, the biggest first."""

    def __init__(self, memory: Memory, pool: str, active: set[Job]) -> None:
        self.memory = memory
        self.pool = pool
        self._active = active  # running jobs that make progress, and so may end
        self.free = memory.free[pool]
        self.capacity = max(self.free + memory.held[pool], 0)
        self.negligible = NEGLIGIBLE * self.capacity
        self.leeway = memory.reserve / 2 if pool == MACHINE else 0
        self.claims: dict[Job, float] = {}
        self.claimed = 0.0
        self.guessed = 0.0  # what jobs that have yet to show their size may take besides
        self.unknown = 0  # how many claims are not known
        self.has_frozen = False  # a started job waits for memory here
        self.is_kept = False  # a job that has waited long has a claim too

    @property
    def active(self) -> Iterator[Job]:
        return (job for job in self._active if self.pool in pools_of(job))

    def _guess(self, job: Job) -> float:
        typical = self.memory.estimates.typical_memory(job)
        if typical is None:
            return min(UNSEEN_NEED, (1 - MOST) * self.capacity)
        return min(typical * MARGIN, MOST * self.capacity)

    def claim(self, job: Job) -> float:
        """Return the bytes that a job has yet to take, on the evidence."""
        peak = self.memory.known_peak(job)
        if peak is None:
            rate = self.memory.started[job].rate if job in self.memory.started else 0
            size = job.peak_memory + rate * LAG_S
            growth = GROWTH if self.unknown < FEW else MARGIN
            peak = max(min(size * growth, MOST * self.capacity), job.peak_memory * MARGIN)
        return max(peak - self.memory.size(job), 0.0)

    def take(self, job: Job) -> None:
        claim = self.claims[job] = self.claim(job)
        self.claimed += claim
        if self.memory.known_peak(job) is None:
            self.unknown += 1
            self.guessed += max(self._guess(job) - self.memory.size(job) - claim, 0.0)

    def need(self, job: Job) -> float:
        if self.memory.known_peak(job) is not None:
            return self.claim(job)
        ahead = self.claimed + (0 if job.has_run else self.guessed)
        is_first = ahead <= self.negligible and not self.has_frozen
        if job.has_run:  # with no bigger job growing, it may go on until memory is really short
            soon = self.memory.started[job].rate * REACTION_S
            return min(self.claim(job), soon) if is_first else self.claim(job)
        # With nothing growing, the only way to learn its size is to try it.
        return 0.0 if is_first else self._guess(job)

    def shortage(self, job: Job, outer: list[Job]) -> str | None:
        """Say why a job must wait. The jobs that it runs inside wait for it, so do not count."""
        need = self.need(job)
        spare = self.free - self.claimed + sum(self.claims.get(each, 0.0) for each in outer)
        if not job.has_run:
            spare -= self.guessed
            if self.has_frozen and self.memory.known_peak(job) is None:
                spare = min(spare, self.negligible)  # or it would take what the frozen one needs
        is_tiny = (self.memory.known_peak(job) or job.peak_memory or need) <= TINY
        if need <= spare + (self.leeway if is_tiny else 0):
            return None
        if not any(self._is_rival(each, job, outer) for each in self.active):
            return None
        return f"needs {text.size(need)} of memory, {text.size(spare)} free"

    def _is_rival(self, other: Job, job: Job, outer: list[Job]) -> bool:
        """Whether it is worth waiting for a job to end. With no rival, a job runs alone."""
        if other is job or other in outer:
            return False
        at_stake = self.memory.size(other) + self.claims.get(other, 0.0)
        return not job.has_run or at_stake > self.negligible

    def would_fit_without(self, job: Job, others: set[Job]) -> bool:
        freed = sum(self.memory.size(each) + self.claims.get(each, 0.0) for each in others)
        return others.issuperset(self.active) or self.need(job) <= self.free - self.claimed + freed
