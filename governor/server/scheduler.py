"""Running the policy: when to measure, and carrying out what it decides."""

import asyncio
import time
from contextlib import suppress

import msgspec

from governor.core.job import Event, Job
from governor.core.policy import POLICIES, Adaptive, Policy
from governor.core.policy.memory import Peaks
from governor.core.policy.model import Action, Sample
from governor.core.settings import Settings
from governor.jobs import recovery
from governor.jobs.registry import Registry
from governor.jobs.spool import Spool, replace
from governor.kernel.sensors import Sensors

SAMPLING_SHARE = 0.05  # of one CPU, however many jobs run


def make_policy(settings: Settings, cpus: float, peaks: Peaks) -> Policy:
    policy = POLICIES[settings.policy](settings.limits(cpus))
    if isinstance(policy, Adaptive):
        policy.memory.peaks = peaks
    return policy


class Scheduler:
    def __init__(
        self, spool: Spool, registry: Registry, sensors: Sensors, settings: Settings
    ) -> None:
        self.peaks_file = spool.path / "peaks"
        self.registry = registry
        self.sensors = sensors
        self.loop = asyncio.get_running_loop()
        self.timer: asyncio.TimerHandle | None = None
        self.rest_until = 0.0
        self.latest = Sample(now=0.0)
        self.paused = True  # until the spool's jobs are restored
        self.peaks = Peaks()
        with suppress(OSError, msgspec.DecodeError):  # only a cache
            saved = self.peaks_file.read_bytes()
            rows = msgspec.json.decode(saved, type=list[tuple[tuple[int, str], list[int]]])
            self.peaks.update((program, peaks) for program, peaks in rows if peaks)
        self.configure(settings)
        registry.before_change.append(lambda job: self.policy.withdraw(job))
        registry.on_change.append(self._changed)
        registry.on_end.append(self._ended)

    def save_peaks(self) -> None:
        with suppress(OSError):
            replace(self.peaks_file, msgspec.json.encode(list(self.peaks.items())))

    def configure(self, settings: Settings) -> None:
        """Hand every job to a new policy."""
        self.reserve = settings.memory_reserve
        self.policy = make_policy(settings, self.sensors.cpus.usable, self.peaks)
        for job in sorted(self.registry.jobs.values(), key=lambda job: job.rank):
            self.policy.enter(job, time.monotonic())

    def _changed(self, job: Job) -> None:
        self.sensors.track(job)
        self.policy.enter(job, time.monotonic())

    def _ended(self, job: Job) -> None:
        with recovery.logging_errors(job.pid):
            self.sensors.forget(job)
        self.policy.forget(job, time.monotonic())
        self.decide()

    def protect(self, job: Job) -> None:
        self.policy.protect(job, time.monotonic())

    def memory_limits_of(self, pid: int) -> tuple[str, ...]:
        return self.sensors.pools_of(pid, time.monotonic())

    def order(self) -> list[Job]:
        return self.policy.order()

    def reason(self, job: Job) -> str:
        return self.policy.reason(job, time.monotonic())

    def load(self) -> float:
        if self.policy.is_stale(time.monotonic()):
            self._measure(ours=1)
        return self.policy.load(time.monotonic())

    def decide(self, newcomer: Job | None = None) -> None:
        """Carry out what the policy wants now. A newcomer is runnable, but is not other work."""
        if self.paused:
            return
        try:
            new_pool = not self.sensors.pools.keys() <= self.latest.free.keys()
            if self.policy.due and (new_pool or self.policy.is_stale(time.monotonic())):
                self._measure(ours=2 if newcomer else 1)
            for action in self.policy.decide(time.monotonic()):
                self._carry_out(action)
        finally:
            self._set_timer()

    def _carry_out(self, action: Action) -> None:
        if action.event is Event.PREEMPT:
            self.registry.preempt(action.job, action.reason)
        elif self.registry.is_stopped_by_user(action.job):
            self.registry.set_suspended(action.job, True)
        else:
            self.registry.admit(action.job, action.reason, action.pin)

    def _measure(self, ours: int) -> None:
        registry = self.registry
        began, cost = time.monotonic(), time.thread_time()
        jobs = registry.jobs.values() if registry.dry_run else registry.running
        self.latest = self.sensors.sample(jobs, self.reserve, began, ours)
        self.policy.observe(self.latest)
        for job in self.sensors.absent:
            registry.notice_departure(job)
        self.rest_until = began + (time.thread_time() - cost) / SAMPLING_SHARE

    def _tick(self) -> None:
        self.timer = None
        try:
            self._measure(ours=1)
        finally:
            self.decide()

    def _set_timer(self) -> None:
        wanted = self.policy.next_sample(time.monotonic())
        when = None if wanted is None else max(wanted, self.rest_until)
        if self.timer and (when is None or when < self.timer.when()):
            self.timer.cancel()
            self.timer = None
        if when is not None and self.timer is None:
            self.timer = self.loop.call_at(when, self._tick)
