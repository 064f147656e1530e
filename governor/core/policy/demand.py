"""Turning instant readings into steady estimates of how many CPUs are wanted."""

import math
from collections import deque
from dataclasses import dataclass

from governor.core.policy.model import Usage

SMOOTHING_S = 0.1
ASLEEP_BELOW = 0.05  # CPUs
STEADY_ABOVE = 0.5  # CPUs; a job that has used this many was not asleep, whatever an instant shows
BUSY_ABOVE = 0.25  # CPUs; freezing a job that uses less gains nothing
START_UP_CPU_S = 0.05
ACTIVE_CPU_S = 2.0  # more than a job that only polls will use in a minute
STALL_SMOOTHING_S = 1.0
STALLED_ABOVE = 0.15  # of its time; one reading that happens on a short wait stays under this
OVERLOAD_PATIENCE_S = 0.3  # a page load or a `git status` is over before this


@dataclass(slots=True)
class Demand:
    """One job's. From its admission until it is measured, it is what the job is charged."""

    cpus: float = 0.0
    cpu_seconds: float | None = None
    read_at: float = 0.0
    awake: bool = False  # seen runnable at the last reading
    asleep: bool = False  # neither working nor waiting for a disk
    stall: float = 0.0  # the share of recent time for which it waited for a disk or for memory
    typed_at: bool = False
    lead_in: float = 0.0  # seconds slept before its first real work
    active_at: float = 0.0  # when it last did more than tick over
    cpu_when_active: float = 0.0

    @property
    def busy(self) -> bool:
        return self.cpus > BUSY_ABOVE

    @property
    def stalled(self) -> bool:
        return self.stall > STALLED_ABOVE

    def resume(self, now: float, charge: float) -> None:
        self.cpus, self.read_at, self.active_at, self.asleep = charge, now, now, False

    def observe(self, usage: Usage, now: float) -> None:
        elapsed = now - self.read_at
        if elapsed <= 0:
            return
        # One instant can fall between two of a job's processes; the CPU time tells that from sleep.
        used = math.inf if self.cpu_seconds is None else usage.cpu - self.cpu_seconds
        idle = used < ASLEEP_BELOW * elapsed and not usage.runnable
        if idle:
            self.cpus = 0.0
        else:
            if self.cpus == 0 and usage.runnable:
                self.cpus = 1.0  # as at admission: better to be charged at once
            worked_throughout = self.cpu_seconds is not None and used > STEADY_ABOVE * elapsed
            runnable = max(usage.runnable, worked_throughout)
            self.cpus += (runnable - self.cpus) * -math.expm1(-elapsed / SMOOTHING_S)
        self.awake, self.asleep = usage.runnable > 0, idle and not usage.in_io
        self.stall += (usage.in_io - self.stall) * -math.expm1(-elapsed / STALL_SMOOTHING_S)
        if self.asleep and usage.cpu < START_UP_CPU_S:
            self.lead_in += elapsed
        if usage.cpu - self.cpu_when_active >= ACTIVE_CPU_S:
            self.active_at, self.cpu_when_active = now, usage.cpu
        self.cpu_seconds, self.read_at, self.typed_at = usage.cpu, now, usage.typed_at


class OtherWork:
    """The ungoverned load that lasts.

    An average would count what comes and goes: keystrokes, make between two jobs, and above all
    the shims' own start-up. A low quantile ignores those, and drops as soon as the load does.
    """

    def __init__(self) -> None:
        self.readings: deque[tuple[float, float]] = deque()
        self.cpus = 0.0
        self.is_changing = False

    def observe(self, runnable: float, now: float) -> None:
        self.readings.append((now, runnable))
        while self.readings[0][0] < now - OVERLOAD_PATIENCE_S:
            self.readings.popleft()
        values = [value for _, value in self.readings]
        self.cpus = min(sorted(values)[len(values) // 4], max(values[-2:]))
        self.is_changing = runnable < self.cpus or min(values[-2:]) >= self.cpus + 1
