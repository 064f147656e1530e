"""Which jobs the machine's memory and I/O pressure hold back.

The kernel's figures cover every process, so one user at their own cgroup's limit, or one copy to a
slow disk, raises them for all. They count only where running jobs are seen to stall too.
"""

from governor.core.job import Job
from governor.policy.activity import Activity
from governor.policy.ledger import Obstacle, Resource
from governor.policy.model import MACHINE, Sample, pools_of

MEMORY_PRESSURE = 0.1
IO_PRESSURE = 0.3
STALLED_ABOVE = 0.15  # of a job's time; one reading that happens on a short wait stays under this
REMEMBER_S = 5.0  # or the end of a stalled job would at once let in a whole wave


class Pressure(Resource):
    def __init__(self, activity: Activity) -> None:
        self.activity = activity
        self.sample = Sample(now=0.0)
        self.seen_at: dict[object, float] = {}  # when a job last stalled, by pool and by program

    def observe(self, sample: Sample) -> None:
        self.sample = sample
        self.seen_at = {key: at for key, at in self.seen_at.items() if at > sample.now - REMEMBER_S}
        for job, demand in self.activity.read_in(sample):
            if demand.stall > STALLED_ABOVE:
                pools = (pool for pool in pools_of(job) if pool in sample.free)
                tightest = min(pools, key=sample.free.__getitem__, default=MACHINE)
                self.seen_at[tightest] = self.seen_at[job.uid, job.program] = sample.now

    def obstacle(self, job: Job, now: float) -> Obstacle | None:
        """A job waits only for one that is at work, so jobs under pressure run one at a time."""
        awake = self.activity.awake
        if (pressure := self.sample.memory_pressure) > MEMORY_PRESSURE:
            short = self.seen_at.keys() & pools_of(job)
            if short and any(short.intersection(pools_of(other)) for other in awake):
                return Obstacle(self, f"memory pressure is {pressure:.0%}")
        if (pressure := self.sample.io_pressure) > IO_PRESSURE:
            program = job.uid, job.program  # another may need no disk at all, or a different one
            if program in self.seen_at and any((j.uid, j.program) == program for j in awake):
                return Obstacle(self, f"I/O pressure is {pressure:.0%}")
        return None
