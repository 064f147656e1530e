"""The default policy: what is runnable now stays at the limit, and the jobs within memory."""

import math
from collections.abc import Iterator
from itertools import chain, islice

from governor.core.job import Event, Job, State
from governor.core.policy.fairshare import TURN_S
from governor.core.policy.model import Action
from governor.core.policy.tracker import STARTED_TURN_S, Tracker
from governor.core.settings import Limits

# A job starts when this much of a CPU is free: to wait for a whole one would leave it idle. A job
# is frozen only if less than that would then be free, and the gap between the two stops flapping.
ADMIT_SLACK = 0.35
FREEZE_SLACK = 0.15
SHED_AFTER_S = 0.05  # of overload, on top of the smoothing of its parts
SHEDDING_S = 0.5
SHUT_OUT_S = 30.0
WAIT_FOR_TURN_S = 2.0  # a core usually comes free before this, with nothing frozen for it
NEWCOMER_WAIT_S = 5.0  # then a build that has had nothing gets the next turn, whatever the shares
SAME_BUILD_TURN_S = 60.0  # a build gains nothing by swapping its jobs, unless they need each other
LOOK_AHEAD = 8  # builds tried when the first one's job does not fit in memory
OVERTAKE_S = 30.0  # how long smaller jobs may pass one that does not fit
LONG_JOB_S = 300.0  # a job this old is not about to end, so no core is kept idle in wait for it
DORMANT_S = 60.0  # a job that all but idles for this long may be waiting for one that is queued


