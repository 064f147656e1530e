"""The default policy: its parts, and when to measure. The rules are in `rules.py`."""

import math
from collections.abc import Iterator

from governor.core.job import Job
from governor.core.settings import Limits
from governor.memory.estimates import Estimates
from governor.memory.fit import Memory
from governor.policy.activity import Activity
from governor.policy.cpus import NOTHING, Cpus
from governor.policy.extras import Extras
from governor.policy.idlers import Idlers
from governor.policy.ledger import Ledger
from governor.policy.model import FASTEST_GROWTH, Action, Sample
from governor.policy.pressure import Pressure
from governor.policy.queue import Queue
from governor.policy.rules import Rules
from governor.policy.shares import Shares

LONG_CPU_S = 3.0  # a command that has used this much is known to run long
NEW_SAMPLE_S = 0.025  # while jobs start and go straight to sleep
BUSY_SAMPLE_S = 0.1
CALM_SAMPLE_S = 0.25  # when no reading is likely to change a decision
READINGS_TO_FULL = 8  # however fast jobs grow, we look this often before memory is gone
SOONEST_S = 0.005
SAMPLING_SHARE = 0.05  # of one CPU, and five times that while memory is about to run out


class Adaptive:
    """The caller reports every change to a job and every sample, and asks what to do."""

    def __init__(self, limits: Limits, estimates: Estimates) -> None:
        self.estimates = estimates
        self.sample = Sample(now=-math.inf)
        self.activity = activity = Activity()
        self.shares = Shares(self._may_be_brief)
        self.queue = Queue(self.shares)
        self.cpus = Cpus(limits, activity, self.shares, estimates)
        self.memory = Memory(activity, estimates)
        self.ledger = Ledger(
            self.queue.gpus, self.queue.places, self.cpus, self.memory, Pressure(activity)
        )
        self.extras = Extras(activity, self.shares, self.cpus)
        self.idlers = Idlers(self.cpus)
        self.rules = Rules(self.queue, self.ledger, self.memory, self.extras, self.idlers)
        self.waiting, self.order = self.queue.waiting, self.queue.order
        self.obstacle = self.rules.obstacle
        self.running, self.awake, self.others = activity.running, activity.awake, self.cpus.others

    @property
    def limits(self) -> Limits:
        return self.cpus.limits

    @limits.setter
    def limits(self, limits: Limits) -> None:
        self.cpus.limits = limits

    def _may_be_brief(self, job: Job) -> bool:
        known = self.estimates.of(job)
        return not (job.has_run or job.batch or (known and known.cpu >= LONG_CPU_S))

    def update(self, job: Job, now: float) -> None:
        """Take note of a new or changed job."""
        self.shares.update(job)
        self.extras.update(job)
        self.activity.update(job, now)
        self.idlers.update(job, now)
        self.ledger.update(job, now)
        self.queue.update(job, self.limits.max_time)

    def remove(self, job: Job, now: float) -> None:
        """Take note that a job has ended."""
        self.extras.discard(job)
        self.activity.remove(job)
        self.idlers.remove(job)
        self.queue.remove(job)
        self.ledger.remove(job, now)
        self.shares.remove(job)
        self.extras.note_exit()

    def observe(self, sample: Sample) -> None:
        self.sample = sample
        self.activity.observe(sample)
        self.idlers.observe(sample)
        self.ledger.observe(sample)
        self.rules.note_sample()

    def decide(self, now: float) -> Iterator[Action]:
        """Yield what to do. Carry out each action, and `update` its job, before taking the next."""
        return self.rules.decide(now)

    def reason(self, job: Job, now: float) -> str:
        """Say why a job waits."""
        obstacle = self.rules.obstacle(job, now)
        return obstacle.reason if obstacle else "it waits for the jobs ahead of it"

    def load(self) -> float:
        return self.cpus.load()

    def demand(self, job: Job) -> float:
        """Return the CPUs that a job counts for."""
        return self.cpus.counts.get(job, NOTHING).cpus

    def memory_use(self) -> tuple[int, int]:
        """Return the bytes that started jobs hold, and those kept free for them to grow into."""
        return self.memory.use()

    def is_stale(self, now: float) -> bool:
        """Whether a decision now should have a new sample first."""
        return now - self.sample.now > 2 * CALM_SAMPLE_S

    def next_sample(self, now: float) -> float | None:
        """Say when to observe and decide again, if nothing happens before then."""
        sample, limits = self.sample, self.limits
        if not self.running:
            return sample.now + limits.interval if self.waiting else None
        period = CALM_SAMPLE_S
        if now - min(self.activity.started_at, self.activity.slept_at) < BUSY_SAMPLE_S:
            period = NEW_SAMPLE_S
        elif self.memory.claiming or len(self.awake) > 1 or (self.queue.ready and limits.load):
            period = BUSY_SAMPLE_S
        period = max(min(period, limits.interval), sample.cost / SAMPLING_SHARE)
        unknown = len(self.memory.unpredictable)
        if sample.free and len(self.running) > 1:  # one job alone has nobody to make way for
            full_in = min(sample.free.values()) / (FASTEST_GROWTH * max(unknown, 1))
            may_grow = not self.memory.unpredictable.isdisjoint(self.memory.claiming)
            soonest = SOONEST_S if may_grow else 2 * NEW_SAMPLE_S
            soonest = max(soonest, sample.cost / (5 * SAMPLING_SHARE))
            period = min(period, max(full_in / READINGS_TO_FULL, soonest))
        return sample.now + period
