"""The default policy's knowledge: each job's demand, share and memory, and when to measure.

The rules that decide from it are in `rules.py`.
"""

import math
from collections.abc import Iterator

from governor.core.estimates import Estimates
from governor.core.job import CpuPool, Job, State
from governor.core.policy.base import Policy
from governor.core.policy.demand import Demand, Load, OtherWork
from governor.core.policy.memory import Memory, Room
from governor.core.policy.model import MACHINE, Action, Sample
from governor.core.policy.pressure import Stalls
from governor.core.policy.rules import STALL_S, Decision
from governor.core.policy.shares import Shares
from governor.core.settings import Limits

LONG_CPU_S = 3.0  # a command that has used this much is known to run long
NEW_SAMPLE_S = 0.025  # while jobs start and go straight to sleep
BUSY_SAMPLE_S = 0.1
CALM_SAMPLE_S = 0.25  # when no reading is likely to change a decision
FASTEST_GROWTH = 2 * 2**30  # bytes a second, for one process
READINGS_TO_FULL = 8  # however fast jobs grow, we look this often before memory is gone
SOONEST_S = 0.005
SAMPLING_SHARE = 0.05  # of one CPU, and five times that while memory is about to run out


class Adaptive(Policy):
    def __init__(self, limits: Limits, estimates: Estimates) -> None:
        super().__init__(limits)
        self.shares = Shares()
        self.memory = Memory(estimates)
        self.stalls = Stalls()
        self.others = OtherWork()
        self.sample = Sample(now=-math.inf)
        self.running: dict[Job, Demand] = {}
        self.by_pool: dict[CpuPool | None, float] = {}  # their demand
        self.heavy = 0.0  # the demand of heavy jobs, which counts as other work
        self.awake: set[Job] = set()  # running, and wanting a CPU or a disk
        self.active: set[Job] = set()  # running, and seen to make progress lately
        self.extras: dict[Job, None] = {}  # running above the limit, oldest first
        self.frozen: set[Job] = set()
        self.by_pid: dict[int, Job] = {}
        self.started_at = self.slept_at = self.overdue_at = -math.inf  # the last such event
        self.overloaded_since = math.inf

    # Jobs

    def update(self, job: Job, now: float) -> None:
        self.by_pid[job.pid] = job
        self.shares.add(job)
        if job.state is State.RUNNING and self.waiting.keys.get(job, (math.inf,))[0] <= now:
            self.overdue_at = now
        super().update(job, now)
        if job.has_run:
            self.memory.start(job)
        self.frozen.discard(job)
        gave_up_its_cpu = job.held_by_owner and not job.heavy
        if job.state is State.FROZEN and job in self.ready and not gave_up_its_cpu:
            self.frozen.add(job)
        if job.state is not State.RUNNING:
            self._stop(job, now)
        elif job not in self.running:
            may_be_extra = not (self.limits.strict or job.pinned or job.heavy)
            if may_be_extra and not self.cpus().has_room(job.cpu_pool):
                self.extras[job] = None
            self.running[job], self.started_at = Demand.of(job, now), now
            self._count(job, 0.0, now)

    def remove(self, job: Job, now: float) -> None:
        super().remove(job, now)
        self._stop(job, now)
        self.frozen.discard(job)
        self.shares.remove(job)
        self.memory.end(job, now)
        del self.by_pid[job.pid]

    def _stop(self, job: Job, now: float) -> None:
        if job in self.running:
            self._uncount(job)
            # A job that ends before it is read has still had a turn.
            self.shares.charge(job, 0, max(job.cpu - self.running.pop(job).usage.cpu, 0.01), now)
            self.active.discard(job)
            self._review_extras()

    def _count(self, job: Job, seconds: float, now: float) -> None:
        demand = self.running[job]
        self._add_load(job, self.demand(job))
        self.shares.charge(job, min(self.demand(job), max(self.limits.load, 1)), seconds, now)
        if demand.busy or demand.usage.in_io:
            self.awake.add(job)
        if now - demand.active_at < STALL_S:
            self.active.add(job)

    def _uncount(self, job: Job) -> None:
        self._add_load(job, -self.demand(job))
        self.awake.discard(job)

    def _add_load(self, job: Job, cpus: float) -> None:
        if job.heavy:
            self.heavy = max(round(self.heavy + cpus, 6), 0.0)
        else:
            self.cpus().add(self.running[job].usage.cpu_pool, cpus)

    def _review_extras(self) -> None:
        """An extra job stops being one when it sleeps or ends, or the load has room for it."""
        self.extras = {job: None for job in self.extras if job in self.awake}
        load = self.cpus(copy=True)
        for job in self.extras:
            load.add(self.running[job].usage.cpu_pool, -self.demand(job))
        for job in list(self.extras):
            if load.has_room(pool := self.running[job].usage.cpu_pool):
                load.add(pool, self.demand(job))
                del self.extras[job]

    def _join_line(self, job: Job) -> None:
        known = self.memory.estimates.of(job)
        is_long = job.has_run or job.batch or (known and known.cpu >= LONG_CPU_S)
        self.shares.join_line(job, not is_long)

    def _leave_line(self, job: Job) -> None:
        self.shares.leave_line(job)

    def _line(self) -> Iterator[Job]:
        return self.shares.in_order()

    # Measurements

    def observe(self, sample: Sample) -> None:
        self.sample, now = sample, sample.now
        self.memory.free, self.memory.reserve = dict(sample.free), sample.reserve
        self.others.observe(sample.others, now)
        read = {job: self.running[job] for job in sample.usage if job in self.running}
        for job, demand in read.items():
            usage, before = sample.usage[job], demand.usage.cpu
            if demand.busy and not usage.runnable:
                self.slept_at = now
            self._uncount(job)
            demand.observe(usage, now)
            self._count(job, usage.cpu - before, now)
            self.memory.observe(job, usage.memory, job not in self.awake, now)
        self.active = {job for job in self.active if now - self.running[job].active_at < STALL_S}
        self.stalls.observe(sample, {job: demand.stall for job, demand in read.items()})
        self._review_extras()
        is_overloaded = self.cpus().total > self.limits.load
        self.overloaded_since = min(self.overloaded_since, now) if is_overloaded else math.inf

    def cpus(self, copy: bool = False) -> Load:
        """Unless the limit is strict, other work counts for at most half of it."""
        limit = self.limits.load
        other = self.others.cpus + self.heavy
        if not self.limits.strict:
            other = min(other, limit / 2)
        return Load(limit, other, dict(self.by_pool) if copy else self.by_pool)

    def load(self) -> float:
        return self.cpus().governed + self.heavy + self.others.cpus

    def demand(self, job: Job) -> float:
        demand = self.running.get(job)
        if demand and demand.busy and job.stated_cpus:  # asleep, it may be waiting for another job
            return job.stated_cpus
        return demand.cpus if demand else 0.0

    def is_stale(self, now: float) -> bool:
        return now - self.sample.now > 2 * CALM_SAMPLE_S

    def next_sample(self, now: float) -> float | None:
        if not self.running:
            return self.sample.now + self.limits.interval if self.waiting else None
        period = CALM_SAMPLE_S
        if now - min(self.started_at, self.slept_at) < BUSY_SAMPLE_S:
            period = NEW_SAMPLE_S
        elif self.memory.claiming or len(self.awake) > 1 or (self.ready and self.limits.load):
            period = BUSY_SAMPLE_S
        period = max(min(period, self.limits.interval), self.sample.cost / SAMPLING_SHARE)
        unknown = sum(self.memory.known_peak(job) is None for job in self.awake)
        if self.sample.free and (unknown or len(self.running) > 1):
            full_in = min(self.sample.free.values()) / (FASTEST_GROWTH * max(unknown, 1))
            soonest = max(
                self.sample.cost / (5 * SAMPLING_SHARE), SOONEST_S if unknown else 2 * NEW_SAMPLE_S
            )
            period = min(period, max(full_in / READINGS_TO_FULL, soonest))
        return self.sample.now + period

    # Decisions

    def decide(self, now: float) -> list[Action]:
        """Changes nothing, so the caller may carry out the actions in its own time."""
        overdue = self._overdue(now) if now - self.overdue_at >= self.limits.interval else []
        return Decision(self, now).make(overdue)

    def memory_use(self) -> tuple[int, int]:
        if MACHINE not in self.memory.free:
            return 0, 0
        room = Room(self.memory, MACHINE, self.active)
        for job in sorted(self.memory.claiming, key=self.memory.size, reverse=True):
            room.take(job)
        return self.memory.held[MACHINE], round(min(room.claimed + room.guessed, max(room.free, 0)))

    def _reasons(self, jobs: list[Job], now: float) -> dict[Job, str]:
        decision = Decision(self, now)
        decision.make([])
        return {job: decision.reason(job) for job in jobs}
