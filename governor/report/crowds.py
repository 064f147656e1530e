"""Counting how many of a user's compilers run at once, and how many are asked for."""

from collections import defaultdict

from governor.core import roles
from governor.core.job import Job, State
from governor.jobs.registry import Observer


class Crowds(Observer):
    """Each count peaks as some compiler arrives or starts, and that one keeps it in `Job.crowd`."""

    def __init__(self) -> None:
        self.present: defaultdict[int, set[Job]] = defaultdict(set)  # by uid
        self.running: defaultdict[int, set[Job]] = defaultdict(set)

    def changed(self, job: Job) -> None:
        if job.role is roles.BUILD_STEP:
            present, running = self.present[job.uid], self.running[job.uid]
            present.add(job)
            (running.add if job.state is State.RUNNING else running.discard)(job)
            at_once, asked = job.crowd or (0, 0)
            job.crowd = max(at_once, len(running)), max(asked, len(present))

    def ended(self, job: Job) -> None:
        self.present[job.uid].discard(job)
        self.running[job.uid].discard(job)
