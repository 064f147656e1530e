"""What the two policies have in common."""

import math

from governor.core.job import Job
from governor.core.settings import Limits
from governor.policy.activity import Activity
from governor.policy.ledger import Obstacle, Part, Resource
from governor.policy.model import Sample
from governor.policy.queue import Queue


class Policy:
    """The caller reports every change to a job and every sample, and asks what to do."""

    def __init__(self, limits: Limits, activity: Activity, queue: Queue, *parts: Part) -> None:
        """The parts are updated in this order, and resources are asked in it."""
        self.activity, self.queue, self.parts = activity, queue, [activity, *parts, queue]
        self.resources = [part for part in parts if isinstance(part, Resource)]
        self.waiting, self.order, self.running = queue.waiting, queue.order, activity.running
        self.sample = Sample(now=-math.inf)
        self.set_limits(limits)

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits
        for part in self.parts:
            part.limits = limits

    def update(self, job: Job, now: float) -> None:
        for part in self.parts:
            part.update(job, now)

    def remove(self, job: Job, now: float) -> None:
        for part in reversed(self.parts):
            part.remove(job, now)

    def observe(self, sample: Sample) -> None:
        self.sample = sample
        for part in self.parts:
            part.observe(sample)

    def obstacle(self, job: Job, now: float, ignored: Resource | None = None) -> Obstacle | None:
        for resource in self.resources:
            if resource is not ignored and (obstacle := resource.obstacle(job, now)):
                return obstacle
        return None

    def holdup(self, job: Job, now: float) -> Obstacle | None:
        """Return what the policy meets when it comes to a waiting job."""
        return self.obstacle(job, now)

    def demand(self, job: Job) -> float:
        """Return the CPUs that a job counts for."""
        return float(job in self.running)

    def memory_use(self) -> tuple[int, int]:
        """Return the bytes that started jobs hold, and those kept free for them to grow into."""
        return 0, 0

    def is_stale(self, now: float) -> bool:
        """Whether a decision now should have a new sample first."""
        return True
