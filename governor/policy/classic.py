"""The 1984 policy: the load average, an interval timer, and no preemption."""

import math
from collections.abc import Iterator

from governor.core.job import Event, Job
from governor.core.settings import Limits
from governor.memory.estimates import Estimates
from governor.policy.activity import Activity
from governor.policy.base import Policy
from governor.policy.model import PAUSED, Action
from governor.policy.queue import ByArrival, Queue

ACCOUNTING_S = 1.0  # running jobs are measured for the history; no decision depends on it


class Classic(Policy):
    """Its methods are described in `Adaptive`."""

    def __init__(self, limits: Limits, estimates: Estimates) -> None:
        queue = Queue(ByArrival(), estimates)
        super().__init__(limits, Activity(), queue, queue.gpus, queue.places)
        self.checked_at = math.inf  # the timer runs from here, and only while jobs wait

    def decide(self, now: float) -> Iterator[Action]:
        queue = self.queue
        queue.gpus.hand_out(now)
        if not self.checked_at <= now < self.checked_at + self.limits.interval:
            headroom, overdue = self.limits.load - self.load(), queue.overdue(now)
            if overdue and (headroom <= 0 or overdue.job not in queue.ready):
                yield overdue
            for _ in range(min(math.ceil(headroom), len(queue.ready))):
                if job := queue.first():
                    yield Action(job, Event.ADMIT, "the load is below the limit")
            self.checked_at = now
        if not self.waiting:
            self.checked_at = math.inf

    def reason(self, job: Job, now: float) -> str:
        if obstacle := self.obstacle(job, now):
            return obstacle.reason
        if self.limits.load == 0:
            return PAUSED
        if self.load() < self.limits.load:
            return "waits for the next check"
        return f"load average {self.load():.2f}, limit {self.limits.load:g}"

    def load(self) -> float:
        return self.sample.load_average

    def next_sample(self, now: float) -> float | None:
        accounting = max(self.sample.now, 0) + ACCOUNTING_S if self.running else math.inf
        when = min(self.checked_at + self.limits.interval, accounting)
        return None if when == math.inf else when
