"""Whether a job fits in memory: it runs only if its claim fits beside those of the bigger ones.

The biggest may be a leak, and a test or a server may have a deadline. So the smaller ones are free
to use part of the pool, whatever it claims, unless all are compilers or all are batch jobs.
What happens when memory really runs out is in `runaways.py`.
"""

import math
from collections.abc import Iterator

from governor.core import text
from governor.core.job import Job, State
from governor.core.roles import SERVER, Freeze
from governor.memory.claims import NO_CLAIM, Claim, Claims, Pool
from governor.policy.ledger import Obstacle
from governor.policy.model import FASTEST_GROWTH, pools_of

FREE_SHARE = 0.3  # of a pool, for all smaller growing jobs; the biggest can still have two thirds
FAR_FASTER = 4  # times another job's rate of growth
TINY_JOB = 2**25  # bytes; such a job may use half of the machine's reserve
REACTION_S = 0.1  # from a reading until a freeze has certainly taken effect


class Memory(Claims):
    def obstacle(self, job: Job, now: float) -> Obstacle | None:
        for pool in self.pools_around(job):
            if shortage := self._shortage(job, pool):
                need, spare = map(text.size, shortage)
                guess = " (a guess)" if self.known_peak(job) is None else ""
                return Obstacle(self, f"needs {need} of memory{guess}, {spare} free")
        return None

    def _shortage(self, job: Job, pool: Pool) -> tuple[float, float] | None:
        """Return what a job needs and what is free, if it must wait."""
        claim, family = self.claim(job, pool), self.activity.family(job)
        is_checked_as_new = job.state is State.FROZEN and not claim.is_unknown
        if job.has_run and not (job.role.freeze is Freeze.EARLY or is_checked_as_new):
            return self._shortage_in_a_crowd(job, pool, claim, family)
        shortage = self._shortage_beside(job, pool, claim, family, None)
        if shortage and (passed := self._may_pass(job, pool, claim)):
            return self._shortage_beside(job, pool, claim, family, passed)
        return shortage

    def _shortage_in_a_crowd(
        self, job: Job, pool: Pool, claim: Claim, family: set[Job]
    ) -> tuple[float, float] | None:
        """A job that may have a deadline waits only where else none of the growers could finish."""
        if self.size(job) <= min(pool.negligible, TINY_JOB):  # a bigger one may be waiting for it
            return None
        if not claim.is_unknown:
            return self._shortage_among_twins(job, pool, claim, family)
        ahead = sum(
            other.growth
            for each, other in pool.claims.items()
            if each not in family and not (other.is_unknown and self._outruns(job, each))
        )
        need = min(claim.growth, self._overshoot(job))
        if need <= pool.free + pool.leeway - ahead:
            return None
        is_crowded = ahead > pool.negligible and not self._is_within_free_share(job, pool)
        # Once it is frozen, it is not thawed only to run into the end of memory.
        is_early = job.state is State.FROZEN and need > pool.free + pool.leeway
        must_wait = is_crowded or (is_early and self._has_rival(job, family, pool, need))
        return (claim.growth, pool.free - ahead) if must_wait else None

    def _overshoot(self, job: Job) -> float:
        """Return what a job may take before a freeze stops it. A frozen one's rate is not known."""
        rate = FASTEST_GROWTH if job.state is State.FROZEN else self.started[job].trend.rate
        return rate * REACTION_S

    def _are_twins(self, job: Job, other: Job) -> bool:
        """Whether both are runs of one command, whose size is known by now."""
        return job.command == other.command and self.estimates.of(job) is not None

    def _shortage_among_twins(
        self, job: Job, pool: Pool, claim: Claim, family: set[Job]
    ) -> tuple[float, float] | None:
        """These may have started together before their size was known."""
        twins = (each for each in pool.claims.keys() - family if self._are_twins(job, each))
        ahead = sum(pool.claims[each].growth for each in twins)
        must_wait = ahead > pool.negligible and claim.growth > pool.free - ahead
        return (claim.growth, pool.free - ahead) if must_wait else None

    def _outruns(self, job: Job, other: Job) -> bool:
        """Whether a job grows so much faster than another that it is better off finishing first."""
        slower = self.started.get(other)
        return slower is not None and self.started[job].pace > FAR_FASTER * slower.speed

    def _biggest_grower(self, job: Job, pool: Pool) -> Job | None:
        """Return the biggest running job whose peak is not known, if it is bigger than this one."""
        growers = (each for each, claim in pool.claims.items() if claim.is_unknown)
        biggest = max(growers, key=self.size, default=job)
        return biggest if self.size(biggest) > self.size(job) else None

    def _is_within_free_share(self, job: Job, pool: Pool) -> bool:
        biggest = self._biggest_grower(job, pool)
        held = sum(
            self.size(each) or self.guess(each, pool)
            for each in (self.claiming | {job}) - self.out_of_room - {biggest}
            if pool.name in pools_of(each) and self.known_peak(each) is None
        )
        if biggest and job.has_run:  # if both grow fast, a later freeze would come too late
            held += min(self.started[job].trend.rate, self.started[biggest].speed) * REACTION_S
        return held <= FREE_SHARE * pool.capacity

    def _may_pass(self, job: Job, pool: Pool, claim: Claim) -> Job | None:
        """Return the growing job whose claim does not count against this one, if there is one."""
        biggest = self._biggest_grower(job, pool)
        if biggest is None or (job.role is biggest.role and job.role.freeze is Freeze.EARLY):
            return None
        if claim.is_unknown:
            return biggest if self._is_within_free_share(job, pool) else None
        return None if self._are_twins(job, biggest) else biggest  # a twin is no leak

    def _shortage_beside(
        self, job: Job, pool: Pool, claim: Claim, family: set[Job], passed: Job | None
    ) -> tuple[float, float] | None:
        """The claims of a job's family are its own, since those jobs are waiting for it."""
        excused = [pool.claims.get(each, NO_CLAIM) for each in family | {passed} if each]
        claimed = pool.claimed - sum(each.growth for each in excused)
        if not job.has_run:
            claimed += pool.guessed - sum(each.guess for each in excused)
        need, spare = claim.growth, pool.free - claimed
        if claim.is_unknown:
            is_first = claimed <= pool.negligible and not pool.frozen
            if not job.has_run:  # with nothing growing, the only way to learn its size is to try it
                need = 0.0 if is_first else claim.guess
                if pool.frozen:  # it must not take what the frozen one needs
                    spare = min(spare, pool.negligible)
            elif is_first:  # it may go on until memory is really short
                need = min(need, self._overshoot(job))
            if passed:
                family = family | {passed}
        is_tiny = (self.known_peak(job) or job.peak_memory or need) <= TINY_JOB
        missing = need - spare - (pool.leeway if is_tiny else 0)
        must_wait = missing > 0 and self._has_rival(job, family, pool, missing)
        return (need, spare) if must_wait else None

    def _has_rival(self, job: Job, family: set[Job], pool: Pool, missing: float) -> bool:
        """Whether some job's end is worth waiting for. With no rival, a job runs alone."""
        rivals = (each for each in self._active_in(pool) if each not in family)
        if job.has_run:
            ending = (each for each in rivals if each.role is not SERVER)
            return any(self._stake(each, pool) > pool.negligible for each in ending)
        if any(rivals):
            return True
        if job.heavy:
            return False
        # A job that is out of room will go on or be ended, and must not be hurried by this one.
        is_tiny = (self.known_peak(job) or math.inf) <= TINY_JOB
        may_hurry = (job.batch or job.stated_memory) and not is_tiny
        if may_hurry and any(pool.name in pools_of(each) for each in self.out_of_room - family):
            return True
        # A batch job's stated memory is worth waiting for even while it sleeps. But the jobs inside
        # another such job do not wait for it, since the two could then wait for each other.
        kept = sum(self._stake(each, pool) for each in self.keepers if pool.name in pools_of(each))
        is_worth_it = kept > 0 and (bool(job.stated_memory) or missing <= kept)
        return is_worth_it and self.keepers.isdisjoint(family)

    def is_kept_only_by(self, job: Job, lenders: set[Job]) -> bool:
        """Whether a job that has yet to start waits for the memory of none but these jobs."""
        short = {pool.name for pool in self.pools_around(job) if self._shortage(job, pool)}
        others = (self.activity.active | self.keepers | self.out_of_room) - lenders
        return not job.has_run and all(short.isdisjoint(pools_of(each)) for each in others)

    def is_crowded_out_by(self, job: Job, others: set[Job]) -> bool:
        """Whether a job would not fit beside what these jobs really hold."""
        return any(
            self.claim(job, pool).growth > pool.free
            and sum(self.size(j) for j in others if pool.name in pools_of(j)) > pool.negligible
            for pool in self.pools_around(job)
        )

    def _active_in(self, pool: Pool) -> Iterator[Job]:
        """Yield the jobs that may end and make room. A job only ever waits for a bigger grower."""
        for job in self.activity.active:
            if job not in self.unserved and pool.name in pools_of(job):
                yield job

    def _stake(self, job: Job, pool: Pool) -> float:
        """Return the memory that a job's end would free."""
        return self.size(job) + pool.claims.get(job, NO_CLAIM).growth

    def keep_for(self, job: Job, passed_since: float) -> None:
        for pool in self.pools_around(job):
            if job.has_run:
                pool.frozen.add(job)
            if not (shortage := self._shortage(job, pool)):
                continue
            active = list(self._active_in(pool))
            passers = [each for each in active if each.since > passed_since]
            freed = sum(self._stake(each, pool) for each in passers)
            if passers and (passers == active or shortage[0] <= pool.free - pool.claimed + freed):
                pool.put(job, self.claim(job, pool))
