"""How long each batch job has stood still because the jobs inside it were waiting.

That time does not count towards its time limit.
"""

import math
import time
from weakref import WeakKeyDictionary

from governor.core.job import Job, State
from governor.jobs.registry import Observer


def _runs(job: Job) -> bool:
    return job.state is State.RUNNING or bool(job.slurm_id)


class InnerWaits(Observer):
    def __init__(self) -> None:
        # The seconds so far, and since when the job has been standing still.
        self._counts: WeakKeyDictionary[Job, tuple[float, float]] = WeakKeyDictionary()

    def changed(self, job: Job) -> None:
        for each in (job, *job.outers):
            if each.batch:
                self.count(each)

    def count(self, job: Job) -> float:
        now, (seconds, since) = time.monotonic(), self._counts.get(job, (0.0, math.inf))
        seconds += max(now - since, 0)
        innermost = (each for each in job.inner if not each.inner)
        stands_still = _runs(job) and job.inner and not any(map(_runs, innermost))
        self._counts[job] = seconds, now if stands_still else math.inf
        return seconds
