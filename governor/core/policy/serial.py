"""Recognising a build that makes brief calls one at a time, as `configure` does.

Such a build uses at most one CPU, yet would wait for one again at every call. So it keeps a lane.
"""

import math
from collections import Counter, OrderedDict

from governor.core.job import Job, State

BRIEF_S = 0.5
GAP_S = 1.0  # the longest pause between two calls of one streak
ALONE_S = 0.06  # by then a parallel build's second job has arrived
LANE_KEPT_S = 0.05  # the next call's shim starts within this; no other job takes the CPU meanwhile

Caller = tuple[int, int, int | None]


def _caller(job: Job) -> Caller:
    return job.uid, job.build, job.outer


class SerialBuilds:
    def __init__(self) -> None:
        self.present: set[Job] = set()
        self.calls: Counter[Caller] = Counter()
        self.lone: dict[Caller, Job] = {}  # jobs that have never had company from their caller
        self.streaks: OrderedDict[Caller, float] = OrderedDict()  # when the last brief call ended
        self.due: dict[Caller, Job] = {}  # calls that go on with a streak, and have yet to start
        self.lanes: dict[Caller, float] = {}  # when each lane is given up
        self.tried_at = -math.inf

    def arrive(self, job: Job, now: float) -> None:
        if job in self.present:
            return
        caller = _caller(job)
        self.present.add(job)
        self.calls[caller] += 1
        ended = self.streaks.pop(caller, None)
        if self.calls[caller] > 1:
            for table in (self.lone, self.due, self.lanes):
                table.pop(caller, None)
            return
        self.lone[caller] = job
        if ended is not None and now - ended < GAP_S:
            self.due[caller] = job

    def end(self, job: Job, now: float) -> None:
        caller = _caller(job)
        self.present.remove(job)
        self.calls[caller] -= 1
        if not self.calls[caller]:
            del self.calls[caller]
        self.due.pop(caller, None)
        brief = job.state is State.RUNNING and job.time_in(State.RUNNING, now) < BRIEF_S
        had_lane = self.lanes.pop(caller, None) is not None
        if self.lone.pop(caller, None) is job and brief:
            self.streaks[caller] = now
            if had_lane:
                self.lanes[caller] = now + LANE_KEPT_S
        while self.streaks and next(iter(self.streaks.values())) < now - GAP_S:
            self.streaks.popitem(last=False)

    def is_worth_a_try(self, job: Job, now: float) -> bool:
        """Whether a build's first call may be the start of a streak."""
        is_lone_call = self.lone.get(_caller(job)) is job and job.pid != job.build
        return is_lone_call and now - job.since >= ALONE_S and now - self.tried_at >= GAP_S

    def try_out(self, job: Job, now: float) -> None:
        self.due[_caller(job)], self.tried_at = job, now

    def take_lane(self, now: float, most: int) -> Job | None:
        """A call that has just arrived and need not wait."""
        self.lanes = {caller: until for caller, until in self.lanes.items() if until > now}
        while self.due:
            caller, job = self.due.popitem()
            if job.state is State.QUEUED and (caller in self.lanes or len(self.lanes) < most):
                self.lanes[caller] = now + BRIEF_S
                return job
        return None

    def in_lane(self, job: Job, now: float) -> bool:
        return self.lanes.get(_caller(job), 0.0) > now

    def between_calls(self, now: float) -> int:
        return sum(until > now and caller not in self.lone for caller, until in self.lanes.items())
