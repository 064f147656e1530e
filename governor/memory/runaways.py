"""What happens to the jobs that grow as a pool of memory runs out.

Our figures for the kernel's pools can be wrong either way, so on those we only do what can be
undone. We aim the OOM killer at the job that pays, freeze it for a while, and then let it run. It
either fits after all, or the kernel kills it. We end a job ourselves only at a limit that someone
has set for us, when the pool thrashes, or where the kernel would kill others with it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from governor.core import roles, text
from governor.core.job import Job, State
from governor.core.roles import Freeze
from governor.memory.estimates import Estimates
from governor.memory.payers import LEAST_GROWTH, Payers, noticeable
from governor.memory.verdicts import Suspect, Verb, Verdict
from governor.policy.activity import Activity
from governor.policy.model import FASTEST_GROWTH, SHORT_SHARE, Headroom, Sample, is_waiting
from governor.policy.pressure import MEMORY_PRESSURE

LOOKAHEAD_S = 0.03  # from one reading until a freeze that follows the next, if readings are cheap
ENOUGH_ROOM = 0.05  # of a frozen job's size; less than that is not worth waiting for
LONG_IDLE_S = 4.0  # a job that has idled this long, and for all of another's life, is not ending
FAR_BIGGER = 1.5  # times the size of the other jobs that grow
DELAY_SHARE, LONGEST_DELAY_S = 0.1, 30.0  # of the time that it has run; an agent's timeout is near
TELL_AFTER_S = 0.5  # of waiting for other jobs to make room
WAITING_SAMPLE_S = 0.1
STEADY_SAMPLE_S, ASLEEP_SAMPLE_S = 0.05, 0.25  # near the end of memory, while nothing grows fast
SOONEST_S = 0.005
SAMPLING_SHARE = 0.25  # of one CPU


@dataclass(slots=True)
class Case:
    """What has been done about one command. It is accused only once."""

    stopped_at_size: float = -math.inf
    is_told: bool = False
    delay_left: float | None = None  # seconds; None until it is accused

    @property
    def has_had_its_delay(self) -> bool:
        return self.delay_left is not None and self.delay_left <= 0


class Runaways:
    """The caller carries out each verdict, and reports the change, before it asks for the next."""

    def __init__(self, inspect: Callable[[Job], Suspect], estimates: Estimates) -> None:
        self.inspect = inspect
        self.delay: float | None = None  # `end_runaway_after`, if someone has set it
        self.payers = Payers(estimates)
        self.cases: dict[Job, Case] = {}  # of every started job
        self.aimed: set[Job] = set()  # the caller lowers the aim at any other
        self.stopped: set[Job] = set()
        self.capped: set[Job] = set()  # the jobs with a limit of their own
        self.ending: dict[Job, bool] = {}  # whether each has been killed yet
        self.activity = Activity()
        self.sample = Sample(now=0.0)
        self.rate = 0.0  # of all jobs, at the last sample
        self.risen: set[Job] = set()  # at the last sample
        self.risen_before_reading: set[Job] = set()  # when an exact one was last asked for
        self.under_cap: dict[Job, int] = {}  # the bytes that each job inside a limit may still take
        # What the present sample has decided so far.
        self.to_keep_stopped: set[Job] = set()
        self.elapsed = 0.0

    def update(self, job: Job) -> None:
        if job.has_run:
            self.cases.setdefault(job, Case())
            for jobs, belongs in ((self.stopped, job.out_of_room), (self.capped, job.max_memory)):
                (jobs.add if belongs else jobs.discard)(job)

    def remove(self, job: Job) -> None:
        self.payers.remove(job)
        self.cases.pop(job, None)
        self.ending.pop(job, None)
        for jobs in (self.aimed, self.stopped, self.capped):
            jobs.discard(job)

    def start_afresh(self, job: Job) -> None:
        """Forget the past of a job that lives on after the command that grew in it."""
        self.ending.pop(job, None)
        self.cases[job] = Case()

    def note_ending(self, job: Job) -> None:
        self.ending[job] = False
        self.cases[job].stopped_at_size = self.payers.size(job)

    def decide(self, sample: Sample, activity: Activity) -> Iterator[Verdict]:
        self.elapsed = min(sample.now - self.sample.now, 1.0)
        self.sample, self.activity = sample, activity
        self.payers.observe(sample)
        self.rate = sum(u.trend.rate for job, u in sample.usage.items() if job not in self.stopped)
        self.risen = {job for job, usage in sample.usage.items() if usage.trend.has_risen}
        if sample.is_exact_for:  # it comes too soon after the last one to show a slow rise
            self.risen |= self.risen_before_reading & sample.usage.keys()
        self.aimed, self.to_keep_stopped = set(), set()
        for job in self.stopped:
            self.cases[job].stopped_at_size = self.payers.size(job)
        for job in [job for job, is_killed in self.ending.items() if not is_killed]:
            if self._takes_more(job, LEAST_GROWTH):
                self.ending[job] = True
                yield Verdict(Verb.KILL, job)
        yield from self._keep_caps()
        for room in filter(self._is_short, sample.headroom):
            yield from self._share_out(room)
        for job in self.stopped - self.to_keep_stopped - self.ending.keys():
            yield Verdict(Verb.RESUME, job)

    # Questions

    def room_for(self, job: Job) -> float:
        """Return the bytes that a job could take at the last sample."""
        lefts = (room.left for room in self.sample.headroom if room.holds(job))
        return min([self.under_cap.get(job, math.inf), *lefts])

    def _cause(self, job: Job, room: Headroom) -> str:
        return f"It had grown to {text.size(self.payers.size(job))}, and {room.name} was used up."

    def _ahead(self, job: Job) -> float:
        """Return what could be taken before a freeze takes effect. A frozen job keeps its rate."""
        seconds = LOOKAHEAD_S + self.sample.cost / SAMPLING_SHARE
        return min(max(self.payers.trends[job].rate, self.rate) * seconds, self.payers.size(job))

    def _is_short(self, room: Headroom) -> bool:
        is_low = room.surely_left - self.rate * LOOKAHEAD_S < SHORT_SHARE * room.size
        is_waited_for = any(map(room.holds, self.stopped))
        return is_low or is_waited_for or room.left <= 0 or room.pressure > MEMORY_PRESSURE

    def _starves(self, room: Headroom) -> bool:
        """Whether programs stall at the end of memory, as they do when their code is dropped.

        They may then never finish, so a payer that waited for them would only keep them starving.
        """
        is_stalled = room.is_kernels and room.pressure > MEMORY_PRESSURE
        return is_stalled and room.left <= 0 and self.delay != math.inf

    def _takes_more(self, job: Job, allowance: float) -> bool:
        """Whether a job grows just now. After a thaw it may take a little, as for a signal."""
        taken = self.payers.size(job) - self.cases[job].stopped_at_size
        return job in self.risen and taken > allowance

    def _wants_more(self, job: Job, room: Headroom) -> bool:
        return job in self.stopped or self._takes_more(job, noticeable(room))

    def _may_get_room(self, job: Job, room: Headroom) -> bool:
        """Whether other jobs are at work, and would make room by finishing."""
        if self._starves(room):
            return False
        activity, stuck_with_it = self.activity, self.activity.family(job)
        lately = self.sample.now - max(self.inspect(job).age, LONG_IDLE_S)
        freed = sum(
            each.memory
            for each in activity.active - stuck_with_it
            if room.holds(each)
            and each.role is not roles.SERVER
            and activity.running[each].active_at > lately
        )
        return freed >= max(ENOUGH_ROOM * job.memory, -room.left)

    def _bent(self, job: Job, room: Headroom, growth: dict[Job, int]) -> Headroom:
        """Return the room that a payer has if a limit of our own bends for what others hold.

        Steady holders are no reason to end it. Nor are jobs that we have frozen to let it finish.
        """
        others = [each for each in self.payers.jobs_in(room) if each is not job]
        steady = room.used - self.payers.size(job) - sum(growth.get(each, 0) for each in others)
        frozen = sum(each.memory for each in others if each.state is State.FROZEN)
        bend = room.margin if steady > room.size / 2 else min(frozen, room.margin)
        return room if room.is_kernels else room._replace(left=room.left + bend)

    # Limits of one job

    def _keep_caps(self) -> Iterator[Verdict]:
        self.under_cap = {}
        for job in self.capped - self.ending.keys():
            jobs = [job, *(self.cases.keys() & job.inner)]
            size, cap = sum(each.memory for each in jobs), job.max_memory or 0
            for each in jobs:
                self.under_cap[each] = min(cap - size, self.under_cap.get(each, cap))
            if size > cap and not job.removed:
                cause = f"It used {text.size(size)}, and its limit was {text.size(cap)}."
                yield self._end(Verdict(Verb.END_ALL, job, cause, jobs=jobs))

    def _end(self, ending: Verdict, is_sure: bool = False) -> Verdict:
        if not (is_sure or self.sample.is_exact_for is ending.job):
            self.risen_before_reading = self.risen
            return ending._replace(verb=Verb.MEASURE)
        self.note_ending(ending.job)
        return ending

    # Pools

    def _share_out(self, room: Headroom) -> Iterator[Verdict]:
        growth = self.payers.growth(room)
        payer = self.payers.choose(room, growth, self.sample.honours_protection(room))
        # The smallest come first, so that the biggest is the one that is left running.
        others = sorted(growth.keys() - {payer}, key=lambda job: (growth[job], job.order))
        if payer is None:
            for job in filter(lambda job: self._is_at_the_end(job, room), others):
                if self._may_stop(job, room) and self._may_get_room(job, room):
                    yield from self._stop(job, room)
            return
        suspect = self.inspect(payer)
        if not self._is_ours(payer, room):
            if room.left <= 0 and not payer.in_use and self._wants_more(payer, room):
                yield Verdict(Verb.WARN, payer, self._cause(payer, room))
            return
        if room.is_kernels and room.pool not in suspect.dies_with_others:
            self.aimed.add(payer)
            yield Verdict(Verb.AIM, payer, self._cause(payer, room))
        if payer.removed or payer in self.ending:  # the others wait to see what that frees
            self.to_keep_stopped.update(filter(room.holds, self.stopped))
            return
        is_taking_turns = payer.state is State.FROZEN and is_waiting(payer)
        if is_taking_turns and self._starves(room):
            yield Verdict(Verb.SPARE, payer)
        is_pushed, bent = False, self._bent(payer, room, growth)
        for job in filter(lambda job: self._is_at_the_end(job, bent), others):
            if self._may_stop(job, room) and self._must_wait(job, payer, others, room):
                yield from self._stop(job, room)
            else:
                is_pushed = True
        yield from self._judge(payer, room, is_pushed, bent)

    def _is_at_the_end(self, job: Job, room: Headroom) -> bool:
        return room.left <= self._ahead(job) and self._wants_more(job, room)

    def _is_ours(self, job: Job, room: Headroom) -> bool:
        suspect = self.inspect(job)
        is_protected = job.place.protected or suspect.is_protected
        return suspect.is_ours and not (is_protected and self.sample.honours_protection(room))

    def _may_stop(self, job: Job, room: Headroom) -> bool:
        return self._is_ours(job, room) and self.inspect(job).may_stop and not job.removed

    def _must_wait(self, job: Job, payer: Job, others: list[Job], room: Headroom) -> bool:
        """Whether a job that does not pay is frozen too. If not, the payer may be ended for it."""
        if self.delay == math.inf:
            return True
        others_at_the_end = sum(each.memory for each in others) + max(room.left, 0)
        is_far_bigger = self.payers.size(payer) >= FAR_BIGGER * others_at_the_end
        is_unfinished = payer in self.stopped or self.payers.trends[payer].keeps_its_pace()
        if is_far_bigger and is_unfinished and job.role.freeze is not Freeze.EARLY:
            return False
        is_given_time = self.delay is not None and not self.cases[payer].has_had_its_delay
        return (is_given_time and payer in self.stopped) or self._may_get_room(job, room)

    def _stop(self, job: Job, room: Headroom) -> Iterator[Verdict]:
        self.to_keep_stopped.add(job)
        if job not in self.stopped:
            yield Verdict(Verb.STOP, job, self._cause(job, room))

    def _judge(
        self, job: Job, room: Headroom, is_pushed: bool, bent: Headroom
    ) -> Iterator[Verdict]:
        """Decide on the payer. It `is_pushed` if other jobs go on growing at the end of memory."""
        wants_more = self._wants_more(job, room) or (room.is_budget and bent.left < 0)
        ahead = self._ahead(job)
        if not (wants_more or is_pushed) or (room.left > ahead and not room.thrashes):
            return
        may_stop, may_get_room = self.inspect(job).may_stop, self._may_get_room(job, room)
        if not (may_get_room or is_pushed):
            room = bent
        dies_with_others = room.is_kernels and job not in self.aimed
        # It is frozen ahead of time only for a reason, since it might just have fitted.
        is_full = room.left <= (ahead if may_get_room or dies_with_others else 0)
        has_time = may_get_room or not self.cases[job].has_had_its_delay
        waits = wants_more and is_full and may_stop and has_time
        runs_on, cause = wants_more and not waits, self._cause(job, room)

        if self.delay == math.inf or any(map(room.holds, self.ending)):
            is_ended = False
        elif room.thrashes and runs_on and job not in self.stopped:
            is_ended, cause = True, f"{cause} Everything had stalled for seconds."
        elif room.is_kernels:
            is_near = room.left + room.margin <= ahead
            is_ended = dies_with_others and is_near and (runs_on or is_pushed)
        elif runs_on:
            is_ended = room.left < 0 and not may_get_room
        else:
            is_ended = is_pushed and room.left + room.margin < 0
            cause += " Smaller jobs could not go on." * is_ended

        if is_ended:
            self.to_keep_stopped.add(job)
            yield self._end(Verdict(Verb.END, job, cause), is_sure=room.is_kernels)
        elif waits:
            yield from self._stop(job, room)
            yield from self._tell(job, cause) if may_get_room else self._accuse(job, cause)

    def _tell(self, job: Job, cause: str) -> Iterator[Verdict]:
        case = self.cases[job]
        if not case.is_told and self.sample.now - job.since >= TELL_AFTER_S:
            case.is_told = True
            yield Verdict(Verb.TELL, job, cause)

    def _accuse(self, job: Job, cause: str) -> Iterator[Verdict]:
        case = self.cases[job]
        if case.delay_left is not None:
            case.delay_left -= self.elapsed
            return
        own_delay = min(DELAY_SHARE * self.inspect(job).age, LONGEST_DELAY_S)
        case.delay_left = own_delay if self.delay is None else self.delay
        yield Verdict(Verb.ACCUSE, job, cause, case.delay_left)

    # Sampling

    def _distance(self, room: Headroom) -> float:
        """Return the bytes that can be taken before we may have something new to decide."""
        if room.left > 0:
            until_short = room.surely_left - SHORT_SHARE * room.size
            return room.left if until_short < 0 else min(room.left, room.surely_left)
        is_left_to_kernel = (
            room.is_kernels and not self.stopped and any(map(room.holds, self.aimed))
        )
        return math.inf if is_left_to_kernel else room.left + room.margin

    def next_sample(self) -> float | None:
        """Say when to decide again: several times before the memory that is left can be gone."""
        periods = [WAITING_SAMPLE_S] if self.stopped or self.ending or self.aimed else []
        delays = (self.cases[job].delay_left for job in self.stopped)
        periods += [max(each, SOONEST_S) for each in delays if each and each > 0]
        if self.activity.running:
            distances = [*self.under_cap.values(), *map(self._distance, self.sample.headroom)]
            left = max(min(distances, default=math.inf), 0)
            soonest = STEADY_SAMPLE_S if self.activity.awake else ASLEEP_SAMPLE_S
            periods.append(max(left / FASTEST_GROWTH / 4, soonest))
            trends = filter(None, map(self.payers.trends.get, self.activity.awake))
            if rate := max(self.rate, sum(each.rate for each in trends)):  # one may be just thawed
                periods.append(max((left + LEAST_GROWTH) / rate / 4, SOONEST_S))
        period = max(min(periods, default=math.inf), self.sample.cost / SAMPLING_SHARE)
        return self.sample.now + period if period < math.inf else None
