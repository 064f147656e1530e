"""Running the policy: when to measure, and carrying out what it decides."""

import asyncio
import time
from collections.abc import Callable

from governor.core.job import Event, Job, Rival
from governor.core.settings import Settings
from governor.jobs import recovery
from governor.jobs.registry import Registry
from governor.jobs.sensors import Sensors
from governor.linux.timer import Timer
from governor.memory.estimates import Estimates
from governor.memory.holders import Holders
from governor.memory.runaways import Runaways
from governor.memory.suspects import Suspects
from governor.memory.verdicts import Verb, Verdict
from governor.policy.adaptive import Adaptive
from governor.policy.classic import Classic
from governor.policy.model import Action, Sample


class Scheduler:
    def __init__(self, registry: Registry, sensors: Sensors, estimates: Estimates) -> None:
        self.registry = registry
        self.sensors = sensors
        self.estimates = estimates
        self.timer = Timer(self._tick)
        self.latest = Sample(now=0.0)
        self.paused = True  # until the spool's jobs are restored, and once the daemon ends
        self.settings = Settings()
        self.policy: Adaptive | Classic = Adaptive(self.settings.limits(sensors.cpus), estimates)
        self.suspects = Suspects(registry, sensors.jobs)
        self.holders = Holders(sensors.jobs)
        self.runaways = Runaways(self.suspects.inspect, estimates)
        sensors.jobs.room = self.runaways.room_for
        self.measuring: dict[Job, asyncio.Task[None]] = {}
        self.on_verdict: list[Callable[[Verdict], None]] = []
        self.on_sample: list[Callable[[], None]] = []
        registry.on_change.append(self._changed)
        registry.on_end.append(self._ended)

    def configure(self, settings: Settings) -> None:
        """Apply new settings. The shares stay, unless the policy itself changes."""
        limits = settings.limits(self.sensors.cpus)
        if settings.policy != self.settings.policy:
            is_classic = settings.policy == "classic"
            self.policy = Classic(limits) if is_classic else Adaptive(limits, self.estimates)
        self.settings = self.sensors.settings = settings
        self.policy.limits, self.runaways.delay = limits, settings.end_runaway_after
        for job in sorted(self.registry.jobs.values(), key=lambda job: job.order):
            self.policy.update(job, time.monotonic())

    def _changed(self, job: Job) -> None:
        now = time.monotonic()
        # A job that is out of room is still read, since its owner may kill a part of it.
        self.sensors.track(job, job.out_of_room or not self.registry.freezer.stops(job), now)
        self.policy.update(job, now)
        self.runaways.update(job)

    def _ended(self, job: Job) -> None:
        now = time.monotonic()
        with recovery.logging_errors(job.pid):
            if self.sensors.forget(job, now):
                self.registry.note_oom_kill(job)
        self.policy.remove(job, now)
        self.runaways.remove(job)
        self.suspects.forget(job)
        self.decide()

    def reasons(self, jobs: list[Job]) -> dict[Job, str]:
        now = time.monotonic()
        return {job: self.policy.reason(job, now) for job in jobs}

    def holders_beside(self, job: Job, of_all: bool = False) -> list[Rival]:
        return self.holders.beside(job, self.latest.headroom, of_all)

    def load(self) -> float:
        if self.policy.is_stale(time.monotonic()):
            self._measure(ours=1)
        return self.policy.load()

    def decide(self, newcomer: Job | None = None) -> None:
        """Carry out what the policy wants now. A newcomer is runnable, but is not other work."""
        if self.paused:
            return
        try:
            new_pool = not self.sensors.pools.keys() <= self.latest.free.keys()
            if self.policy.waiting and (new_pool or self.policy.is_stale(time.monotonic())):
                self._measure(ours=2 if newcomer else 1)
            for action in self.policy.decide(time.monotonic()):
                self._carry_out(action)
        finally:
            self._set_timer()

    def _carry_out(self, action: Action) -> None:
        job = action.job
        match action.event:
            case Event.PREEMPT:
                self.registry.preempt(job, action.reason, action.page_out)
            case Event.ADMIT if self.registry.is_stopped_by_user(job):
                self.registry.set_suspended(job, True)  # its turn goes to another job
            case Event.ADMIT:
                self.registry.admit(job, action.reason, action.pin)
            case event:
                raise NotImplementedError(f"a policy cannot ask for {event}")

    def _measure(self, ours: int, is_exact_for: Job | None = None) -> None:
        self.latest = self.sensors.sample(time.monotonic(), ours)
        self.latest.is_exact_for = is_exact_for
        self.policy.observe(self.latest)
        if self.paused:  # at the end, the jobs are no longer ours to change
            return
        for job in self.sensors.jobs.absent:
            self.registry.notice_departure(job)
        for verdict in self.runaways.decide(self.latest, self.policy.activity):
            if verdict.verb is Verb.MEASURE and verdict.job not in self.measuring:
                self.measuring[verdict.job] = asyncio.create_task(self._measure_exactly(verdict))
            for observer_of_verdicts in self.on_verdict:
                observer_of_verdicts(verdict)
        for observer in self.on_sample:
            observer()

    async def _measure_exactly(self, verdict: Verdict) -> None:
        try:
            await self.sensors.jobs.read_exactly(verdict.jobs)
        finally:
            del self.measuring[verdict.job]
        self._tick(is_exact_for=verdict.job)

    def _tick(self, is_exact_for: Job | None = None) -> None:
        try:
            self._measure(1, is_exact_for)
        finally:
            self.decide()

    def _set_timer(self) -> None:
        times = self.policy.next_sample(time.monotonic()), self.runaways.next_sample()
        when = min((each for each in times if each is not None), default=None)
        if when is None:
            self.timer.cancel()
        else:
            self.timer.by(when)
