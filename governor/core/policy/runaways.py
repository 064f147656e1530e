"""Which jobs to stop when memory is about to run out, and which of them to end.

Only what jobs really hold counts here, never an estimate. A job that grows into the last of the
memory is stopped. It is a runaway if no other job can finish and make room for it. Before a runaway
is ended it gets a last try, since it may need only a little more.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from governor.core import text
from governor.core.job import Job, Origin
from governor.core.policy.activity import Activity
from governor.core.policy.model import FASTEST_GROWTH, Headroom, Sample, is_patient

STEP = 2**20  # bytes; a smaller change of size is noise
LEAST_GROWTH = 4 * 2**20  # bytes, lately, for a job to count as growing
GROWTH_FADES_S = 10.0
STILL_GROWING_S = 2.0  # after its last step
LOOKAHEAD_S = 0.03  # from one reading until a freeze that follows the next
ENOUGH_ROOM = 0.05  # of a stopped job's size; less than that is not worth waiting for
FAR_BIGGER = 1.5  # times the size of the jobs that it keeps waiting
HURRIED_S = 3.0  # the delay if smaller jobs have run out too, while others may yet make room
TELL_AFTER_S = 5.0  # of waiting for other jobs to make room
FORGIVEN_S = 30.0  # of running, after which a runaway's delay starts afresh
WAITING_SAMPLE_S = 0.1
HANDOVER_SAMPLE_S = 0.01  # a job that has just run out may be about to get a runaway's memory
STEADY_SAMPLE_S = 0.05  # near the end of memory, while nothing grows fast
SOONEST_S = 0.005
SAMPLING_SHARE = 0.25  # of one CPU


class Verb(Enum):
    STOP = auto()
    RESUME = auto()
    TELL = auto()  # it has waited long for other jobs to make room
    ACCUSE = auto()  # it is a runaway, and its owner must be told
    LAST_TRY = auto()
    END = auto()  # the commands in it that grew
    END_ALL = auto()  # the whole job
    KILL = auto()  # it goes on growing after SIGTERM


class Verdict(NamedTuple):
    verb: Verb
    job: Job
    cause: str = ""


@dataclass(slots=True)
class Growth:
    """How a job's size has risen, since it last shrank."""

    peak: int = 0
    read_at: float = 0.0
    rose_at: float = -math.inf
    rate: float = 0.0  # bytes a second
    recent: float = 0.0  # bytes; they fade only while memory is not short
    accused_for: float | None = None  # seconds, as a runaway
    is_told: bool = False
    is_on_last_try: bool = False


def _noticeable(room: Headroom) -> float:
    return max(room.margin / 8, LEAST_GROWTH)


