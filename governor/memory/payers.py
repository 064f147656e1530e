"""Who pays when a pool of memory runs out: whatever is taking that memory now."""

from collections.abc import Iterable

from governor.core.job import Job, State
from governor.core.trend import Trend
from governor.policy.model import Headroom, Sample, pools_of

LEAST_GROWTH, LEAST_SHARE = 2**22, 0.001  # bytes, and of a pool; less is not worth acting on
HEAD_START = 1.1  # for the last payer, or two jobs that grow alike would swap places all the time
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
    def __init__(self) -> None:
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

    def jobs_in(self, room: Headroom) -> Iterable[Job]:
        """`memory_limit` does not count the programs that a person is using."""
        return (j for j in self.trends if room.holds(j) and (room.is_kernels or not j.in_use))

    def growers(self, room: Headroom) -> list[Job]:
        """List the jobs that are taking a pool's memory, beginning with the one that pays.

        That is the one with the largest present growth. If more goes to what is in no job, none
        pays, and the kernel makes its own choice.
        """
        pool = self.pools[room.pool, room.name]
        growth = {
            job: self.trends[job].present_growth().size * (HEAD_START if job is pool.payer else 1)
            for job in self.jobs_in(room)
            if job.memory >= noticeable(room) and job.state is not State.HELD
        }
        growers = [job for job in growth if growth[job] >= noticeable(room)]
        growers.sort(key=lambda job: (-growth[job], job.order))
        if growers and growth[growers[0]] < pool.rest.present_growth().size:
            growers = []
        pool.payer = growers[0] if growers else None
        return growers