class Adaptive(Tracker):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.last_check = self.last_shed = -math.inf
        self.shut_out_since: float | None = None

    def _decide(self, now: float) -> Iterator[Action]:
        if now - self.last_check >= self.limits.interval:
            for action in self._overdue(now):
                self.last_check = now
                yield action
        review, self.unreviewed = self.unreviewed, False
        if review:
            yield from self._protect_memory(now)
            yield from self._shed(now)
        if self.limits.load > 0:
            yield from self._serial_calls(now)
            yield from self._fill(now)
            yield from self._start_sleepers(now)
            yield from self._keep_one_running(now)
            if review:
                yield from self._take_turns(now)

    def _has_room(self, load: float) -> bool:
        return load < self.limits.load - min(ADMIT_SLACK, self.limits.load / 2)

    def _stays_full(self, job: Job, now: float) -> bool:
        """Whether the machine would be fully used without this job."""
        slack = min(FREEZE_SLACK, self.limits.load / 4)
        return self.load(now) - self.demands[job].cpus >= self.limits.load - slack

    def _may_freeze(self, job: Job) -> bool:
        return job.preemptible and not (job.pinned or self.demands[job].typed_at)

    def _victims(self, now: float) -> list[Job]:
        """The jobs that may be frozen for a CPU, the least deserving first."""
        victims = [
            job
            for job in self._busy()
            if self._may_freeze(job)
            and self.demands[job].awake
            and self.protected.get(job, 0.0) <= now
            and not self.serial.in_lane(job, now)
        ]
        return sorted(victims, key=self._standing, reverse=True)

    def _serial_calls(self, now: float) -> Iterator[Action]:
        # A script's first call is tried too, where it would wait behind other builds' many jobs.
        new = self.shares.newest()
        if new and self.others.cpus < 1 and self.serial.is_worth_a_try(new, now):
            busy = self._busy()
            if busy and all(job.preemptible and self.shares.has_queue(job) for job in busy):
                self.serial.try_out(new, now)
        while job := self.serial.take_lane(now, most=max(1, int(self.limits.load / 2))):
            if job in self.lined_up and not self._obstacle(job, now):
                yield Action(job, Event.ADMIT, "its build makes one brief call at a time")

    def _fill(self, now: float) -> Iterator[Action]:
        while self._has_room(self.load(now)) and (job := self._next(now)):
            if job.state is State.QUEUED and self.sleepers.is_started_ahead(job) and not self.moved:
                job = self._biggest_frozen(now) or job  # which would use the CPU now
            yield Action(job, Event.ADMIT, "a CPU is free")

    def _start_sleepers(self, now: float) -> Iterator[Action]:
        if not self.sleepers.known or self.moved or not self._has_room(self.others.cpus):
            return
        for job in list(islice(self.shares.queued_heads(), LOOK_AHEAD)):
            if self._is_wanted_early(job) and not self._obstacle(job, now):
                yield Action(job, Event.ADMIT, "it will sleep until a CPU is free")

    def _keep_one_running(self, now: float) -> Iterator[Action]:
        """Neither ungoverned load nor a lack of memory may stop all governed work."""
        if self._has_room(self.others.cpus):
            self.shut_out_since = None
        if not self.lined_up or self._busy():
            return
        if job := self._biggest_frozen(now):
            yield Action(job, Event.ADMIT, "one started job always runs")
        elif not self._has_room(self.others.cpus):
            if self.shut_out_since is None:
                self.shut_out_since = now
            if now - self.shut_out_since >= SHUT_OUT_S and (job := self._next(now)):
                yield Action(job, Event.ADMIT, "other work has kept every job waiting")

    def _shed(self, now: float) -> Iterator[Action]:
        """Under sustained overload, freeze the jobs that the machine is full without."""
        overloaded = self.load(now) > self.limits.load
        victims = (
            [job for job in self._victims(now) if self._stays_full(job, now)] if overloaded else []
        )
        left = sum(not self.serial.in_lane(job, now) for job in self._busy())
        if not victims or left < 2:
            self.overloaded_since = None
            return
        if self.overloaded_since is None:
            self.overloaded_since = now
        # Once it is plain that the overload lasts, each further job that wakes is not waited out.
        if now - self.overloaded_since < SHED_AFTER_S and now - self.last_shed > SHEDDING_S:
            return
        while left > 1 and victims:
            # Each freeze changes the shares, and with them who is next.
            job = max(victims, key=self._standing)
            victims.remove(job)
            if self._stays_full(job, now):
                left -= 1
                self.last_shed = now
                yield Action(job, Event.PREEMPT, "the load is over the limit")
                if job in self.lined_up:
                    self.shed.add(job)
        self.overloaded_since = None

    def _protect_memory(self, now: float) -> Iterator[Action]:
        """Freezing frees nothing, so the biggest job finishes and those that would not fit wait."""
        for job in self.memory.crowded_out(self._busy(), self.pressure.short_pools):
            if self._may_freeze(job):
                yield Action(job, Event.PREEMPT, "memory is short")

    def _take_turns(self, now: float) -> Iterator[Action]:
        """Let jobs that have waited run in place of those that have had a long turn."""
        if not self.lined_up:
            return
        done = [job for job in self._busy() if now - self.turn_began[job] >= STARTED_TURN_S]
        while done and (swap := self._find_swap(done, now)):
            job, victim = swap
            done.remove(victim)
            self.turn_began[victim] = now
            self.shed.clear()  # or they would take back each CPU as it came free
            yield Action(job, Event.ADMIT, "it is this job's turn")
            self.protect(job, now)
            admitted = job.state is State.RUNNING
            if admitted and self._may_freeze(victim) and self._stays_full(victim, now):
                yield Action(victim, Event.PREEMPT, "it has had its turn")

    def _find_swap(self, done: list[Job], now: float) -> tuple[Job, Job] | None:
        new = self.shares.newcomer()
        overdue = [new] if new and now - new.since >= NEWCOMER_WAIT_S else []
        victims = [job for job in self._victims(now) if job in done]
        for job in [*self.moved[:1], *overdue, *islice(self.shares.each_users_head(), LOOK_AHEAD)]:
            if job.state is State.QUEUED and now - job.since < WAIT_FOR_TURN_S:
                continue
            # A job that cannot be frozen shares its CPU instead, but only with a build with none.
            shut_out = not self.shares.accounts(job)[1].rate
            may_share = shut_out and self.governed < 2 * self.limits.load - ADMIT_SLACK
            owing = (
                other for other in victims + done * may_share if self._owes_turn(other, job, now)
            )
            if (victim := next(owing, None)) and not self._obstacle(job, now):
                return job, victim
        return None

    def _owes_turn(self, running: Job, waiting: Job, now: float) -> bool:
        build = self.shares.accounts(waiting)[1]
        if waiting.state is State.QUEUED and running.time_in(State.RUNNING, now) < TURN_S:
            return False
        if running.uid != waiting.uid:
            return self.shares.is_owed(waiting, by=running)
        if running.build != waiting.build:
            return build in self.shares.unserved or self.shares.is_owed(waiting, by=running)
        # Within a build, only for a job that came after the running one's turn began.
        began = self.turn_began[running]
        is_new = waiting.state is State.QUEUED and waiting.since > began + WAIT_FOR_TURN_S / 10
        return is_new or now - began >= SAME_BUILD_TURN_S

    # What fits

    def _next(self, now: float) -> Job | None:
        """The most deserving job that nothing but a CPU keeps waiting."""
        heads = chain(self.moved, self._resuming(), self.shares.heads(self.limits.load))
        for job in islice(heads, LOOK_AHEAD):
            if not self._obstacle(job, now):
                return job
            # Small jobs must not pass a big one for ever: let the running ones drain.
            if now - job.since > OVERTAKE_S and self._will_drain(job, now):
                break
        # What a waiting job lacks may be held by a frozen one, wherever that stands in line.
        return self._biggest_frozen(now)

    def _biggest_frozen(self, now: float) -> Job | None:
        frozen = (job for job in self.memory.started if job in self.lined_up)
        job = max(frozen, key=self.memory.size, default=None)
        return None if job is None or self._obstacle(job, now) else job

    def _will_drain(self, job: Job, now: float) -> bool:
        rivals = self._rivals(job, now)
        crowded = self.memory.is_short_everywhere(job, rivals)
        return crowded and all(j.time_in(State.RUNNING, now) < LONG_JOB_S for j in rivals)

    def _rivals(self, job: Job, now: float) -> list[Job]:
        """The started jobs that can be expected to grow, and then to end, while `job` waits."""
        around = set()
        outer = self.running.get(job.outer or 0)
        while outer and outer not in around:
            around.add(outer)
            outer = self.running.get(outer.outer or 0)

        def counts(other: Job) -> bool:
            if other.state is State.RUNNING:
                return other not in around and now - self.demands[other].active_at < DORMANT_S
            return other.state is State.FROZEN and job.state is State.QUEUED

        return [other for other in self.memory.started if counts(other)]

    def _obstacle(self, job: Job, now: float) -> str | None:
        """What, besides a CPU, the job lacks."""
        shortfall = self.memory.obstacle(job, self._rivals(job, now))
        working = (other for other in self.running.values() if not self.demands[other].asleep)
        return shortfall or self.pressure.obstacle(job, working)

    def _reason(self, job: Job, now: float) -> str:
        load = self.load(now)
        if self._has_room(load):
            return self._obstacle(job, now) or "a job ahead of it waits for memory"
        other = f", {self.others.cpus:.0f} of it other work" if self.others.cpus >= 0.5 else ""
        return f"load {load:.1f}{other}, limit {self.limits.load:g}"
