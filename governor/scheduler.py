"""Running the policy: when to measure, and carrying out what it decides."""

import asyncio
import time
from contextlib import suppress

import msgspec

from governor import proc
from governor.job import Job, State
from governor.newjob import terms_for
from governor.policy import POLICIES, Adaptive, Policy
from governor.policy.memory import Peaks
from governor.policy.model import Sample
from governor.registry import Registry
from governor.settings import Settings
from governor.spool import replace

SAMPLING_SHARE = 0.05  # of one CPU, however many jobs run


def make_policy(settings: Settings, cpus: float, peaks: Peaks) -> Policy:
    policy = POLICIES[settings.policy](settings.limits(cpus))
    if isinstance(policy, Adaptive):
        policy.memory.peaks = peaks
    return policy


class Scheduler:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self.registry = registry
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self.timer: asyncio.TimerHandle | None = None
        self.rest_until = 0.0
        self.latest = Sample(now=0.0)
        self.paused = True  # until the spool's jobs are adopted
        self.peaks = Peaks()
        with suppress(OSError, msgspec.DecodeError):  # only a cache
            saved = (registry.spool.path / "peaks").read_bytes()
            rows = msgspec.json.decode(saved, type=list[tuple[tuple[int, str], list[int]]])
            self.peaks.update((program, peaks) for program, peaks in rows if peaks)
        self.configure(settings)
        registry.on_end.append(self._ended)

    def save_peaks(self) -> None:
        with suppress(OSError):
            replace(
                self.registry.spool.path / "peaks", msgspec.json.encode(list(self.peaks.items()))
            )

    def configure(self, settings: Settings) -> None:
        """Hand every job to a new policy."""
        new_terms = (settings.rules, settings.nice) != (self.settings.rules, self.settings.nice)
        self.settings = settings
        registry = self.registry
        registry.policy = make_policy(settings, registry.sensors.cpus.usable, self.peaks)
        for job in sorted(registry.jobs.values(), key=lambda job: job.rank):
            if new_terms and (who := proc.credentials(job.pid)):
                job.terms = terms_for(settings, job.program, job.uid, who.groups)
            registry.policy.enter(job, time.monotonic())
        for job in list(registry.jobs.values()):
            if job.terms.exempt and job.state is not State.HELD:
                job.pinned = True
                registry.admit(job, "a rule exempts it")

    def _ended(self, job: Job) -> None:
        self.decide()

    def measure(self, ours: int) -> None:
        registry = self.registry
        began, cost = time.monotonic(), time.thread_time()
        jobs = registry.jobs if registry.dry_run else registry.policy.running
        self.latest = registry.sensors.sample(
            jobs.values(), self.settings.memory_reserve, began, ours
        )
        registry.policy.observe(self.latest)
        for job in registry.sensors.absent:
            registry.notice_departure(job)
        self.rest_until = began + (time.thread_time() - cost) / SAMPLING_SHARE

    def load(self) -> float:
        if self.registry.policy.is_stale(time.monotonic()):
            self.measure(ours=1)
        return self.registry.policy.load(time.monotonic())

    def decide(self, newcomer: Job | None = None) -> None:
        """For any event. A newcomer is probably runnable still, and is not other work."""
        registry = self.registry
        if self.paused:
            return
        try:
            new_pool = not registry.sensors.pools.keys() <= self.latest.free.keys()
            if registry.policy.due and (new_pool or registry.policy.is_stale(time.monotonic())):
                self.measure(ours=2 if newcomer else 1)
            for action in registry.policy.decide(time.monotonic()):
                registry.carry_out(action)
        finally:
            self._set_timer()

    def _tick(self) -> None:
        self.timer = None
        try:
            self.measure(ours=1)
        finally:
            self.decide()

    def _set_timer(self) -> None:
        wanted = self.registry.policy.next_sample(time.monotonic())
        when = None if wanted is None else max(wanted, self.rest_until)
        if self.timer and (when is None or when < self.timer.when()):
            self.timer.cancel()
            self.timer = None
        if when is not None and self.timer is None:
            self.timer = self.loop.call_at(when, self._tick)
