"""Running the policy: when to measure, and carrying out what it decides."""

import time
from collections.abc import Callable, Iterable

from governor.core.job import Event, Job
from governor.core.settings import Settings
from governor.jobs.registry import Observer, Registry
from governor.jobs.sensors import Sensors
from governor.linux.timer import Timer
from governor.memory.enforcer import Enforcer
from governor.memory.estimates import Estimates
from governor.policy.adaptive import Adaptive
from governor.policy.classic import Classic
from governor.policy.model import Action, Sample


class Scheduler(Observer):
    def __init__(
        self, registry: Registry, sensors: Sensors, estimates: Estimates, enforcer: Enforcer
    ) -> None:
        self.registry, self.sensors, self.estimates = registry, sensors, estimates
        self.enforcer, self.runaways = enforcer, enforcer.runaways
        enforcer.measure_again = self._tick
        self.timer = Timer(self._tick)
        self.latest = Sample(now=0.0)
        self.settings = Settings()
        self.policy: Adaptive | Classic = Adaptive(self.settings.limits(sensors.cpus), estimates)
        self.after_sample: Callable[[], None] = lambda: None
        self.admit_ticket: Callable[[Job, str, bool], None] = lambda job, reason, pin: None

    def configure(self, settings: Settings) -> None:
        """Apply new settings. The shares stay, unless the policy itself changes."""
        limits = settings.limits(self.sensors.cpus)
        if settings.policy != self.settings.policy:
            is_classic = settings.policy == "classic"
            self.policy = (Classic if is_classic else Adaptive)(limits, self.estimates)
        self.settings = self.sensors.settings = settings
        self.policy.set_limits(limits)
        self.runaways.delay = settings.end_runaway_after
        for job in sorted(self.registry.jobs.values(), key=lambda job: job.order):
            self.policy.update(job, time.monotonic())

    def review(self, jobs: Iterable[Job]) -> None:
        """Take note that these jobs' budgets or weights have changed."""
        for job in sorted(jobs, key=lambda job: job.order):
            self.policy.update(job, time.monotonic())
        self._tick()

    def changed(self, job: Job) -> None:
        now = time.monotonic()
        # A job that is out of room is still read, since its owner may kill a part of it.
        self.sensors.track(job, job.out_of_room or not self.registry.freezer.stops(job), now)
        self.policy.update(job, now)
        self.runaways.update(job)

    def ended(self, job: Job) -> None:
        self.sensors.forget(job)
        self.policy.remove(job, time.monotonic())
        self.runaways.remove(job)

    def load(self) -> float:
        if self.policy.is_stale(time.monotonic()):
            self._measure(ours=1)
        return self.policy.load()

    def decide(self, newcomer: Job | None = None) -> None:
        """Carry out what the policy wants now. A newcomer is runnable, but is not other work."""
        if not self.registry.is_open:
            return
        try:
            new_pool = not self.sensors.knows_every_pool(self.latest)
            if self.policy.waiting and (new_pool or self.policy.is_stale(time.monotonic())):
                self._measure(ours=2 if newcomer else 1)
            for action in self.policy.decide(time.monotonic()):
                self._carry_out(action)
        finally:
            self._set_timer()

    def _carry_out(self, action: Action) -> None:
        job = action.job
        if job.is_ticket:
            self.admit_ticket(job, action.reason, action.pin)
        elif action.event is Event.PREEMPT:
            self.registry.preempt(job, action.reason)
        elif self.registry.is_stopped_by_user(job):
            self.registry.set_suspended(job, True)  # its turn goes to another job
        else:
            self.registry.admit(job, action.reason, action.pin)

    def _measure(self, ours: int, is_exact_for: Job | None = None) -> None:
        self.latest = self.sensors.sample(time.monotonic(), ours)
        self.latest.is_exact_for = is_exact_for
        self.policy.observe(self.latest)
        if not self.registry.is_open:  # at the end, the jobs are no longer ours to change
            return
        for job in self.sensors.jobs.absent:
            self.registry.notice_departure(job)
        self.enforcer.review(self.latest, self.policy.activity)
        self.after_sample()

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
