"""The waiting jobs, under either policy: their order, `ctl move`, and the longest wait."""

import math

from governor.core.job import Event, Job, State
from governor.gpus.allocation import Gpus
from governor.memory.estimates import Estimates
from governor.policy.ledger import Part
from governor.policy.line import Line
from governor.policy.model import Action, is_waiting
from governor.policy.places import Places
from governor.policy.shares import Shares


class ByArrival(Line[Job]):
    def add(self, job: Job) -> None:
        self.put(job, job.order)


class Queue(Part):
    """The policy puts `gpus` and `places` among its parts."""

    def __init__(self, line: Shares | ByArrival, estimates: Estimates) -> None:
        self.gpus: Gpus = Gpus(self._review_gpus, lambda job: self.places.allows(job), estimates)
        self.places: Places = Places(self._review_place, self.gpus.fits)
        self.waiting: Line[Job] = Line()  # all of them, by the end of their longest wait
        self.ready: set[Job] = set()  # those that have the place and the GPUs that they need
        self.moved: Line[Job] = Line()  # the ready jobs that `ctl move` has put first
        self.line = line  # the other ready jobs
        self.frozen: set[Job] = set()  # those that the policy has frozen, and heavy ones

    def update(self, job: Job, now: float) -> None:
        max_time = self.limits.max_time
        self.remove(job, now)
        if not is_waiting(job):
            return
        if not self.gpus.allows(job):
            max_time = math.inf
        elif job.gpu_ask and job.terms.exempt:
            max_time = 0.0  # it is a job only for its GPUs
        elif job.terms.max_time is not None:
            max_time = job.terms.max_time
        elif job.batch and not job.has_run:
            max_time = math.inf  # batch jobs often wait for hours, and must not then all start
        self.waiting.put(job, (job.waiting_since + max_time, job.order))
        self._review(job)
        # A job that its owner held has given up its CPU, but a heavy job never waits for one.
        if job.heavy or (job.state is State.FROZEN and not job.held_by_owner):
            self.frozen.add(job)

    def remove(self, job: Job, now: float) -> None:
        self.waiting.discard(job)
        self.frozen.discard(job)
        self._review(job)

    def _review_gpus(self, job: Job) -> None:
        self.places.update(job, job.since)
        self.update(job, job.since)

    def _review_place(self, job: Job) -> None:
        self.gpus.has_changed |= job.lacks_gpus
        self._review(job)

    def _review(self, job: Job) -> None:
        if job in self.waiting.keys and self.places.allows(job) and self.gpus.allows(job):
            self.ready.add(job)
            if job.slot.position is None:
                self.line.add(job)
            else:
                self.moved.put(job, (job.slot.position, job.pid))
        elif job in self.ready:
            self.ready.remove(job)
            self.moved.discard(job)
            self.line.discard(job)

    def first(self) -> Job | None:
        return self.moved.first() or next(iter(self.line), None)

    def overdue(self, now: float) -> Action | None:
        """Return the start of the job whose longest wait ended first, if one has ended."""
        job = self.waiting.first()
        if job is None or self.waiting.keys[job][0] > now:
            return None
        return Action(job, Event.ADMIT, "it has waited the longest time", pin=True)

    def order(self) -> list[Job]:
        """List the waiting jobs, as they would start if nothing changed."""
        listed = dict.fromkeys([*self.moved, *self.line, *self.gpus.order()])
        return [*listed, *sorted(self.waiting.keys.keys() - listed, key=lambda job: job.order)]
