"""Which jobs the machine's memory and I/O pressure hold back.

The kernel's figures cover every process, so one user at their own cgroup's limit, or one copy to a
slow disk, raises them for all. They count only where running jobs are seen to stall too.
"""

from governor.core.job import Job
from governor.core.policy.memory import pools_of
from governor.core.policy.model import MACHINE, Sample

MEMORY_PRESSURE = 0.1
IO_PRESSURE = 0.3
STALLED_ABOVE = 0.15  # of a job's time; one reading that happens on a short wait stays under this
REMEMBER_S = 5.0  # or the end of a stalled job would at once let in a whole wave


class Stalls:
    def __init__(self) -> None:
        self.sample = Sample(now=0.0)
        self.seen_at: dict[object, float] = {}  # when a job last stalled, by pool and by program

    def observe(self, sample: Sample, stalls: dict[Job, float]) -> None:
        self.sample = sample
        self.seen_at = {key: at for key, at in self.seen_at.items() if at > sample.now - REMEMBER_S}
        for job, stall in stalls.items():
            if stall > STALLED_ABOVE:
                pools = (pool for pool in pools_of(job) if pool in sample.free)
                tightest = min(pools, key=sample.free.__getitem__, default=MACHINE)
                self.seen_at[tightest] = self.seen_at[job.uid, job.program] = sample.now

    def obstacle(self, job: Job, working: list[Job]) -> str | None:
        """Say why a job should wait for one of those that are at work."""
        memory, io, program = (
            self.sample.memory_pressure,
            self.sample.io_pressure,
            (job.uid, job.program),
        )
        if memory > MEMORY_PRESSURE:
            short = self.seen_at.keys() & pools_of(job)
            if short and any(short.intersection(pools_of(other)) for other in working):
                return f"memory pressure is {memory:.0%}"
        # Another program may need no disk at all, or a different one.
        is_slow = io > IO_PRESSURE and program in self.seen_at
        if is_slow and any((other.uid, other.program) == program for other in working):
            return f"I/O pressure is {io:.0%}"
        return None
