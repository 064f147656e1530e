"""Memory: how much jobs are expected to need, and whether one more fits.

Freezing frees nothing. So each job that is still growing claims what it may grow into, and a job
runs only if its claim fits beside those of the bigger ones. Each sample renews the claims.

The biggest may be a leak, and a test or a server may have a deadline. So where either is not a
compiler or a batch job, the smaller ones are free to use part of the pool, whatever it claims.
What happens when memory really runs out is in `runaways.py`.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from governor.core import text
from governor.core.estimates import Estimates, Run
from governor.core.job import Job, State
from governor.core.policy.activity import GROWING_ABOVE, Activity
from governor.core.policy.ledger import Obstacle, Resource
from governor.core.policy.line import Line
from governor.core.policy.model import MACHINE, Sample, is_patient, pools_of

MARGIN = 1.1  # a peak can fall between two readings
UNSEEN_NEED = 2**30  # bytes, for a program that has never run: a heavy C++ compile
GROWTH = 4  # a growing job with no known peak may yet reach this multiple of its size
MAX_LARGE_CLAIMS = 4  # the margin is enough for the others, since few jobs are huge together
MAX_SHARE_OF_POOL = 0.8  # for a claim that is not known, so that small jobs can run in the rest
FREE_SHARE = 0.3  # of a pool, for all smaller growing jobs; the biggest can still have two thirds
FAR_FASTER = 4  # times another job's rate of growth
HORIZON_S = 30.0  # a job claims no more than it would take in this time, at its pace
NEGLIGIBLE_SHARE = 0.01  # of a pool
TINY_JOB = 2**25  # bytes; such a job may use half of the machine's reserve
SETTLED_BUSY_S = 3.0  # a job that works this long without growing has shown its size
SETTLED_IDLE_S = 0.5  # the same for an idle job, unless it grew for a shorter time than that
LAG_S = 0.02  # a job has grown for about this long since it was read
REACTION_S = 0.1  # from a reading until a freeze has certainly taken effect


@dataclass(slots=True)
class Footprint:
    """How a started job's memory has grown. Times are seconds of running."""

    known: Run | None
    size: int = 0
    found_at: int = 0  # the size of a heavy job at its first reading
    taught: int | None = None  # the size that it has added to its program's estimate
    grown_to: int = 0
    grew_at: float = 0.0  # to `grown_to`
    rose_at: float = -math.inf  # by any amount
    read_at: float = 0.0
    rate: float = 0.0  # of its recent growth, in bytes a second
    growing: bool = True

    @property
    def pace(self) -> float:
        """Its average rate of growth."""
        return (self.size - self.found_at) / max(self.read_at, 0.001)


class Claim(NamedTuple):
    growth: float = 0.0  # the bytes that a job has yet to take, on the evidence
    guess: float = 0.0  # what it may take besides, if it has yet to show its size
    is_unknown: bool = False


NO_CLAIM = Claim()


class Room:
    """The memory of one pool, and the claims on it since the last sample."""

    def __init__(self, pool: str, free: int, held: int, reserve: int) -> None:
        self.pool = pool
        self.free = free
        self.capacity = max(free + held, 0)
        self.negligible = NEGLIGIBLE_SHARE * self.capacity
        self.leeway = reserve / 2 if pool == MACHINE else 0
        self.claims: dict[Job, Claim] = {}
        self.claimed = self.guessed = 0.0
        self.unknown_claims = 0
        self.frozen: set[Job] = set()  # the started jobs that have been refused memory

    def put(self, job: Job, claim: Claim) -> None:
        old = self.claims.pop(job, NO_CLAIM)
        if claim is not NO_CLAIM:
            self.claims[job] = claim
        self.claimed += claim.growth - old.growth
        self.guessed += claim.guess - old.guess
        self.unknown_claims += claim.is_unknown - old.is_unknown


