"""Who pays when a pool of memory runs out: whatever is taking that memory now."""

import math
from collections.abc import Iterable

from governor.core.job import Job, State
from governor.core.trend import Trend
from governor.memory.estimates import Estimates
from governor.policy.model import Headroom, Sample, pools_of

LEAST_GROWTH, LEAST_SHARE = 2**22, 0.001  # bytes, and of a pool; less is not worth acting on
HEAD_START = 1.1  # for the last payer, or two jobs that grow alike would swap places all the time
BURST_S = 5.0  # for this long, a job that has grown still answers for a budget that is passed
UNWATCHED_S = 5.0  # after so long with no sample, nobody knows when the memory was taken


def noticeable(room: Headroom) -> float:
    return max(LEAST_GROWTH, LEAST_SHARE * room.size)


class PoolHistory:
    def __init__(self, rest: int, now: float) -> None:
        self.rest = Trend(rest)  # of all that is in no job, such as a browser
        self.released = 0  # the bytes that have joined the rest without growing
        self.began_at = self.read_at = now
        self.payer: Job | None = None


class Payers:
    def __init__(self, estimates: Estimates) -> None:
        self.estimates = estimates
        self.trends: dict[Job, Trend] = {}  # of every job that has been read
        self.pools: dict[tuple[str, str], PoolHistory] = {}  # by directory and name

    def observe(self, sample: Sample) -> None:
        self.trends |= {job: usage.trend for job, usage in sample.usage.items() if job.has_run}
        known, self.pools = self.pools, {}
        for room in sample.headroom:
            rest = room.used - sum(job.memory for job in self.jobs_in(room))
            pool = known.get((room.pool, room.name))
            if pool is None or sample.now - pool.read_at > UNWATCHED_S:
                pool = PoolHistory(rest, sample.now)
            pool.rest.note(rest - pool.released, sample.now - pool.began_at)
            pool.read_at, self.pools[room.pool, room.name] = sample.now, pool

    def remove(self, job: Job) -> None:
        if self.trends.pop(job, None) and job.released:
            for (directory, _), pool in self.pools.items():
                pool.released += job.memory if directory in pools_of(job) else 0

    def size(self, job: Job) -> int:
        """Return a job's size, with the idle commands that it has left behind."""
        return max(job.memory, self.trends[job].size if job in self.trends else 0)

    def jobs_in(self, room: Headroom) -> Iterable[Job]:
        """Our own limits do not count the programs that a person is using."""
        return (j for j in self.trends if room.holds(j) and (room.is_kernels or not j.in_use))

    def growth(self, room: Headroom) -> dict[Job, int]:
        """Return the present growth of each job that is taking a pool's memory."""
        least = noticeable(room)
        jobs = (
            j for j in self.jobs_in(room) if self.size(j) >= least and j.state is not State.HELD
        )
        found = ((job, self.trends[job].present_growth().size) for job in jobs)
        growth = {job: size for job, size in found if size >= least}
        return growth or (self._last_to_grow(room) if room.is_budget and room.left < 0 else {})

    def _last_to_grow(self, room: Headroom) -> dict[Job, int]:
        """A budget can be small enough for a tool to pass it between two readings."""
        trends = {
            job: self.trends[job] for job in self.jobs_in(room) if job.state is not State.HELD
        }
        late = [job for job, trend in trends.items() if trend.gain(BURST_S) >= noticeable(room)]
        last = min(late, key=lambda job: trends[job].clock - trends[job].times[-1], default=None)
        return {last: trends[last].gain(BURST_S)} if last else {}

    def choose(self, room: Headroom, growth: dict[Job, int], protects: bool) -> Job | None:
        """Return the job with the largest present growth, of those that are not within their word.

        If all the growers are, a job pays that is over what it has stated. If more goes to what is
        in no job, none pays, and the kernel makes its own choice. For a protected job, the same
        user's next one pays. If there is none, it pays itself unless the pool `protects` it.
        """
        pool = self.pools[room.pool, room.name]

        def is_within_its_word(job: Job) -> bool:
            return job.memory <= self.estimates.word_of(job) <= room.size

        def may_pay(job: Job) -> bool:
            return not (protects and job.place.protected)

        def excess(job: Job) -> int:
            return job.memory - (job.stated_memory or job.memory)

        def standing(job: Job) -> tuple[float, tuple[int, ...]]:
            return -growth[job] * (HEAD_START if job is pool.payer else 1), job.order

        suspects = [job for job in growth if not is_within_its_word(job)]
        most = max((growth[job] for job in suspects or growth), default=-math.inf)
        if most < pool.rest.present_growth().size:
            pool.payer = None
        elif suspects:
            uid = min(suspects, key=standing).uid
            own = (job for job in suspects if job.uid == uid and may_pay(job))
            pool.payer = min(
                own, key=lambda job: (job.place.protected, standing(job)), default=None
            )
        else:
            jobs = (j for j in self.jobs_in(room) if j.state is not State.HELD and may_pay(j))
            pool.payer = max(filter(lambda job: excess(job) > 0, jobs), key=excess, default=None)
        return pool.payer
