"""The default policy: which jobs start, which are frozen, and when to measure.

Each rule yields actions. The caller carries out each one before it asks for the next, so the queue
and the ledger that a rule reads are always up to date.
"""

import heapq
import math
from collections.abc import Iterator
from itertools import chain, islice

from governor.core.job import Event, Job, State
from governor.core.settings import Limits
from governor.memory.estimates import Estimates
from governor.memory.fit import Memory
from governor.policy.activity import BUSY_ABOVE, Activity
from governor.policy.base import Policy
from governor.policy.budgets import Budgets
from governor.policy.cpus import NOTHING, Cpus
from governor.policy.extras import Extras
from governor.policy.ledger import Obstacle, Resource
from governor.policy.loans import Loans
from governor.policy.model import FASTEST_GROWTH, MACHINE, Action, Sample
from governor.policy.pressure import Pressure
from governor.policy.queue import Queue
from governor.policy.shares import Account, Shares

OVERTAKE_S = 10.0  # how long smaller jobs may freely pass one that does not fit
LASTING_S = 5.0  # of overload or waiting, before a long job is frozen for it
SHORTEST_TURN_S = 1.0
BIG_WAIT_S = 30.0  # the longest that a command waits only because it was big last time
# These two bound the cost of a decision.
MAX_JOBS_PASSED = 200
MAX_ACCOUNTS_TRIED = 32
LONG_CPU_S = 3.0  # a command that has used this much is known to run long
NEW_SAMPLE_S = 0.025  # while jobs start and go straight to sleep
BUSY_SAMPLE_S = 0.1
CALM_SAMPLE_S = 0.25  # when no reading is likely to change a decision
LONGEST_SAMPLE_S = 4.0  # while all jobs sleep, after a quarter of the time that they have slept
READINGS_TO_FULL = 8  # however fast jobs grow, we look this often before memory is gone
SOONEST_S = 0.005
SAMPLING_SHARE = 0.05  # of one CPU, and five times that while memory is about to run out


