"""The 1984 policy: the load average, an interval timer, and no preemption."""

import math
from collections.abc import Iterator

from governor.job import Event, Job
from governor.policy.base import Policy, by_rank
from governor.policy.model import Action, Sample
from governor.settings import Limits


class Classic(Policy):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.line = by_rank()
        self.average = 0.0
        self.timer_started: float | None = None  # it runs only while jobs wait

    def load(self, now: float) -> float:
        return self.average

    def observe(self, sample: Sample) -> None:
        self.average = sample.load_average

    def next_sample(self, now: float) -> float | None:
        return None if self.timer_started is None else self.timer_started + self.limits.interval

    def is_stale(self, now: float) -> bool:
        return True

    def _decide(self, now: float) -> Iterator[Action]:
        headroom = self.limits.load - self.average
        alarm = self.next_sample(now)
        if alarm is None or now >= alarm:
            self.timer_started = now
            if headroom <= 0:
                yield from self._overdue(now)
            for _ in range(min(math.ceil(headroom), len(self.lined_up))):
                yield Action(
                    (self.moved or self.line)[0], Event.ADMIT, "the load is below the limit"
                )
        if not self.due:
            self.timer_started = None

    def _join_line(self, job: Job, now: float) -> None:
        self.line.add(job)

    def _leave_line(self, job: Job) -> None:
        self.line.remove(job)

    def _line(self) -> Iterator[Job]:
        return iter(self.line)

    def _reason(self, job: Job, now: float) -> str:
        if self.average < self.limits.load:
            return "waits for the next check"
        return f"load average {self.average:.2f}, limit {self.limits.load:g}"
