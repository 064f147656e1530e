"""The 1984 policy: the load average, an interval timer, and no preemption."""

import math
from collections.abc import Iterator
from itertools import chain, islice

from governor.core.job import Event, Job, State
from governor.core.policy.base import Line, Policy
from governor.core.policy.model import Action, Sample
from governor.core.settings import Limits

ACCOUNTING_S = 1.0  # running jobs are measured for the history; no decision depends on it


class Classic(Policy):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.line: Line[Job] = Line()
        self.running: set[Job] = set()
        self.average = 0.0
        self.sampled_at = 0.0
        self.timer_started: float | None = None  # it runs only while jobs wait

    def update(self, job: Job, now: float) -> None:
        super().update(job, now)
        self.running.discard(job)
        if job.state is State.RUNNING:
            self.running.add(job)

    def remove(self, job: Job, now: float) -> None:
        super().remove(job, now)
        self.running.discard(job)

    def observe(self, sample: Sample) -> None:
        self.average, self.sampled_at = sample.load_average, sample.now

    def decide(self, now: float) -> list[Action]:
        actions: list[Action] = []
        if self.timer_started is None or now >= self._alarm():
            self.timer_started = now
            headroom = self.limits.load - self.average
            actions = [a for a in self._overdue(now) if headroom <= 0 or a.job not in self.ready]
            first = islice(chain(self.moved, self.line), max(0, math.ceil(headroom)))
            actions += [Action(job, Event.ADMIT, "the load is below the limit") for job in first]
        if len(actions) == len(self.waiting):
            self.timer_started = None
        return actions

    def load(self) -> float:
        return self.average

    def demand(self, job: Job) -> float:
        return 1.0 if job in self.running else 0.0

    def _alarm(self) -> float:
        return math.inf if self.timer_started is None else self.timer_started + self.limits.interval

    def next_sample(self, now: float) -> float | None:
        when = min(self._alarm(), self.sampled_at + ACCOUNTING_S if self.running else math.inf)
        return None if when == math.inf else when

    def is_stale(self, now: float) -> bool:
        return True

    def _join_line(self, job: Job) -> None:
        self.line.put(job, job.rank)

    def _leave_line(self, job: Job) -> None:
        self.line.discard(job)

    def _line(self) -> Iterator[Job]:
        return iter(self.line)

    def _reasons(self, jobs: list[Job], now: float) -> dict[Job, str]:
        if self.average < self.limits.load:
            return dict.fromkeys(jobs, "waits for the next check")
        return dict.fromkeys(jobs, f"load average {self.average:.2f}, limit {self.limits.load:g}")
