"""The 1984 policy: the load average, an interval timer, and no preemption."""

import math
from collections.abc import Iterator

from governor.core.job import Event, Job
from governor.core.policy.base import Policy, by_rank
from governor.core.policy.model import Action, Sample
from governor.core.settings import Limits

ACCOUNTING_S = 1.0  # running jobs are measured for the history; no decision depends on it


class Classic(Policy):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.line = by_rank()
        self.average = 0.0
        self.sampled_at = 0.0
        self.timer_started: float | None = None  # it runs only while jobs wait

    def load(self, now: float) -> float:
        return self.average

    def observe(self, sample: Sample) -> None:
        self.average, self.sampled_at = sample.load_average, sample.now

    def _alarm(self) -> float:
        return math.inf if self.timer_started is None else self.timer_started + self.limits.interval

    def next_sample(self, now: float) -> float | None:
        when = min(self._alarm(), self.sampled_at + ACCOUNTING_S if self.running else math.inf)
        return None if when == math.inf else when

    def is_stale(self, now: float) -> bool:
        return True

    def _decide(self, now: float) -> Iterator[Action]:
        headroom = self.limits.load - self.average
        if self.timer_started is None or now >= self._alarm():
            self.timer_started = now
            if headroom <= 0 or (self.due and self.due[0] not in self.lined_up):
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
