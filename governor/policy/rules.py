"""The default policy's rules: which jobs start, and which are frozen.

Each rule yields actions. The caller carries out each one before it asks for the next, so the queue
and the ledger that a rule reads are always up to date.
"""

import math
from collections.abc import Iterator
from itertools import chain, islice

from governor.core.job import Event, Job, State
from governor.memory.fit import Memory
from governor.policy.activity import BUSY_ABOVE
from governor.policy.extras import Extras
from governor.policy.idlers import Idlers
from governor.policy.ledger import Ledger, Obstacle, Resource
from governor.policy.model import Action
from governor.policy.queue import Queue
from governor.policy.shares import Account

OVERTAKE_S = 10.0  # how long smaller jobs may freely pass one that does not fit
LASTING_S = 5.0  # of overload or waiting, before a long job is frozen for it
SHORTEST_TURN_S = 1.0
BIG_WAIT_S = 30.0  # the longest that a command waits only because it was big last time
# These two bound the cost of a decision.
MAX_JOBS_PASSED = 200
MAX_ACCOUNTS_TRIED = 32


class Rules:
    def __init__(
        self, queue: Queue, ledger: Ledger, memory: Memory, extras: Extras, idlers: Idlers
    ) -> None:
        self.queue = queue
        self.ledger = ledger
        self.cpus, self.activity, self.shares = extras.cpus, extras.activity, extras.shares
        self.memory = memory
        self.extras = extras
        self.idlers = idlers
        self.refused: set[tuple[Job, Resource]] = set()  # since the last sample
        self.has_new_sample = False
        self.overdue_at = -math.inf  # when a job last started for having waited the longest time

    def note_sample(self) -> None:
        self.has_new_sample = True
        self.refused.clear()
        self.extras.review()

    def decide(self, now: float) -> Iterator[Action]:
        """Only a new sample can freeze a job, so an arrival or an exit looks at no running job."""
        yield from self._share_out_memory(now)
        self.queue.gpus.hand_out(now)
        limits = self.cpus.limits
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
                yield from self._start_on_loan(now)
            yield from self._take_turns(now)

    def obstacle(self, job: Job, now: float) -> Obstacle | None:
        """Return what the rules meet when they come to a waiting job."""
        return self.ledger.obstacle(job, now, self.cpus if self._has_its_cpu(job, now) else None)

    def _has_its_cpu(self, job: Job, now: float) -> bool:
        """Whether only memory keeps a job waiting: it is heavy, or its turn has not ended."""
        is_early = job.time_in(State.RUNNING, now) < job.terms.freeze_after
        return job in self.queue.frozen and (
            job.heavy or ((is_early or self._keeps_its_turn(job)) and self.cpus.limits.load > 0)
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
            obstacle.resource.keep_for(job, now - waited / 2 if waited >= OVERTAKE_S else math.inf)

    def _fits_without_a_cpu(self, job: Job, now: float) -> bool:
        if obstacle := self.ledger.obstacle(job, now, ignored=self.cpus):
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
                yield Action(job, Event.PREEMPT, obstacle.reason, page_out=True)
            else:
                memory.serve(job)

    def _start_inner_jobs(self, now: float) -> Iterator[Action]:
        """Start jobs on the CPUs that the batch job around them keeps, whatever the order."""
        cpus = self.cpus
        for lender in list(filter(cpus.spare_of, cpus.batch.borrowers)):
            for job in list(islice(cpus.batch.borrowers[lender], MAX_JOBS_PASSED)):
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
                if not (obstacle := self.ledger.obstacle(job, now)):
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
        if self.cpus.limits.strict:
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
                if job and self._fits_without_a_cpu(job, now):
                    yield Action(job, Event.ADMIT, reason)

    def _start_other_ranks(self, now: float) -> Iterator[Action]:
        for job in list(self.activity.ranks.left_behind(self.activity.awake)):
            if job in self.queue.ready and self._fits_without_a_cpu(job, now):
                yield Action(job, Event.ADMIT, "the other ranks of its program run")

    def _start_on_loan(self, now: float) -> Iterator[Action]:
        """Start one job on what idle batch jobs keep, one of their owners' if possible."""
        lenders = self.idlers.lenders(now)
        owners = {job.uid for job in lenders}
        jobs = islice(chain(self.queue.moved, self.shares), MAX_JOBS_PASSED if lenders else 0)
        for job in sorted(jobs, key=lambda job: job.uid not in owners):
            obstacle = self.ledger.obstacle(job, now, ignored=self.cpus)
            if self.idlers.have_cpus_for(job, lenders) and (
                obstacle is None
                or (obstacle.resource is self.memory and self._may_borrow_memory(job, lenders))
            ):
                yield Action(job, Event.ADMIT, "the batch jobs in its way are idle")
                self.idlers.note_loan(job, now)
                return

    def _may_borrow_memory(self, job: Job, lenders: set[Job]) -> bool:
        """A job that ran into memory that is in use would be ended, so it waits if it can."""
        if not self.memory.is_kept_only_by(job, lenders):
            return False
        is_awaited = any(self.idlers.may_wait_for(each, job) for each in lenders)
        return is_awaited or not self.memory.is_crowded_out_by(job, lenders)

    def _take_turns(self, now: float) -> Iterator[Action]:
        """Freeze jobs that have run for `freeze_after`: for a lasting overload, or for a share."""
        cpus, limits = self.cpus, self.cpus.limits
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
            and not (job in self.idlers.borrowers and self.idlers.idle(now))
            and self.activity.may_freeze(job, now)
        )
