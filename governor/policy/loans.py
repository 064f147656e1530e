"""What batch jobs keep while they sleep, and when they lend it.

Many batch jobs wait before they compute. If a sleeping one counted for nothing, a whole sweep would
start at once. But it may be waiting for a job that needs what it keeps. So it lends that: always to
the jobs inside it, and to all others once it says that it waits for jobs, or has long been idle.
"""

from dataclasses import dataclass

from governor.core.job import Job, State
from governor.core.trend import STEP
from governor.memory.estimates import Estimates, Run, similar_key
from governor.policy.activity import Activity
from governor.policy.ledger import Part
from governor.policy.model import Sample

KEEP_A_CPU_S = 30.0  # of sleep, for a job that has stated none
KEEP_STATED_S = 120.0  # of idling, and as long again for each job that lends already
BURST_S = 1.0  # if all the sleeping batch jobs wake together, they should be done in this time


@dataclass(slots=True)
class Keeper:
    similar: str  # the key of the estimate for jobs like this one
    worked_at: float  # when it or a job inside it last computed, grew or wrote, as a download does
    written: int = 0  # bytes, by then
    inner_cpus: float = 0.0  # what the running jobs inside it count for
    inner_seconds: float = 0.0  # the CPU time that the ended ones have used


class Loans(Part):
    def __init__(self, activity: Activity, estimates: Estimates) -> None:
        self.activity, self.estimates = activity, estimates
        self.keepers: dict[Job, Keeper] = {}  # by batch job
        self.waiting: set[Job] = set()  # those that have said that they wait for other jobs
        self.lending: set[Job] = set()  # those, and the ones that have long been idle

    def keeper_around(self, job: Job) -> Job | None:
        return next((each for each in job.outers if each in self.keepers), None)

    def update(self, job: Job, now: float) -> None:
        if job.batch and job not in self.keepers:
            self.keepers[job] = Keeper(similar_key(job), now)
        if job.state is State.RUNNING:
            self._note_work(job, job.since)

    def remove(self, job: Job, now: float) -> None:
        if outer := self.keeper_around(job):
            self.keepers[outer].inner_seconds += job.cpu
        keeper = self.keepers.pop(job, None)
        # A job that has failed may have stopped before its real work.
        has_failed = job.exit_status or job.removed or job.ended_as
        if keeper and job.has_run and not (has_failed or job.is_ticket):
            seconds, cpu = job.time_in(State.RUNNING, now), job.cpu + keeper.inner_seconds
            self.estimates.merge(keeper.similar, Run(job.peak_memory, seconds, cpu))

    def _note_work(self, job: Job, when: float) -> None:
        if keeper := self.keepers.get(self.keeper_around(job) or job):
            keeper.worked_at = max(keeper.worked_at, when)

    def observe(self, sample: Sample) -> None:
        now, running = sample.now, self.activity.running
        for job, demand in self.activity.read_in(sample) if self.keepers else ():
            self._note_work(job, demand.active_at)
            keeper = self.keepers.get(job)
            if keeper and abs(demand.usage.written - keeper.written) >= STEP:
                keeper.worked_at, keeper.written = now, demand.usage.written
        started = [job for job in self.keepers if job in running]
        self.waiting = {job for job in started if job.waits_until > now and not running[job].busy}
        stated = (
            j for j in started if j not in self.waiting and (j.stated_cpus or j.stated_memory)
        )
        # One at a time, since they may all be about to wake.
        self.lending = self.waiting | {
            job
            for turn, job in enumerate(sorted(stated, key=lambda j: self.keepers[j].worked_at), 1)
            if now - self.keepers[job].worked_at >= turn * KEEP_STATED_S
        }

    def cpus_kept_by(self, job: Job, now: float) -> float:
        """Return the CPUs that a running batch job keeps, for itself and the jobs inside it."""
        if job in self.lending:
            return 0.0
        if job.stated_cpus:
            return job.stated_cpus
        # With `--at-once`, its owner has said how many may wake together.
        if job.has_place or now - self.activity.running[job].active_at >= KEEP_A_CPU_S:
            return 0.0
        earlier = self.estimates.commands.get(self.keepers[job].similar)
        # A job that runs much longer than the earlier ones is not like them after all.
        if earlier and job.time_in(State.RUNNING, now) < 2 * earlier.seconds:
            return min(earlier.cpu / BURST_S, 1.0)
        return 1.0
