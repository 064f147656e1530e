"""The default policy's rules: one decision, from the present state to a list of actions."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice
from typing import TYPE_CHECKING

from governor.core.estimates import Program
from governor.core.job import Event, Job, State
from governor.core.policy.demand import BUSY_ABOVE
from governor.core.policy.memory import Room, pools_of
from governor.core.policy.model import Action
from governor.core.policy.shares import Account

if TYPE_CHECKING:
    from governor.core.policy.adaptive import Adaptive

STALL_S = 8.0  # a job that has made no progress for this long is not worth waiting for
OVERTAKE_S = 10.0  # how long smaller jobs may freely pass one that waits for memory
LASTING_S = 5.0  # of overload or waiting, before a long job is frozen for it
SHORTEST_TURN_S = 1.0
ALONE_S = 0.1  # by then a parallel build's second job has arrived
BRIEF_WAIT_S = 1.0  # a job that has waited this long is behind long ones
# These bound the cost of a decision.
LOOK_AHEAD = 200  # jobs passed over
TERMINALS_TRIED = 32


class Decision:
    """Works on its own copy of the load and the free memory, and changes nothing else."""

    def __init__(self, state: "Adaptive", now: float) -> None:
        self.state = state
        self.now = now
        self.load = state.cpus(copy=True)
        self.rooms: dict[str, Room] = {}
        self.working = list(state.awake)
        self.added: Counter[Account] = Counter()  # jobs started, less those frozen
        self.actions: dict[Job, Action] = {}
        self.with_extra: set[Account] = set()  # terminals
        self.extras: Counter[Program] = Counter()
        self.lone_extras: Counter[Program] = Counter()  # those that are their terminal's only job
        for job in state.extras:
            self._count_extra(job)
        self.growing = {  # and running, and could be frozen
            job
            for job in state.memory.claiming
            if job in state.running and state.memory.is_growing(job) and self._may_freeze(job)
        }
        # A growing job is worth waiting for once it has been given memory, so by smaller ones.
        self.active = state.active - self.growing

    def make(self, overdue: list[Action]) -> list[Action]:
        self._share_out_memory()
        for action in overdue:
            self._start(action.job, action.reason, action.pin)
        if self.load.limit > 0:
            self._start_while_there_is_room()
            self._start_above_the_limit()
        self._take_turns()
        return list(self.actions.values())

    # The rules

    def _share_out_memory(self) -> None:
        """Give memory to the started jobs that grow, the biggest first. The rest are frozen.

        Until `freeze_after` only memory keeps a job frozen, so it is thawed whatever the load.
        """
        state, memory = self.state, self.state.memory
        for job in memory.claiming - self.growing:
            if job in state.running:
                self._claim(job)
        frozen = (
            job
            for job in state.frozen
            if job.heavy
            or (
                self.load.limit > 0
                and job.time_in(State.RUNNING, self.now) < job.terms.freeze_after
            )
        )
        for job in sorted([*self.growing, *frozen], key=lambda job: (-memory.size(job), job.rank)):
            if job not in self.growing:
                self._try(job, "it fits in memory again")
            elif shortage := self._shortage(job):
                self._freeze(job, shortage, page_out=True)
            else:
                self._claim(job)

    def _start_while_there_is_room(self) -> None:
        state = self.state
        full: set[Account] = set()  # terminals whose next job lacks CPUs
        passed = 0
        for job in chain(state.moved, state.shares.in_order(skipped=full)):
            if not self.load.has_room() or passed > LOOK_AHEAD:
                return
            if not self.load.has_room(job.cpu_pool, job.stated_cpus or 1.0):
                if job.stated_cpus and self._is_overtaken(job):
                    return  # the CPUs that come free are kept for it
                full.add(state.shares.of(job)[1])
            elif self._try(job, "a CPU is free"):
                continue
            passed += 1

    def _start_above_the_limit(self) -> None:
        """Other work never shuts jobs out, and a brief job does not wait behind long ones."""
        state = self.state
        if state.limits.strict:
            if self.load.governed <= BUSY_ABOVE:
                first = islice(chain(state.moved, state.shares.in_order()), LOOK_AHEAD)
                any(self._try(job, "one job always runs") for job in first)
            return
        for job in islice(state.moved, LOOK_AHEAD):
            if not self._share(state.shares.of(job)[0]):
                self._try(job, "its user has nothing running")
        for user in islice(state.shares.users, TERMINALS_TRIED):
            for terminal in islice(user.terminals, TERMINALS_TRIED):
                if not self._share(user):
                    self._try(next(iter(terminal.waiting)), "its user has nothing running")
                elif (extra := self._extra_of(terminal)) and self._try(extra, "it is an extra job"):
                    self._count_extra(extra)

    def _extra_of(self, terminal: Account) -> Job | None:
        """Return the job that a terminal may start above the limit, if any.

        That is its next job if it has nothing running, and else its only job that may be brief.
        """
        if not (self._share(terminal) or self.state.frozen):
            job = next(iter(terminal.waiting))
        elif len(terminal.brief) == 1:
            [job] = terminal.brief
        else:
            return None
        program, limit = (job.uid, job.program), self.load.limit
        is_behind_long_jobs = terminal.brief == {job} and self.now - job.since >= BRIEF_WAIT_S
        if is_behind_long_jobs and not self.load.is_exceeded_by_jobs(job.cpu_pool):
            has_place = True  # any extra jobs are above the limit only because of other work
        elif terminal in self.with_extra:
            has_place = False
        elif terminal.jobs > 1:  # builds leave half of the places to jobs that come one at a time
            has_place = self.extras[program] < limit / 2
        elif self.now - job.since < ALONE_S:
            has_place = self.extras[program] < limit
        else:
            has_place = self.lone_extras[program] < limit
        return job if has_place and not job.stated_cpus else None

    def _count_extra(self, job: Job) -> None:
        _, terminal = self.state.shares.of(job)
        self.with_extra.add(terminal)
        self.extras[job.uid, job.program] += 1
        if terminal.jobs == 1:
            self.lone_extras[job.uid, job.program] += 1

    def _take_turns(self) -> None:
        """Freeze jobs that have run for `freeze_after`: for a lasting overload, or for a share."""
        state, now = self.state, self.now
        long = [
            job
            for job in state.awake
            if now - job.since >= job.terms.freeze_after
            and state.running[job].busy
            and not (job.heavy or job in self.actions or state.running[job].usage.listens)
            and self._may_freeze(job)
        ]
        waiting = next(chain(state.moved, state.shares.in_order()), None) if long else None
        for job in sorted(long, key=state.shares.standing, reverse=True):
            lasting = min(LASTING_S, job.terms.freeze_after)
            load, demand = self.load, state.demand(job)
            if state.limits.strict:
                is_last = load.limit > 0 and load.governed - demand <= BUSY_ABOVE
            else:
                is_last = self._share(state.shares.of(job)[0]) <= state.shares.share_of[job]
            is_surplus = load.total - demand >= load.limit - BUSY_ABOVE / 2 and not is_last
            if is_surplus and now - state.overloaded_since >= lasting:
                self._freeze(job, "the load is over the limit")
            elif (
                waiting
                and load.limit > 0
                and now - waiting.since >= lasting
                and now - job.since >= SHORTEST_TURN_S
                and (state.limits.strict or not is_last)
                and (waiting.place is not None or state.shares.is_owed(waiting, by=job))
                and self._try(waiting, "it is this job's turn")
            ):
                self._freeze(job, "it has had its turn")

    # Their parts

    def _try(self, job: Job, reason: str) -> bool:
        """Start a job, unless it lacks memory or a disk."""
        if job in self.actions:
            return False
        if self._shortage(job):
            self._keep_room_for(job)
            return False
        if self.state.stalls.obstacle(job, self.working):
            return False
        self._start(job, reason)
        return True

    def _recent(self, job: Job, others: Iterable[Job]) -> set[Job]:
        """Return the jobs that have passed a waiting one lately, once it has waited for long."""
        waited = self.now - job.waiting_since
        if waited < OVERTAKE_S:
            return set()
        return {
            each for each in others if each in self.actions or self.now - each.since < waited / 2
        }

    def _is_overtaken(self, job: Job) -> bool:
        recent = self._recent(job, self.working)
        return bool(recent) and recent.issuperset(self.working)

    def _keep_room_for(self, job: Job) -> None:
        """Stop small jobs from passing a big one, once only recent jobs are in its way."""
        for room in self._rooms(job):
            room.has_frozen |= job.has_run
            recent = set() if room.is_kept else self._recent(job, room.active)
            if (
                recent
                and room.shortage(job, self._outer(job))
                and room.would_fit_without(job, recent)
            ):
                room.take(job)
                room.is_kept = True

    def _start(self, job: Job, reason: str, pin: bool = False) -> None:
        self.actions[job] = Action(job, Event.ADMIT, reason, pin=pin)
        if not job.heavy:
            self.load.add(job.cpu_pool, job.stated_cpus or 1.0)
        self.added.update(self.state.shares.of(job))
        self.working.append(job)
        self._claim(job)

    def _freeze(self, job: Job, reason: str, page_out: bool = False) -> None:
        self.actions[job] = Action(job, Event.PREEMPT, reason, page_out=page_out)
        if not job.heavy:
            self.load.add(self.state.running[job].usage.cpu_pool, -self.state.demand(job))
        self.added.subtract(self.state.shares.of(job))
        for room in self._rooms(job):
            room.has_frozen |= page_out
        self.active.discard(job)

    def _may_freeze(self, job: Job) -> bool:
        is_spared = job.pinned or job.spared_until > self.now
        return job.preemptible and not (is_spared or self.state.running[job].usage.typed_at)

    def _share(self, account: Account) -> float:
        return max(account.share + self.added[account], 0)

    def _rooms(self, job: Job) -> list[Room]:
        memory = self.state.memory
        pools = [pool for pool in pools_of(job) if pool in memory.free]
        for pool in pools:
            if pool not in self.rooms:
                self.rooms[pool] = Room(memory, pool, self.active)
        return [self.rooms[pool] for pool in pools]

    def _claim(self, job: Job) -> None:
        for room in self._rooms(job):
            room.take(job)
        if job in self.state.active or job in self.actions:
            self.active.add(job)

    def _outer(self, job: Job) -> list[Job]:
        found: list[Job] = []
        while (outer := self.state.by_pid.get(job.outer or 0)) and outer not in found:
            found.append(job := outer)
        return found

    def _shortage(self, job: Job) -> str | None:
        outer = self._outer(job)
        return next(filter(None, (room.shortage(job, outer) for room in self._rooms(job))), None)

    def reason(self, job: Job) -> str:
        """Say why a job waits, once the decision is made."""
        state, load = self.state, self.load
        if job in self.actions:
            return "it is about to start"
        if job.has_run and (shortage := self._shortage(job)):
            return shortage
        if load.has_room(job.cpu_pool, job.stated_cpus or 1.0):
            obstacle = self._shortage(job) or state.stalls.obstacle(job, self.working)
            return obstacle or "it waits for the jobs ahead of it"
        if job.cpu_pool and load.has_room(None, job.stated_cpus or 1.0):
            return "the CPUs that it may use are busy"
        other = f", {state.others.cpus:.0f} of it other work" if state.others.cpus >= 0.5 else ""
        wants = f"needs {job.stated_cpus:g} CPUs; " if job.stated_cpus else ""
        return f"{wants}load {state.load():.1f}{other}, limit {load.limit:g}"
