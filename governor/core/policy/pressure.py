"""Which jobs the machine's memory and I/O pressure hold back.

The kernel's figures cover every process, so one user at their own cgroup's limit, or one copy to a
slow disk, raises them for all. They count only where running jobs are seen to stall too.
"""

from collections.abc import Iterable

from governor.core.job import Job
from governor.core.policy.memory import Memory, Program
from governor.core.policy.model import MACHINE, Sample

MEMORY_PRESSURE = 0.1
IO_PRESSURE = 0.3
REMEMBER_S = 5.0  # or the end or freeze of a stalled job would at once let in a whole wave


class Pressure:
    def __init__(self) -> None:
        self.memory = self.io = 0.0
        self.pools: dict[str, float] = {}  # when a job last stalled there
        self.programs: dict[Program, float] = {}

    def observe(self, sample: Sample, stalled: Iterable[Job], memory: Memory) -> None:
        self.memory, self.io = sample.memory_pressure, sample.io_pressure
        since = sample.now - REMEMBER_S
        self.pools = {pool: at for pool, at in self.pools.items() if at > since}
        self.programs = {program: at for program, at in self.programs.items() if at > since}
        for job in stalled:
            self.pools[memory.tightest_pool(job)] = sample.now
            self.programs[job.uid, job.program] = sample.now

    @property
    def short_pools(self) -> set[str]:
        return set(self.pools) if self.memory > MEMORY_PRESSURE else set()

    def obstacle(self, job: Job, working: Iterable[Job]) -> str | None:
        """Why a job should wait for one of those that are at work."""
        short = self.short_pools.intersection((MACHINE, *job.pools))
        # Another program may need no disk at all, or a different one.
        is_slow = self.io > IO_PRESSURE and (job.uid, job.program) in self.programs
        for other in working if short or is_slow else ():
            if short.intersection((MACHINE, *other.pools)):
                return f"memory pressure is {self.memory:.0%}"
            if is_slow and (other.uid, other.program) == (job.uid, job.program):
                return f"I/O pressure is {self.io:.0%}"
        return None