class Runaways:
    """The caller carries out each verdict, and reports the change, before it asks for the next."""

    def __init__(self) -> None:
        self.delay = math.inf  # before a runaway is ended
        self.growth: dict[Job, Growth] = {}  # of every started job
        self.stopped: set[Job] = set()
        self.capped: set[Job] = set()  # the jobs with a limit of their own
        self.ending: dict[Job, bool] = {}  # whether each has been killed yet
        self.activity = Activity()
        self.sample = Sample(now=0.0)
        self.rate = 0.0  # of all jobs, at the last sample
        self.nearest_cap = math.inf  # bytes that some job may still take

    def update(self, job: Job) -> None:
        if not job.has_run:
            return
        if job not in self.growth:  # an earlier daemon may have measured it, or stopped it
            self.growth[job] = Growth(job.memory, recent=job.memory if job.out_of_room else 0)
        for jobs, belongs in ((self.stopped, job.out_of_room), (self.capped, job.max_memory)):
            (jobs.add if belongs else jobs.discard)(job)

    def remove(self, job: Job) -> None:
        self.growth.pop(job, None)
        self.ending.pop(job, None)
        self.stopped.discard(job)
        self.capped.discard(job)

    def start_afresh(self, job: Job) -> None:
        """Forget the past of a job that lives on after the command that grew in it."""
        self.ending.pop(job, None)
        self.growth[job] = Growth(job.memory)

    def is_growing(self, job: Job) -> bool:
        return self.sample.now - self.growth[job].rose_at < STILL_GROWING_S

    def decide(self, sample: Sample, activity: Activity) -> Iterator[Verdict]:
        elapsed, self.sample, self.activity = sample.now - self.sample.now, sample, activity
        risen = {job for job in sample.usage if job in self.growth and self._measure(job)}
        self.rate = self._total_rate()
        yield from self._keep_caps()
        for job in sorted(risen | self.stopped, key=lambda job: (-job.memory, job.rank)):
            if job in self.ending:
                if job in risen and not self.ending[job]:
                    self.ending[job] = True
                    yield Verdict(Verb.KILL, job)
            elif not (room := self._full_pool(job)):
                if job in self.stopped:
                    yield Verdict(Verb.RESUME, job)
            elif job not in self.stopped:
                if not (job.in_use or job.removed or job.terms.exempt):
                    yield Verdict(Verb.STOP, job, self._cause(job, room))
            elif self._is_biggest_grower(job, room):
                yield from self._judge(job, room, min(elapsed, 1.0))

    # Measuring

    def _rooms(self, job: Job) -> Iterator[Headroom]:
        return (room for room in self.sample.headroom if room.holds(job))

    def _measure(self, job: Job) -> bool:
        """Take in a reading, and return whether the job has grown."""
        growth, now = self.growth[job], self.sample.now
        rooms = list(self._rooms(job))
        noticeable = max(map(_noticeable, rooms), default=LEAST_GROWTH)
        if (drop := growth.peak - job.memory) > 2 * noticeable:
            growth.peak, growth.recent = job.memory, max(growth.recent - drop, 0)
        if job in self.stopped:
            return False
        was_read_at, growth.read_at = growth.read_at, now
        if was_read_at <= job.since and (job in self.ending or job.spared_until > job.since):
            # It has been thawed to handle a signal, and gets a little room for that.
            growth.peak = max(growth.peak, job.memory + int(noticeable))
        elif job.heavy and not growth.peak:  # it grew before it was found
            growth.peak = job.memory
        elapsed = max(now - max(was_read_at, job.since), 0.001)
        if now - max(job.since, growth.rose_at if growth.is_on_last_try else 0) > FORGIVEN_S:
            growth.accused_for = None
        step = job.memory - growth.peak if job.memory - growth.peak >= STEP else 0
        growth.rate = max(step / elapsed, growth.rate * math.exp(-elapsed / LOOKAHEAD_S))
        if all(room.left > 0 for room in rooms):
            growth.recent *= math.exp(-elapsed / GROWTH_FADES_S)
            growth.is_on_last_try = False
        if step:
            growth.peak, growth.rose_at = job.memory, now
            growth.recent = min(growth.recent + step, 2 * noticeable)
        return bool(step)

    def _total_rate(self) -> float:
        return sum(self.growth[job].rate for job in self.activity.awake)

    def _keep_caps(self) -> Iterator[Verdict]:
        sizes: Counter[Job] = Counter()  # each with the jobs inside it
        for job in self.growth if self.capped else ():
            for each in (job, *self.activity.around(job)):
                sizes[each] += job.memory
        self.nearest_cap = math.inf
        for job in self.capped - self.ending.keys():
            size, cap = sizes[job], job.max_memory or 0
            if size <= cap:
                self.nearest_cap = min(self.nearest_cap, cap - size)
            elif not job.removed:
                cause = f"It used {text.size(size)}, and its limit was {text.size(cap)}."
                yield self._end(Verb.END_ALL, job, cause)

    # Stopping

    def _others(self, job: Job, room: Headroom) -> Iterator[Job]:
        return (each for each in self.growth if each is not job and room.holds(each))

    def _is_biggest_grower(self, job: Job, room: Headroom) -> bool:
        return not any(
            (each.memory, each.rank) > (job.memory, job.rank)
            and (
                each in self.stopped
                or each in self.ending
                or (self.is_growing(each) and self.growth[each].recent >= _noticeable(room))
            )
            for each in self._others(job, room)
        )

    def _may_get_room(self, job: Job, room: Headroom, only_steady: bool = False) -> bool:
        """Whether other jobs are at work, and would make room by finishing."""
        stuck_with_it = self.activity.family(job)
        freed = sum(
            each.memory
            for each in self._others(job, room)
            if each in self.activity.active
            and each not in stuck_with_it
            and each.origin is not Origin.SERVER
            and not (only_steady and self.growth[each].rate * LOOKAHEAD_S >= STEP)
        )
        return min(room.left, 0) + freed >= ENOUGH_ROOM * job.memory

    def _full_pool(self, job: Job) -> Headroom | None:
        """Return a pool in which a job must not grow any further.

        The biggest grower stops first, which leaves the margin to smaller work. It is stopped
        ahead of time only if it has something to wait for, since else it might just have fitted, or
        on its last try, when there is nothing left to overshoot into.
        """
        growth = self.growth[job]
        ahead = min(max(growth.rate, self.rate) * LOOKAHEAD_S, job.memory)
        for room in self._rooms(job):
            if room.left > ahead or growth.recent < _noticeable(room):
                continue
            is_biggest = self._is_biggest_grower(job, room)
            if not is_biggest:
                is_full = room.left + room.margin <= ahead
            elif growth.is_on_last_try and job.memory > room.margin:
                is_full = room.left + room.last_try <= ahead
            else:
                left = room.left + (0 if job.memory > room.margin else room.margin)
                is_full = left <= (ahead if self._may_get_room(job, room, only_steady=True) else 0)
            if is_full:
                return room
        return None

    # Ending

    def _judge(self, job: Job, room: Headroom, elapsed: float) -> Iterator[Verdict]:
        others = list(self._others(job, room))
        if not self.ending.keys().isdisjoint(others):
            return
        # These have really run out too. Without governor, the OOM killer would strike now.
        victims = sum(each.memory for each in others if each in self.stopped and not each.batch)
        is_to_blame = 0 < FAR_BIGGER * victims <= job.memory >= max(j.memory for j in others)
        may_get_room = self._may_get_room(job, room)
        growth, cause = self.growth[job], self._cause(job, room)
        if may_get_room and not is_to_blame:
            if not growth.is_told and self.sample.now - job.since >= TELL_AFTER_S:
                growth.is_told = True
                yield Verdict(Verb.TELL, job, cause)
            return
        if growth.accused_for is None:
            growth.accused_for = 0.0
            yield Verdict(Verb.ACCUSE, job, cause)
        else:
            growth.accused_for += elapsed
        if growth.accused_for >= self.delay:
            growth.is_on_last_try = True
            is_over = is_to_blame or self._full_pool(job)
            yield self._end(Verb.END, job, cause) if is_over else Verdict(Verb.LAST_TRY, job)
        elif is_to_blame and self.delay < math.inf:
            if may_get_room and (is_patient(job) or growth.accused_for < HURRIED_S):
                return
            cause += " Smaller jobs could not go on."
            yield self._end(Verb.END, job, cause)

    def _end(self, verb: Verb, job: Job, cause: str) -> Verdict:
        self.ending[job] = False
        return Verdict(verb, job, cause)

    def _cause(self, job: Job, room: Headroom) -> str:
        return f"It had grown to {text.size(job.memory)}, and {room.name} was used up."

    def next_sample(self) -> float | None:
        """Say when to decide again: several times before the memory that is left can be gone."""
        periods = [WAITING_SAMPLE_S] if self.stopped or self.ending else []
        is_new = any(job.since >= self.sample.now for job in self.stopped)
        if is_new or (self.stopped and self.ending):
            periods.append(HANDOVER_SAMPLE_S)
        if self.activity.running:
            rooms = self.sample.headroom
            lefts = (room.left if room.left > 0 else room.left + room.margin for room in rooms)
            left = max(min([self.nearest_cap, *lefts]), 0)
            if self.activity.awake:
                periods.append(max(left / FASTEST_GROWTH / 4, STEADY_SAMPLE_S))
            if rate := max(self.rate, self._total_rate()):
                periods.append(max((left + LEAST_GROWTH) / rate / 4, SOONEST_S))
        period = max(min(periods, default=math.inf), self.sample.cost / SAMPLING_SHARE)
        return self.sample.now + period if period < math.inf else None
