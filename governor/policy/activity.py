"""What running jobs are doing, as steady estimates from instant readings."""

import math
from dataclasses import dataclass

from governor.core.job import Job, State
from governor.policy.ledger import Part
from governor.policy.model import Sample, Usage
from governor.policy.ranks import Ranks

SMOOTHING_S = 0.1
ASLEEP_BELOW = 0.05  # CPUs
BUSY_ABOVE = 0.25  # CPUs; a job that uses less only polls, and freezing it would gain nothing
STARVED_BELOW = 0.15  # CPUs, for a job that wants one
WINDOW_S = 1.0  # over which progress and stalls are judged
GROWING_ABOVE = 2**20  # bytes a second; such a job makes progress, however little CPU it uses
STALL_S = 8.0  # a job that has made no progress for this long is not worth waiting for


@dataclass(slots=True)
class Demand:
    """How many CPUs a running job wants. Until it is measured, it is taken to want one."""

    cpus: float
    usage: Usage
    read_at: float
    window: tuple[float, float]  # when the present window began, and the job's CPU time then
    fed: tuple[float, float]  # the same, for the last time that it got the CPU that it wanted
    active_at: float  # when it last did more than poll
    peak: int = 0  # its memory, when the present window began
    stall: float = 0.0  # the share of recent time for which it waited for a disk or for memory

    @classmethod
    def of(cls, job: Job, now: float) -> "Demand":
        usage = Usage(cpu=job.cpu, cpu_pool=job.cpu_pool)
        return cls(1.0, usage, now, (now, job.cpu), (now, job.cpu), now, job.peak_memory)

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
                self.cpus = 1.0  # a job that wakes is counted at once, like one that starts
            # An instant can fall between two of a job's processes, which its CPU time shows.
            wanted = usage.runnable or min(round(used), 1)
            self.cpus += (wanted - self.cpus) * -math.expm1(-elapsed / SMOOTHING_S)
        self.stall += (usage.in_io - self.stall) * -math.expm1(-elapsed / WINDOW_S)
        if not usage.runnable or usage.cpu - self.fed[1] > STARVED_BELOW * (now - self.fed[0]):
            self.fed = now, usage.cpu
        began, cpu = self.window
        if now - began >= WINDOW_S:
            is_starved = self.fed[0] <= began
            is_busy = max((usage.cpu - cpu) / (now - began), self.stall) > BUSY_ABOVE
            if is_starved or is_busy or usage.memory - self.peak > GROWING_ABOVE * (now - began):
                self.active_at = began
            self.window, self.peak = (now, usage.cpu), max(self.peak, usage.memory)
        self.usage, self.read_at = usage, now


class Activity(Part):
    """The facts about jobs that several resources need."""

    def __init__(self) -> None:
        self.pipelines: dict[int, set[Job]] = {}
        self.ranks = Ranks()
        self.running: dict[Job, Demand] = {}
        self.awake: set[Job] = set()  # the running jobs that want a CPU or a disk
        self.active: set[Job] = set()  # those that have made progress lately, and so may end
        self.is_shared = False  # between users, so that nobody's protection counts
        # When a job last started, fell asleep, and was seen awake.
        self.started_at = self.slept_at = self.awake_at = -math.inf

    def update(self, job: Job, now: float) -> None:
        self.ranks.update(job)
        if job.pipeline:
            self.pipelines.setdefault(job.pipeline, set()).add(job)
        if job.state is not State.RUNNING:
            self._stop(job)
        elif job not in self.running:
            self.running[job], self.started_at = Demand.of(job, now), now
            self.awake.add(job)
            self.active.add(job)

    def remove(self, job: Job, now: float) -> None:
        self._stop(job)
        self.ranks.remove(job)
        if job.pipeline:
            self.pipelines[job.pipeline].discard(job)
            if not self.pipelines[job.pipeline]:
                del self.pipelines[job.pipeline]

    def _stop(self, job: Job) -> None:
        self.running.pop(job, None)
        self.awake.discard(job)
        self.active.discard(job)

    def observe(self, sample: Sample) -> None:
        now, self.is_shared = sample.now, sample.is_shared
        for job, demand in self.read_in(sample):
            usage = sample.usage[job]
            if demand.busy and not usage.runnable:
                self.slept_at = now
            demand.observe(usage, now)
            self.active.add(job)
            if demand.busy or usage.in_io:
                self.awake.add(job)
                self.awake_at = now
            else:
                self.awake.discard(job)
        self.active = {job for job in self.active if now - self.running[job].active_at < STALL_S}

    def read_in(self, sample: Sample) -> list[tuple[Job, Demand]]:
        """List the running jobs that a sample has read. It leaves out most of those that sleep."""
        return [(job, self.running[job]) for job in sample.usage if job in self.running]

    def may_freeze(self, job: Job, now: float) -> bool:
        is_protected = job.place.protected and not self.is_shared
        is_in_use = job.in_use or is_protected or self.running[job].usage.typed_at
        return job.preemptible and not (is_in_use or job.pinned or job.spared_until > now)

    def family(self, job: Job) -> set[Job]:
        """Return a job and those that cannot finish without it: outer jobs, stages and ranks."""
        stages = self.pipelines.get(job.pipeline, ())
        ranks = (*self.ranks.peers(job), *self.ranks.stuck_behind(job)) if job.launcher else ()
        return {job, *job.outers, *stages, *ranks}
