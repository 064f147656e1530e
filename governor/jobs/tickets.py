"""The batch jobs that the policy knows of, and that have no process: the registry's counterpart.

A ticket that runs is a place. Its runner starts jobs in it, and if one lasts, that becomes a job of
the registry and takes the place over. Nothing is recorded, since runners tell a new daemon again.
"""

import time
from collections.abc import Callable

from governor.core.job import Event, Job
from governor.jobs.scheduler import Scheduler


class Tickets:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        scheduler.admit_ticket = self.admit
        self.jobs: dict[Job, None] = {}
        self.removed: set[Job] = set()  # until their runners have obeyed
        self.after_change: Callable[[Job], None] = lambda job: None

    def __contains__(self, job: Job) -> bool:
        return job in self.jobs or job in self.removed

    def add(self, job: Job) -> None:
        self.jobs[job] = None
        self.note_change(job)

    def drop(self, job: Job) -> None:
        self.removed.discard(job)
        if job in self.jobs:
            del self.jobs[job]
            self._scheduler.ended(job)

    def note_change(self, job: Job) -> None:
        if job in self.jobs:
            self._scheduler.changed(job)
            self.after_change(job)

    def admit(self, job: Job, reason: str, pin: bool = False) -> None:
        job.pinned |= pin
        self._apply(job, Event.ADMIT, reason)

    def hold(self, job: Job, by_owner: bool = False) -> bool:
        job.note_holder(by_owner)
        self._apply(job, Event.HOLD, "it is held")
        return True

    def end_hold(self, job: Job) -> None:
        self._apply(job, Event.ADMIT if job.has_run else Event.REQUEUE, "its hold has ended")

    def remove(self, job: Job) -> None:
        self.drop(job)
        job.removed = True
        self.removed.add(job)
        self.after_change(job)

    def _apply(self, job: Job, event: Event, reason: str) -> None:
        if job.can(event):
            job.reason = reason
            job.apply(event, time.monotonic())
        self.note_change(job)
