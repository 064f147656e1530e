"""Which batch jobs wait for more than a CPU, so that their runner may offer others past them."""

import time

from governor.api.api import Hindrance
from governor.core.job import Job, State
from governor.jobs.registry import Registry
from governor.jobs.scheduler import Scheduler
from governor.policy.budgets import Budgets
from governor.policy.cpus import Cpus

SETTLED_S = 1.0  # a shorter wait beside a free CPU may only be for the next measurement


def of_user(uid: int, registry: Registry, scheduler: Scheduler) -> dict[str, Hindrance | None]:
    """Return the hindrance of each of a user's batch jobs that is yet to start, by its label."""
    policy, now = scheduler.policy, time.monotonic()

    def hindrance(job: Job) -> Hindrance | None:
        if job.state is State.HELD or job.suspended:
            return "hold"
        if job.state is not State.QUEUED:
            return None
        if not policy.queue.gpus.fits(job):
            return "room"
        if job not in policy.queue.ready:
            return "rule"
        if now - job.since < SETTLED_S:
            return None
        obstacle = policy.obstacle(job, now)  # CPUs are asked about before memory
        return "room" if obstacle and not isinstance(obstacle.resource, Cpus | Budgets) else None

    own = (job for job in registry.jobs.values() if job.uid == uid and not job.has_run)
    return {label: hindrance(job) for job in own if (label := job.batch)}
