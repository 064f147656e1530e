"""What the adaptive policy knows: each job's demand, share and place, and when to look again."""

import math
from collections.abc import Iterator
from itertools import chain

from governor.core.job import Job, State
from governor.core.policy.base import Policy, Rank
from governor.core.policy.demand import Demand, OtherWork
from governor.core.policy.fairshare import TURN_S, FairShare
from governor.core.policy.lookahead import LookAhead
from governor.core.policy.memory import Memory
from governor.core.policy.model import Sample
from governor.core.policy.pressure import Pressure
from governor.core.policy.serial import SerialBuilds
from governor.core.settings import Limits

SAMPLE_S = 0.025  # while things change: a new job may go straight to sleep
STEADY_SAMPLE_S = 0.06
CALM_SAMPLE_S = 0.25  # when no reading could change a decision
STARTED_TURN_S = 1.0  # between started jobs a turn costs no memory, and short ones end together


class Tracker(Policy):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.shares = FairShare()
        self.memory = Memory()
        self.pressure = Pressure()
        self.serial = SerialBuilds()
        self.others = OtherWork()
        self.sleepers = LookAhead()
        self.demands: dict[Job, Demand] = {}
        self.governed = 0.0  # the running jobs' demand
        self.shed: set[Job] = set()  # frozen for want of room, rather than for another's turn
        self.protected: dict[Job, float] = {}  # until when
        self.turn_began: dict[Job, float] = {}
        self.sample = Sample(now=-math.inf)
        self.unreviewed = False
        self.overloaded_since: float | None = None

    def enter(self, job: Job, now: float) -> None:
        self.shares.enrol(job)
        self.serial.arrive(job, now)
        super().enter(job, now)
        if job.has_run:
            self.memory.start(job)
        if job.state is State.RUNNING:
            sleeps = job not in self.demands and self._is_wanted_early(job)
            demand = self.demands.setdefault(job, Demand())
            demand.resume(now, charge=0.0 if sleeps else max(demand.cpus, 1.0))
            self.governed += demand.cpus
            self.turn_began[job] = now
            self._bill(job)

    def withdraw(self, job: Job) -> None:
        if job.pid in self.running:
            self.governed = max(0.0, self.governed - self.demands[job].cpus)
            self.shares.charge(job, 0.0)
            del self.turn_began[job]
        self.protected.pop(job, None)
        self.shed.discard(job)
        super().withdraw(job)

    def forget(self, job: Job, now: float) -> None:
        super().forget(job, now)
        if demand := self.demands.pop(job, None):
            self.sleepers.learn(job, demand)
        self.shares.forget(job, now)
        self.serial.end(job, now)
        self.memory.end(job)

    def protect(self, job: Job, now: float) -> None:
        if job.state is State.RUNNING:
            self.protected[job] = now + STARTED_TURN_S

    def observe(self, sample: Sample) -> None:
        elapsed = min(sample.now - self.sample.now, 1.0)
        self.shares.advance(elapsed)
        self.memory.observe(sample, elapsed)
        self.others.observe(sample.others, sample.now)
        for job in self.running.values():
            if usage := sample.usage.get(job.pid):
                self.demands[job].observe(usage, sample.now)
                self._bill(job)
        self.governed = sum(self.demands[job].cpus for job in self.running.values())
        stalled = (job for job in self.running.values() if self.demands[job].stalled)
        self.pressure.observe(sample, stalled, self.memory)
        self.sample, self.unreviewed = sample, True

    def _bill(self, job: Job) -> None:
        self.shares.charge(job, min(self.demands[job].cpus, max(self.limits.load, 1.0)))

    def load(self, now: float) -> float:
        # Between two calls a serial build's own work shows among the others; it counts once.
        return self.governed + max(self.others.cpus, self.serial.between_calls(now))

    def is_stale(self, now: float) -> bool:
        return now - self.sample.now > 2 * CALM_SAMPLE_S

    def next_sample(self, now: float) -> float | None:
        if not self.running and not self.due:
            return None
        youngest = now - max((job.since for job in self.running.values()), default=-math.inf)
        contended = (self.lined_up and self.limits.load) or len(self._busy()) > 1
        new = (job for job in self.running.values() if now - job.since < STEADY_SAMPLE_S)
        in_flux = any(map(self._may_sleep, new)) or self.others.is_changing or self.overloaded_since
        if in_flux and (contended or self.running):
            period = SAMPLE_S
        elif contended or youngest < TURN_S:
            period = STEADY_SAMPLE_S
        else:
            period = CALM_SAMPLE_S if self.running else math.inf
        return self.sample.now + min(period, self.limits.interval)

    def _is_wanted_early(self, job: Job) -> bool:
        others = (other for other in self.memory.started if other is not job)
        return self.sleepers.is_wanted(job, others, self.limits.load)

    def _may_sleep(self, job: Job) -> bool:
        program = job.uid, job.program
        return program in self.sleepers.known or program not in self.memory.peaks

    def _join_line(self, job: Job, now: float) -> None:
        self.shares.join_line(job)

    def _leave_line(self, job: Job) -> None:
        self.shares.leave_line(job)

    def _line(self) -> Iterator[Job]:
        return chain(self._resuming(), (job for job in self.shares.line() if job not in self.shed))

    def _resuming(self) -> list[Job]:
        return sorted(self.shed, key=self._standing)

    def _standing(self, job: Job) -> tuple[tuple[float, float], Rank]:
        return self.shares.batched_standing(job, self.limits.load), job.rank

    def demand(self, job: Job) -> float:
        return self.demands[job].cpus if job.state is State.RUNNING else 0.0

    def _busy(self) -> list[Job]:
        return [job for job in self.running.values() if self.demands[job].busy]
