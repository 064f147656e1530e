"""The CPUs that batch jobs keep while they sleep, and lend to the jobs inside them.

Many batch jobs wait before they compute. If a sleeping one counted for nothing, a whole sweep would
start at once.
"""

from dataclasses import dataclass

from governor.core.job import Job, State
from governor.memory.estimates import Estimates, Run, similar_key
from governor.policy.activity import Activity
from governor.policy.model import is_waiting

BATCH_SLEEP_S = 30.0  # a batch job may wait this long for its data
BURST_S = 1.0  # if all the sleeping batch jobs wake together, they should be done in this time


@dataclass(slots=True)
class Loan:
    similar: str  # the key of the estimate for jobs like this one
    cpus: float = 0.0  # what the running jobs inside it count for
    cpu_seconds: float = 0.0  # what the ended ones have used


class BatchCpus:
    def __init__(self, activity: Activity, estimates: Estimates) -> None:
        self.activity = activity
        self.estimates = estimates
        self.loans: dict[Job, Loan] = {}  # by batch job
        self.lender: dict[Job, Job | None] = {}  # the batch job around each job, if there is one
        self.borrowers: dict[Job, dict[Job, None]] = {}  # the jobs that wait inside a batch job

    def update(self, job: Job) -> None:
        if job not in self.lender:
            self.lender[job] = next((j for j in job.outers if j in self.loans), None)
            if job.batch:
                self.loans[job] = Loan(similar_key(job))
        self._stop_waiting(job)
        if (lender := self.lender[job]) and is_waiting(job):
            self.borrowers.setdefault(lender, {})[job] = None

    def remove(self, job: Job, now: float) -> None:
        self._stop_waiting(job)
        if (lender := self.lender.pop(job)) in self.loans:
            self.loans[lender].cpu_seconds += job.cpu
        loan = self.loans.pop(job, None)
        # A job that has failed may have stopped before its real work.
        if loan and job.has_run and not (job.exit_status or job.removed or job.ended_as):
            run = Run(job.peak_memory, job.time_in(State.RUNNING, now), job.cpu + loan.cpu_seconds)
            self.estimates.merge(loan.similar, run)

    def _stop_waiting(self, job: Job) -> None:
        if (lender := self.lender[job]) in self.borrowers:
            self.borrowers[lender].pop(job, None)
            if not self.borrowers[lender]:
                del self.borrowers[lender]

    def kept_by(self, job: Job, now: float) -> float:
        """Return the CPUs that a running batch job keeps, for itself and the jobs inside it."""
        if job.stated_cpus:
            return job.stated_cpus
        # With `--at-once`, its owner has said how many may wake together.
        if job.has_place or now - self.activity.running[job].active_at >= BATCH_SLEEP_S:
            return 0.0
        earlier = self.estimates.commands.get(self.loans[job].similar)
        # A job that runs much longer than the earlier ones is not like them after all.
        if earlier and job.time_in(State.RUNNING, now) < 2 * earlier.seconds:
            return min(earlier.cpu / BURST_S, 1.0)
        return 1.0