class Memory(Resource):
    def __init__(self, activity: Activity, estimates: Estimates) -> None:
        self.activity = activity
        self.estimates = estimates
        self.rooms: dict[str, Room] = {}
        self.held: Counter[str] = Counter()  # by started jobs, in each pool
        self.started: dict[Job, Footprint] = {}
        self.by_size: Line[Job] = Line()  # the same jobs, the biggest first
        self.claiming: set[Job] = set()  # the started jobs that are expected to grow
        self.keepers: set[Job] = set()  # the started batch jobs that have stated their memory
        self.unpredictable: set[Job] = set()  # the jobs that are awake, and have no known peak
        self.out_of_room: set[Job] = set()  # those that are stopped because memory has run out
        # Running jobs that grow, and could be frozen. They claim again only once they are served.
        self.unserved: set[Job] = set()

    # The account

    def update(self, job: Job, now: float) -> None:
        if job.has_run and job not in self.started:
            self.started[job] = Footprint(self.estimates.of(job))
            self.claiming.add(job)
        self._forget(job)
        if job.has_run and job.stated_memory and job.batch:
            self.keepers.add(job)
        if job.out_of_room:
            self.out_of_room.add(job)
        self._note_if_unpredictable(job)
        if job in self.keepers or (job in self.claiming and job.state is State.RUNNING):
            self.serve(job)

    def remove(self, job: Job, now: float) -> None:
        self._forget(job)
        if footprint := self.started.pop(job, None):
            self.claiming.discard(job)
            self.by_size.discard(job)
            for pool in pools_of(job):
                self.held[pool] -= footprint.size
            for room in self._rooms(job):
                room.free += footprint.size
            self.estimates.learn_run(job, job.time_in(State.RUNNING, now), footprint.taught)

    def _forget(self, job: Job) -> None:
        for jobs in (self.keepers, self.unpredictable, self.unserved, self.out_of_room):
            jobs.discard(job)
        for room in self._rooms(job):
            room.put(job, NO_CLAIM)

    def _note_if_unpredictable(self, job: Job) -> None:
        if job in self.activity.awake and self._known_peak(job) is None:
            self.unpredictable.add(job)
        else:
            self.unpredictable.discard(job)

    def observe(self, sample: Sample) -> None:
        for job, demand in self.activity.read_in(sample):
            self._measure(job, demand.usage.memory, sample.now)
            self._note_if_unpredictable(job)
        self.rooms = {
            pool: Room(pool, free, self.held[pool], sample.reserve)
            for pool, free in sample.free.items()
        }
        self.unserved = set()
        for job in self.claiming:
            footprint, runs = self.started[job], job in self.activity.running
            grows = runs and footprint.growing and footprint.size
            if grows and self.activity.may_freeze(job, sample.now):
                self.unserved.add(job)
            elif runs or job in self.keepers:
                self.serve(job)

    def _measure(self, job: Job, size: int, now: float) -> None:
        footprint, ran = self.started[job], job.time_in(State.RUNNING, now)
        for pool in pools_of(job):
            self.held[pool] += size - footprint.size
        if job.heavy and not footprint.size:  # it grew before it was found
            footprint.size = footprint.found_at = size
        rate = (size - footprint.size) / max(ran - footprint.read_at, 0.001)
        if size > footprint.size > 0 and rate > GROWING_ABOVE:
            footprint.rose_at = ran
        footprint.size, footprint.read_at = size, ran
        self.by_size.put(job, (-size, job.pid))
        footprint.rate = max(rate, footprint.rate / 2)
        is_at_work = job in self.activity.awake or ran - footprint.rose_at < SETTLED_IDLE_S / 2
        patience = SETTLED_BUSY_S if is_at_work else min(footprint.grew_at, SETTLED_IDLE_S)
        if size > footprint.grown_to * 1.05:
            footprint.grown_to, footprint.grew_at, footprint.growing = size, ran, True
        elif footprint.growing and ran - footprint.grew_at >= patience:
            footprint.growing = False
            if footprint.taught is None:
                footprint.taught = self.estimates.learn_size(job)
        known = footprint.known
        before_peak = known and job.peak_memory * MARGIN < known.memory and ran < 2 * known.seconds
        if footprint.growing or before_peak or size < (job.stated_memory or 0):
            self.claiming.add(job)
        else:
            self.claiming.discard(job)

    def serve(self, job: Job) -> None:
        """Enter a job's claim in each of its pools."""
        self.unserved.discard(job)
        for room in self._rooms(job):
            room.put(job, self._claim(job, room))

    def use(self) -> tuple[int, int]:
        if (room := self.rooms.get(MACHINE)) is None:
            return 0, 0
        return self.held[MACHINE], round(max(min(room.claimed + room.guessed, room.free), 0))

    # What a job is expected to need

    def size(self, job: Job) -> int:
        return self.started[job].size if job in self.started else 0

    def _rooms(self, job: Job) -> list[Room]:
        return [self.rooms[pool] for pool in pools_of(job) if pool in self.rooms]

    def _known_peak(self, job: Job) -> float | None:
        """Return what was stated, or else what the command needed before, unless it is outgrown."""
        known = self.started[job].known if job in self.started else self.estimates.of(job)
        peak = job.stated_memory or (known.memory * MARGIN if known else None)
        return peak if peak is not None and job.peak_memory <= peak else None

    def _guess(self, job: Job, room: Room) -> float:
        typical = self.estimates.typical_memory(job)
        if typical is None:
            return min(UNSEEN_NEED, (1 - MAX_SHARE_OF_POOL) * room.capacity)
        return min(typical * MARGIN, MAX_SHARE_OF_POOL * room.capacity)

    def _claim(self, job: Job, room: Room) -> Claim:
        size = self.size(job)
        if (peak := self._known_peak(job)) is not None:
            return Claim(max(peak - size, 0.0))
        footprint = self.started.get(job) or Footprint(None)
        # A frozen job's claim must not shrink because smaller jobs have been served after it.
        is_large = room.unknown_claims < MAX_LARGE_CLAIMS or job in room.frozen
        peak = (job.peak_memory + footprint.rate * LAG_S) * (GROWTH if is_large else MARGIN)
        peak = max(min(peak, MAX_SHARE_OF_POOL * room.capacity), job.peak_memory * MARGIN)
        growth = min(peak - size, max(footprint.rate, footprint.pace) * HORIZON_S)
        return Claim(growth, max(self._guess(job, room) - size - growth, 0.0), is_unknown=True)

    # Whether it fits

    def obstacle(self, job: Job, now: float) -> Obstacle | None:
        for room in self._rooms(job):
            if shortage := self._shortage(job, room):
                need, spare = map(text.size, shortage)
                guess = " (a guess)" if self._known_peak(job) is None else ""
                inside = (j for j in self.by_size if j is not job and room.pool in pools_of(j))
                others = tuple(islice(inside, 3))
                reason = f"needs {need} of memory{guess}, {spare} free"
                return Obstacle(self, reason, in_the_way=others)
        return None

    def _shortage(self, job: Job, room: Room) -> tuple[float, float] | None:
        """Return what a job needs and what is free, if it must wait."""
        claim, family = self._claim(job, room), self.activity.family(job)
        if job.has_run and not is_patient(job):
            return self._shortage_in_a_crowd(job, room, claim, family)
        shortage = self._shortage_beside(job, room, claim, family, None)
        if shortage and (passed := self._may_pass(job, room, claim)):
            return self._shortage_beside(job, room, claim, family, passed)
        return shortage

    def _shortage_in_a_crowd(
        self, job: Job, room: Room, claim: Claim, family: set[Job]
    ) -> tuple[float, float] | None:
        """A job that may have a deadline waits only where else none of the growers could finish."""
        footprint = self.started[job]
        ahead = sum(
            other.growth
            for each, other in room.claims.items()
            if each not in family and not (other.is_unknown and self._outruns(footprint, each))
        )
        need = min(claim.growth, footprint.rate * REACTION_S)
        if not claim.is_unknown or need <= room.free + room.leeway - ahead:
            return None
        is_crowded = ahead > room.negligible and not self._is_within_free_share(job, room)
        # Once it is frozen, it is not thawed only to run into the end of memory.
        is_early = job.state is State.FROZEN and need > room.free + room.leeway
        must_wait = is_crowded or (is_early and self._has_rival(job, family, room, need))
        return (claim.growth, room.free - ahead) if must_wait else None

    def _outruns(self, footprint: Footprint, other: Job) -> bool:
        """Whether a job grows so much faster than another that it is better off finishing first."""
        slower = self.started.get(other)
        return slower is not None and footprint.pace > FAR_FASTER * max(slower.pace, slower.rate)

    def _biggest_grower(self, job: Job, room: Room) -> Job | None:
        """Return the biggest running job whose peak is not known, if it is bigger than this one."""
        growers = (each for each, claim in room.claims.items() if claim.is_unknown)
        biggest = max(growers, key=self.size, default=job)
        return biggest if self.size(biggest) > self.size(job) else None

    def _is_within_free_share(self, job: Job, room: Room) -> bool:
        biggest = self._biggest_grower(job, room)
        held = sum(
            self.size(each) or self._guess(each, room)
            for each in (self.claiming | {job}) - self.out_of_room - {biggest}
            if room.pool in pools_of(each) and self._known_peak(each) is None
        )
        if biggest and job.has_run:  # if both grow fast, a later freeze would come too late
            held += min(self.started[job].rate, self.started[biggest].rate) * REACTION_S
        return held <= FREE_SHARE * room.capacity

    def _may_pass(self, job: Job, room: Room, claim: Claim) -> Job | None:
        """Return the growing job whose claim does not count against this one, if there is one."""
        biggest = self._biggest_grower(job, room)
        if biggest is None or (is_patient(biggest) and is_patient(job)):
            return None
        return biggest if not claim.is_unknown or self._is_within_free_share(job, room) else None

    def _shortage_beside(
        self, job: Job, room: Room, claim: Claim, family: set[Job], passed: Job | None
    ) -> tuple[float, float] | None:
        """The claims of a job's family are its own, since those jobs are waiting for it."""
        excused = [room.claims.get(each, NO_CLAIM) for each in family | {passed} if each]
        claimed = room.claimed - sum(each.growth for each in excused)
        if not job.has_run:
            claimed += room.guessed - sum(each.guess for each in excused)
        need, spare = claim.growth, room.free - claimed
        if claim.is_unknown:
            is_first = claimed <= room.negligible and not room.frozen
            if not job.has_run:  # with nothing growing, the only way to learn its size is to try it
                need = 0.0 if is_first else claim.guess
                if room.frozen:  # it must not take what the frozen one needs
                    spare = min(spare, room.negligible)
            elif is_first:  # it may go on until memory is really short
                need = min(need, self.started[job].rate * REACTION_S)
            if passed:
                family = family | {passed}
        is_tiny = (self._known_peak(job) or job.peak_memory or need) <= TINY_JOB
        missing = need - spare - (room.leeway if is_tiny else 0)
        return (
            (need, spare) if missing > 0 and self._has_rival(job, family, room, missing) else None
        )

    def _has_rival(self, job: Job, family: set[Job], room: Room, missing: float) -> bool:
        """Whether some job's end is worth waiting for. With no rival, a job runs alone."""
        rivals = (each for each in self._active_in(room) if each not in family)
        if job.has_run:
            return any(self._stake(each, room) > room.negligible for each in rivals)
        if any(rivals):
            return True
        if job.heavy:
            return False
        # A job that is out of room will go on or be ended, and must not be hurried by this one.
        may_hurry = (job.batch or job.stated_memory) and (
            self._known_peak(job) or math.inf
        ) > TINY_JOB
        if may_hurry and any(room.pool in pools_of(each) for each in self.out_of_room - family):
            return True
        # A batch job's stated memory is worth waiting for even while it sleeps. But the jobs inside
        # another such job do not wait for it, since the two could then wait for each other.
        kept = sum(self._stake(each, room) for each in self.keepers if room.pool in pools_of(each))
        is_worth_it = kept > 0 and (bool(job.stated_memory) or missing <= kept)
        return is_worth_it and self.keepers.isdisjoint(family)

    def _active_in(self, room: Room) -> Iterator[Job]:
        """Yield the jobs that may end and make room. A job only ever waits for a bigger grower."""
        for job in self.activity.active:
            if job not in self.unserved and room.pool in pools_of(job):
                yield job

    def _stake(self, job: Job, room: Room) -> float:
        """Return the memory that a job's end would free."""
        return self.size(job) + room.claims.get(job, NO_CLAIM).growth

    def keep_for(self, job: Job, passed_since: float) -> None:
        for room in self._rooms(job):
            if job.has_run:
                room.frozen.add(job)
            if not (shortage := self._shortage(job, room)):
                continue
            active = list(self._active_in(room))
            passers = [each for each in active if each.since > passed_since]
            freed = sum(self._stake(each, room) for each in passers)
            if passers and (passers == active or shortage[0] <= room.free - room.claimed + freed):
                room.put(job, self._claim(job, room))
