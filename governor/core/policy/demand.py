"""Turning instant readings into steady estimates of how many CPUs are wanted."""

import math
from collections import deque
from dataclasses import dataclass

from governor.core.job import CpuPool, Job
from governor.core.policy.model import Usage

SMOOTHING_S = 0.1
ASLEEP_BELOW = 0.05  # CPUs
BUSY_ABOVE = 0.25  # CPUs; a job that uses less only polls, and freezing it would gain nothing
STARVED_BELOW = 0.15  # CPUs, for a job that wants one
WINDOW_S = 1.0  # over which progress and stalls are judged
BLIP_S = 0.3  # a page load or a `git status` is over before this
# A job starts when this much of a CPU is free: waiting for a whole one would leave it idle.
SLACK = 0.35


@dataclass(slots=True)
class Demand:
    """A running job's. Until it is first measured, this is what the job is taken to want."""

    cpus: float
    usage: Usage
    read_at: float
    window: tuple[float, float]  # when the present one began, and the job's CPU time then
    fed: tuple[float, float]  # the same, for the last time that it got the CPU that it wanted
    active_at: float  # when it last did more than poll
    stall: float = 0.0  # the share of recent time for which it waited for a disk or for memory

    @classmethod
    def of(cls, job: Job, now: float) -> "Demand":
        usage = Usage(runnable=1, cpu=job.cpu, cpu_pool=job.cpu_pool)
        return cls(job.stated_cpus or 1.0, usage, now, (now, job.cpu), (now, job.cpu), now)

    @property
    def busy(self) -> bool:
        return self.cpus > BUSY_ABOVE

    def observe(self, usage: Usage, now: float) -> None:
        elapsed = max(now - self.read_at, 1e-6)
        used = (usage.cpu - self.usage.cpu) / elapsed
        if used < ASLEEP_BELOW and not usage.runnable:
            self.cpus = 0.0
        else:
            if not self.cpus and usage.runnable:
                self.cpus = 1.0  # as at its start: better to count it at once
            # An instant can fall between two of a job's processes, which its CPU time shows.
            wanted = usage.runnable or min(round(used), 1)
            self.cpus += (wanted - self.cpus) * -math.expm1(-elapsed / SMOOTHING_S)
        self.stall += (usage.in_io - self.stall) * -math.expm1(-elapsed / WINDOW_S)
        if not usage.runnable or usage.cpu - self.fed[1] > STARVED_BELOW * (now - self.fed[0]):
            self.fed = now, usage.cpu
        began, cpu = self.window
        if now - began >= WINDOW_S:
            is_starved = self.fed[0] <= began
            if is_starved or max((usage.cpu - cpu) / (now - began), self.stall) > BUSY_ABOVE:
                self.active_at = began
            self.window = now, usage.cpu
        self.usage, self.read_at = usage, now


class OtherWork:
    """The ungoverned load that lasts.

    An average would count what comes and goes: keystrokes, make between two jobs, and above all
    the shims' own start-up. The lower quartile ignores those, and drops as soon as the load does.
    """

    def __init__(self) -> None:
        self.readings: deque[tuple[float, float]] = deque()
        self.cpus = 0.0

    def observe(self, runnable: float, now: float) -> None:
        self.readings.append((now, runnable))
        while self.readings[0][0] < now - BLIP_S:
            self.readings.popleft()
        values = [value for _, value in self.readings]
        self.cpus = min(sorted(values)[len(values) // 4], max(values[-2:]))


@dataclass
class Load:
    """The CPUs that are wanted. Jobs that may use only a few CPUs count for at most those."""

    limit: float
    other: float
    by_pool: dict[CpuPool | None, float]

    @property
    def governed(self) -> float:
        return sum(min(cpus, pool[1]) if pool else cpus for pool, cpus in self.by_pool.items())

    @property
    def total(self) -> float:
        return self.other + self.governed

    def add(self, pool: CpuPool | None, cpus: float) -> None:
        self.by_pool[pool] = self.by_pool.get(pool, 0.0) + cpus
        if self.by_pool[pool] < 1e-6:
            del self.by_pool[pool]

    def is_exceeded_by_jobs(self, pool: CpuPool | None) -> bool:
        """Whether jobs alone, without other work, want more than the limit or than this pool."""
        in_pool = self.by_pool.get(pool, 0.0) - pool[1] if pool else 0.0
        return max(self.governed - self.limit, in_pool) > SLACK

    def has_room(self, pool: CpuPool | None = None, cpus: float = 1.0) -> bool:
        """Whether a job of `cpus` fits under the limit, and in its pool."""
        levels = [(self.total, self.limit)]
        if pool:
            levels.append((self.by_pool.get(pool, 0.0), pool[1]))
        # A job that wants more than there is needs all that there is.
        return all(
            most - used > max(min(cpus, most) - 1, 0) + min(SLACK, most / 2)
            for used, most in levels
        )
