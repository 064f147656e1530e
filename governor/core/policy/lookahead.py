"""Programs that begin by sleeping, on a network or a licence server, say.

If such a job starts only when a CPU is free, the CPU idles through its sleep. So enough of them are
started ahead to keep the CPUs fed.
"""

from collections import OrderedDict
from collections.abc import Iterable

from governor.core.job import Job
from governor.core.policy.demand import Demand
from governor.core.policy.memory import PROGRAMS_KEPT, Program

MIN_LEAD_IN_S = 0.1
MAX_AHEAD = 4.0  # jobs for each CPU; each holds memory, and may have to be frozen when it wakes


class LookAhead:
    def __init__(self) -> None:
        self.known: OrderedDict[Program, float] = OrderedDict()  # jobs to have ahead, for each CPU

    def learn(self, job: Job, demand: Demand) -> None:
        self.known.pop((job.uid, job.program), None)
        if demand.lead_in >= MIN_LEAD_IN_S:
            work = demand.cpu_seconds or 0.0
            # One that never works needs no CPU kept for it.
            ahead = min(demand.lead_in / work + 1, MAX_AHEAD) if work >= MIN_LEAD_IN_S else 0.0
            self.known[job.uid, job.program] = ahead
            if len(self.known) > PROGRAMS_KEPT:
                self.known.popitem(last=False)

    def is_started_ahead(self, job: Job) -> bool:
        return bool(self.known.get((job.uid, job.program)))

    def is_wanted(self, job: Job, started: Iterable[Job], cpus: float) -> bool:
        ahead = self.known.get((job.uid, job.program))
        if not ahead:
            return False
        alike = sum((other.uid, other.program) == (job.uid, job.program) for other in started)
        return alike < cpus * (1 + ahead)
