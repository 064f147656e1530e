"""The 1984 policy: the load average, an interval timer, and no preemption."""

import math
from collections.abc import Iterator

from governor.core.job import Event, Job
from governor.core.settings import Limits
from governor.policy.activity import Activity
from governor.policy.ledger import Ledger
from governor.policy.line import Line
from governor.policy.model import PAUSED, Action, Sample
from governor.policy.queue import Queue

ACCOUNTING_S = 1.0  # running jobs are measured for the history; no decision depends on it


class ByArrival(Line[Job]):
    def add(self, job: Job) -> None:
        self.put(job, job.order)


class Classic:
    """It has the same methods as `Adaptive`, where they are described."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.queue = Queue(ByArrival())
        self.ledger = Ledger(self.queue.gpus, self.queue.places)
        self.waiting, self.order = self.queue.waiting, self.queue.order
        self.obstacle = self.ledger.obstacle
        self.activity = Activity()
        self.running = self.activity.running
        self.sample = Sample(now=0.0)
        self.checked_at = math.inf  # the timer runs from here, and only while jobs wait

    def update(self, job: Job, now: float) -> None:
        self.ledger.update(job, now)
        self.queue.update(job, self.limits.max_time)
        self.activity.update(job, now)

    def remove(self, job: Job, now: float) -> None:
        self.queue.remove(job)
        self.ledger.remove(job, now)
        self.activity.remove(job)

    def observe(self, sample: Sample) -> None:
        self.sample = sample
        self.activity.observe(sample)
        self.ledger.observe(sample)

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
        if obstacle := self.ledger.obstacle(job, now):
            return obstacle.reason
        if self.limits.load == 0:
            return PAUSED
        if self.load() < self.limits.load:
            return "waits for the next check"
        return f"load average {self.load():.2f}, limit {self.limits.load:g}"

    def load(self) -> float:
        return self.sample.load_average

    def demand(self, job: Job) -> float:
        return float(job in self.running)

    def memory_use(self) -> tuple[int, int]:
        return 0, 0

    def is_stale(self, now: float) -> bool:
        return True

    def next_sample(self, now: float) -> float | None:
        accounting = self.sample.now + ACCOUNTING_S if self.running else math.inf
        when = min(self.checked_at + self.limits.interval, accounting)
        return None if when == math.inf else when