class Adaptive(Policy):
    def __init__(self, limits: Limits, estimates: Estimates) -> None:
        self.estimates, activity = estimates, Activity()
        self.shares = Shares(self._may_be_brief)
        self.loans = Loans(activity, estimates)
        self.cpus = Cpus(activity, self.shares, self.loans)
        self.memory = Memory(activity, estimates, self.loans)
        self.extras = Extras(activity, self.shares, self.cpus)
        self.budgets, queue = Budgets(self.cpus), Queue(self.shares, estimates)
        resources = (
            queue.gpus,
            queue.places,
            self.budgets,
            self.cpus,
            self.memory,
            Pressure(activity),
        )
        super().__init__(limits, activity, queue, self.shares, self.extras, self.loans, *resources)
        queue.gpus.is_held_back = self._is_held_back
        self.refused: set[tuple[Job, Resource]] = set()  # since the last sample
        self.has_new_sample = False
        self.overdue_at = -math.inf  # when a job last started for having waited the longest time

    def _may_be_brief(self, job: Job) -> bool:
        known = self.estimates.of(job)
        return not (job.has_run or job.batch or (known and known.cpu >= LONG_CPU_S))

    def _is_held_back(self, job: Job, now: float) -> bool:
        """Whether a job waits for a budget, and so for no other user."""
        return bool(self.budgets.obstacle(job, now)) or self.memory.is_short_in_a_budget(job)

    def observe(self, sample: Sample) -> None:
        super().observe(sample)
        self.has_new_sample = True
        self.refused.clear()
        self.extras.review()
        firsts = (user.first for user in self.shares.users())
        waiting = {job.uid for job in firsts if not self._is_held_back(job, sample.now)}
        self.shares.turns.set_waiting(waiting, sample.now)

    def reason(self, job: Job, now: float) -> str:
        """Say why a job waits."""
        obstacle = self.holdup(job, now)
        return obstacle.reason if obstacle else "it waits for the jobs ahead of it"

    def load(self) -> float:
        return self.cpus.load()

    def demand(self, job: Job) -> float:
        return self.cpus.counts.get(job, NOTHING).cpus

    def memory_use(self) -> tuple[int, int]:
        return self.memory.use()

    def is_stale(self, now: float) -> bool:
        return now - self.sample.now > 2 * CALM_SAMPLE_S

    def next_sample(self, now: float) -> float | None:
        """Say when to observe and decide again, if nothing happens before then."""
        sample, limits = self.sample, self.limits
        if not self.running:
            return sample.now + limits.interval if self.waiting else None
        period = CALM_SAMPLE_S
        if now - min(self.activity.started_at, self.activity.slept_at) < BUSY_SAMPLE_S:
            period = NEW_SAMPLE_S
        elif (
            self.memory.claiming
            or len(self.activity.awake) > 1
            or (self.queue.ready and limits.load)
        ):
            period = BUSY_SAMPLE_S
        slept = 0 if self.waiting else now - max(self.activity.started_at, self.activity.awake_at)
        period = max(min(period, limits.interval), min(slept / 4, LONGEST_SAMPLE_S))
        period = max(period, sample.cost / SAMPLING_SHARE)
        if sample.free and len(self.running) > 1:  # one job alone has nobody to make way for
            unknown = self.memory.pools[MACHINE].unknown_claims
            budgets = (room.pool for room in sample.headroom if room.is_budget)
            alone = {pool for pool in budgets if len(self.cpus.within.get(pool, ())) < 2}
            free = min(size for pool, size in sample.free.items() if pool not in alone)
            full_in = free / (FASTEST_GROWTH * max(unknown, 1))
            soonest = SOONEST_S if unknown else 2 * NEW_SAMPLE_S
            soonest = max(soonest, sample.cost / (5 * SAMPLING_SHARE))
            period = min(period, max(full_in / READINGS_TO_FULL, soonest))
        return sample.now + period

    # The rules

    def decide(self, now: float) -> Iterator[Action]:
        """Only a new sample can freeze a job, so an arrival or an exit looks at no running job."""
        yield from self._share_out_memory(now)
        self.queue.gpus.hand_out(now)
        limits = self.limits
        if now - self.overdue_at >= limits.interval and (start := self.queue.overdue(now)):
            self.overdue_at = now
            yield start
        if limits.load > 0:
            yield from self._start_inner_jobs(now)
            yield from self._start_in_order(now)
            yield from self._start_above_the_limit(now)
        if self.has_new_sample:
            self.has_new_sample = False
            if limits.load > 0 and self.queue.ready:
                yield from self._start_other_ranks(now)
            yield from self._take_turns(now)

    def holdup(self, job: Job, now: float) -> Obstacle | None:
        """A CPU comes free sooner than anything else, so it is named only if nothing else lacks."""
        lasting = self.obstacle(job, now, self.cpus) if self.limits.load else None
        if lasting and self._would_remain(job, lasting):
            return lasting
        return self.obstacle(job, now, self.cpus if self._has_its_cpu(job, now) else None)

    def _would_remain(self, job: Job, obstacle: Obstacle) -> bool:
        """A guess is only short of the memory that the jobs which have the CPUs may take."""
        return obstacle.resource is not self.memory or self.memory.known_peak(job) is not None

    def _has_its_cpu(self, job: Job, now: float) -> bool:
        """Whether only memory keeps a job waiting: it is heavy, or its turn has not ended."""
        is_early = job.time_in(State.RUNNING, now) < job.terms.freeze_after
        return job in self.queue.frozen and (
            job.heavy or ((is_early or self._keeps_its_turn(job)) and self.limits.load > 0)
        )

    def _keeps_its_turn(self, job: Job) -> bool:
        """Whether a job's turn never ends, as its GPUs would stand idle or other ranks spin."""
        has_gpus = any(each.gpus for each in (job, *job.outers))
        return has_gpus or any(self.activity.ranks.peers(job))

    def _refuse(self, job: Job, obstacle: Obstacle, now: float) -> None:
        """Let a resource keep what comes free for a job. Once for each sample is enough."""
        if (job, obstacle.resource) not in self.refused:
            self.refused.add((job, obstacle.resource))
            waited = now - job.waiting_since
            since = now - waited / 2 if waited >= OVERTAKE_S else math.inf
            if obstacle.resource is self.cpus and self.shares.turns.is_owed(job.uid):
                since = job.waiting_since
            obstacle.resource.keep_for(job, since)

    def _fits_without_a_cpu(self, job: Job, now: float) -> bool:
        if obstacle := self.obstacle(job, now, ignored=self.cpus):
            self._refuse(job, obstacle, now)
        return obstacle is None

    def _share_out_memory(self, now: float) -> Iterator[Action]:
        """Give memory to the started jobs that grow, the highest peak first. Freeze the rest."""
        memory = self.memory
        frozen = (job for job in self.queue.frozen if self._has_its_cpu(job, now))
        for job in sorted([*memory.unserved, *frozen], key=lambda j: (-j.peak_memory, j.order)):
            if job not in memory.unserved:
                if self._fits_without_a_cpu(job, now):
                    yield Action(job, Event.ADMIT, "it fits in memory now")
                elif not job.has_run and now - job.since >= BIG_WAIT_S:
                    yield Action(job, Event.ADMIT, "it has waited long enough for memory")
            elif obstacle := memory.obstacle(job, now):
                self._refuse(job, obstacle, now)
                yield Action(job, Event.PREEMPT, obstacle.reason)
            else:
                memory.serve(job)

    def _start_inner_jobs(self, now: float) -> Iterator[Action]:
        """Start jobs on the CPUs that the batch job around them keeps, whatever the order."""
        cpus = self.cpus
        for lender in list(filter(cpus.spare_of, self.loans.keepers)):
            ready = lender.inner & self.queue.ready
            for job in heapq.nsmallest(MAX_JOBS_PASSED, ready, key=lambda job: job.order):
                if not cpus.spare_of(lender) or cpus.obstacle(job, now):
                    break
                if self._fits_without_a_cpu(job, now):
                    yield Action(job, Event.ADMIT, "its batch job has a CPU for it")

    def _start_in_order(self, now: float) -> Iterator[Action]:
        passed: set[Job] = set()
        held_up: set[Account] = set()  # terminals
        while self.queue.ready and self.cpus.has_room(None):
            for job in chain(self.queue.moved, self.shares.in_order(skipped=held_up)):
                if len(passed) > MAX_JOBS_PASSED:
                    return
                if job in passed:
                    continue
                if not (obstacle := self.obstacle(job, now)):
                    yield Action(job, Event.ADMIT, "a CPU is free")
                    break  # that has changed the order
                passed.add(job)
                self._refuse(job, obstacle, now)
                if obstacle.holds_up_terminal:
                    held_up.add(self.shares.of(job)[1])
            else:
                return

    def _start_above_the_limit(self, now: float) -> Iterator[Action]:
        """Other work never shuts jobs out, and a brief job does not wait behind long ones."""
        if self.limits.strict:
            if self.cpus.governed.total <= BUSY_ABOVE:
                jobs = islice(chain(self.queue.moved, self.shares), MAX_JOBS_PASSED)
                if job := next((job for job in jobs if self._fits_without_a_cpu(job, now)), None):
                    yield Action(job, Event.ADMIT, "one job always runs")
            return
        for job in list(islice(self.queue.moved, MAX_JOBS_PASSED)):
            if not self.shares.of(job)[0].share and self._fits_without_a_cpu(job, now):
                yield Action(job, Event.ADMIT, "its user has nothing running")
        for user in list(islice(self.shares.users(), MAX_ACCOUNTS_TRIED)):
            for terminal in list(islice(user.terminals, MAX_ACCOUNTS_TRIED)):
                if user.share:
                    job = self.extras.candidate(terminal, bool(self.queue.frozen), now)
                    reason = "it is an extra job"
                else:
                    job, reason = terminal.waiting.first(), "its user has nothing running"
                    if job and job.batch and self.shares.turns.owes(user.uid):
                        break  # nobody sits waiting for it, and a weight would otherwise do little
                if job and self._fits_without_a_cpu(job, now):
                    yield Action(job, Event.ADMIT, reason)

    def _start_other_ranks(self, now: float) -> Iterator[Action]:
        for job in list(self.activity.ranks.left_behind(self.activity.awake)):
            if job in self.queue.ready and self._fits_without_a_cpu(job, now):
                yield Action(job, Event.ADMIT, "the other ranks of its program run")

    def _take_turns(self, now: float) -> Iterator[Action]:
        """Freeze jobs that have run for `freeze_after`: for a lasting overload, or for a share."""
        cpus, limits = self.cpus, self.limits
        long = [job for job in self.activity.awake if self._has_had_its_turn(job, now)]
        waiting = self.queue.first() if long and limits.load > 0 else None
        for job in sorted(long, key=self.shares.standing, reverse=True):
            lasting, count = min(LASTING_S, job.terms.freeze_after), cpus.counts[job].cpus
            if limits.strict:
                is_last = limits.load > 0 and cpus.governed.total - count <= BUSY_ABOVE
            else:
                is_last = self.shares.is_users_last(job)
            is_surplus = cpus.total - count >= limits.load - BUSY_ABOVE / 2 and not is_last
            if is_surplus and now - cpus.overloaded_since >= lasting:
                yield Action(job, Event.PREEMPT, "the load is over the limit")
            elif (
                waiting
                and now - waiting.since >= lasting
                and now - job.since >= SHORTEST_TURN_S
                and (limits.strict or not is_last)
                and (waiting.slot.position is not None or self.shares.is_owed(waiting, by=job))
                and self._fits_without_a_cpu(waiting, now)
            ):
                yield Action(waiting, Event.ADMIT, "it is this job's turn")
                if waiting.state is State.RUNNING:  # its user may have stopped it meanwhile
                    yield Action(job, Event.PREEMPT, "it has had its turn")
                waiting = None

    def _has_had_its_turn(self, job: Job, now: float) -> bool:
        demand = self.activity.running[job]
        return (
            now - job.since > job.terms.freeze_after
            and demand.busy
            and not (job.heavy or demand.usage.listens)
            and not self._keeps_its_turn(job)
            and self.activity.may_freeze(job, now)
        )
