"""Turning instant readings into steady estimates of how many CPUs are wanted."""

import math
from collections import deque
from dataclasses import dataclass

from governor.policy.model import Usage

SMOOTHING_S = 0.1
ASLEEP_BELOW = 0.05  # CPUs
BUSY_ABOVE = 0.25  # CPUs; freezing a job that uses less gains nothing
OVERLOAD_PATIENCE_S = 0.3  # a page load or a `git status` is over before this


@dataclass(slots=True)
class Demand:
    """One job's. It is charged a CPU from its admission until it is measured."""

    cpus: float = 1.0
    cpu_seconds: float | None = None
    read_at: float = 0.0
    asleep_since: float | None = None
    in_io: bool = False
    typed_at: bool = False

    @property
    def busy(self) -> bool:
        return self.cpus > BUSY_ABOVE

    def resume(self, now: float) -> None:
        self.cpus, self.read_at, self.asleep_since = max(self.cpus, 1.0), now, None

    def observe(self, usage: Usage, now: float) -> None:
        elapsed = now - self.read_at
        if elapsed <= 0:
            return
        # One instant can fall between two of a job's processes; the CPU time tells that from sleep.
        idle = self.cpu_seconds is not None and (
            usage.cpu - self.cpu_seconds < ASLEEP_BELOW * elapsed
        )
        if idle and not usage.runnable:
            self.cpus = 0.0
            if usage.in_io:
                self.asleep_since = None
            elif self.asleep_since is None:
                self.asleep_since = now
        else:
            if self.cpus == 0 and usage.runnable:
                self.cpus = 1.0  # as at admission: better to be charged at once
            self.cpus += (usage.runnable - self.cpus) * -math.expm1(-elapsed / SMOOTHING_S)
            self.asleep_since = None
        self.cpu_seconds, self.read_at = usage.cpu, now
        self.in_io, self.typed_at = usage.in_io, usage.typed_at


class OtherWork:
    """The ungoverned load that lasts.

    An average would count what comes and goes: keystrokes, make between two jobs, and above all
    the shims' own start-up. A low quantile ignores those, and drops as soon as the load does.
    """

    def __init__(self) -> None:
        self.readings: deque[tuple[float, float]] = deque()
        self.cpus = 0.0

    def observe(self, runnable: float, now: float) -> None:
        self.readings.append((now, runnable))
        while self.readings[0][0] < now - OVERLOAD_PATIENCE_S:
            self.readings.popleft()
        values = [value for _, value in self.readings]
        self.cpus = min(sorted(values)[len(values) // 4], max(values[-2:]))
