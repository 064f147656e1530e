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
from governor.core.workspace import whose
from governor.memory.claims import NO_CLAIM, Claim, Claims, Pool
from governor.policy.ledger import Obstacle
from governor.policy.model import FASTEST_GROWTH, pools_of

FREE_SHARE = 0.3  # of a pool, for all smaller growing jobs; the biggest can still have two thirds
TINY_JOB = 2**25  # bytes; such a job may use half of the machine's reserve
REACTION_S = 0.1  # from a reading until a freeze has certainly taken effect


class Memory(Claims):
    def obstacle(self, job: Job, now: float) -> Obstacle | None:
        for pool in self.pools_around(job):
            if shortage := self._shortage(job, pool):
                need, spare = map(text.size, shortage)
                guess = " (a guess)" if self.known_peak(job) is None else ""
                where = f" in its {whose(pool.name)}'s budget" * (pool.name in job.place.within)
                if shortage[0] < 2**20:
                    return Obstacle(self, f"the jobs that run may need all the memory{where}")
                return Obstacle(self, f"needs {need} of memory{guess}, {spare} free{where}")
        return None

    def is_short_in_a_budget(self, job: Job) -> bool:
        budgets = (pool for pool in self.pools_around(job) if pool.name in job.place.within)
        return any(self._shortage(job, pool) for pool in budgets)

    def _shortage(self, job: Job, pool: Pool) -> tuple[float, float] | None:
        """Return what a job needs and what is free, if it must wait."""
        claim, family = self.claim(job, pool), self.activity.family(job)
        if job.has_run and job.role.freeze is not Freeze.EARLY:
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
        others = (other for each, other in pool.claims.items() if each not in family)
        if claim.is_unknown:
            ahead, need = (
                sum(each.growth for each in others),
                min(claim.growth, self._overshoot(job)),
            )
        else:  # it is no leak, and one of the others may be
            ahead, need = sum(each.growth for each in others if not each.is_unknown), claim.growth
        if need <= pool.free + pool.leeway - ahead:
            return None
        is_free = claim.is_unknown and self._is_within_free_share(job, pool)
        is_crowded = ahead > pool.negligible and not is_free
        # Once it is frozen, it is not thawed only to run into the end of memory.
        is_early = job.state is State.FROZEN and need > pool.free + pool.leeway
        must_wait = is_crowded or (is_early and self._has_rival(job, family, pool, need))
        return (claim.growth, pool.free - ahead) if must_wait else None

    def _overshoot(self, job: Job) -> float:
        """Return what a job may take before a freeze stops it. A frozen one's rate is not known."""
        rate = FASTEST_GROWTH if job.state is State.FROZEN else self.started[job].trend.rate
        return rate * REACTION_S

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
        return biggest if not claim.is_unknown or self._is_within_free_share(job, pool) else None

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
        if job.has_run:  # one that may have a deadline waits only while the other is at work
            among = self.activity.active if job.role.freeze is Freeze.EARLY else self.activity.awake
            ending = (each for each in rivals if each.role is not SERVER and each in among)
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
        keepers = self.keepers - {each for each in self.loans.waiting if each.uid == job.uid}
        kept = sum(self._stake(each, pool) for each in keepers if pool.name in pools_of(each))
        is_worth_it = kept > pool.negligible and (bool(job.stated_memory) or missing <= kept)
        return is_worth_it and self.keepers.isdisjoint(family)

    def _active_in(self, pool: Pool) -> Iterator[Job]:
        """Yield the jobs that may end and make room. A job only ever waits for a bigger grower."""
        for job in self.activity.active:
            is_going_on = job not in self.unserved and job not in self.loans.lending
            if is_going_on and pool.name in pools_of(job):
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
