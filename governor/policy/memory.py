"""What programs have been seen to need, and whether one more job fits."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from governor import text
from governor.job import Job
from governor.policy.model import MACHINE, Sample

UNSEEN_NEED = 2**30  # bytes: a heavy C++ compile
MARGIN = 1.1  # a peak can fall between two readings
GROWTH = 1.5  # how much further a job is expected to grow once it has outgrown its program's past
SETTLED_AFTER_S = 2.0  # a job that has not grown for this long has shown its size
RUNS_KEPT = 20
PROGRAMS_KEPT = 1000

Program = tuple[int, str]  # by user, so that nobody can teach us lies about another's programs
Peaks = OrderedDict[Program, list[int]]


@dataclass(slots=True)
class Footprint:
    size: int = 0
    grown_to: int = 0
    steady_for: float = 0.0  # seconds of running without growth


class Memory:
    def __init__(self) -> None:
        self.peaks: Peaks = OrderedDict()
        self.started: dict[Job, Footprint] = {}
        self.free: dict[str, int] = {}
        self.expected: dict[Program, float] = {}  # for programs with a started job

    def start(self, job: Job) -> None:
        self.started.setdefault(job, Footprint(job.peak_memory, job.peak_memory))

    def end(self, job: Job) -> None:
        footprint = self.started.pop(job, None)
        if footprint is None:
            return
        for pool in self._pools(job):
            self.free[pool] += footprint.size
        program = job.uid, job.program
        self.peaks[program] = [*self.peaks.pop(program, []), job.peak_memory][-RUNS_KEPT:]
        if len(self.peaks) > PROGRAMS_KEPT:
            self.peaks.popitem(last=False)
        self._expect()

    def observe(self, sample: Sample, elapsed: float) -> None:
        self.free = dict(sample.free)
        for job, footprint in self.started.items():
            if usage := sample.usage.get(job.pid):
                footprint.size = usage.memory
                footprint.steady_for += elapsed
                if usage.memory > footprint.grown_to * 1.05:
                    footprint.grown_to, footprint.steady_for = usage.memory, 0.0
        self._expect()

    def _expect(self) -> None:
        """Jobs that are still going teach us too, or a first wave would all be let in."""
        self.expected = {}
        unseen: set[Program] = set()
        seen = set(self.peaks)
        for job, footprint in self.started.items():
            program = job.uid, job.program
            past = max(self.peaks.get(program, [0])) * MARGIN
            settled = footprint.steady_for >= SETTLED_AFTER_S
            outgrowing = job.peak_memory > past and not settled
            size = job.peak_memory * (GROWTH if outgrowing else MARGIN)
            self.expected[program] = max(self.expected.get(program, past), size)
            (seen if settled else unseen).add(program)
        for program in unseen - seen:
            self.expected[program] = max(self.expected[program], UNSEEN_NEED)

    def need(self, job: Job) -> float:
        """The bytes that a job has yet to take."""
        program = job.uid, job.program
        if job.terms.memory is not None:
            peak: float = job.terms.memory
        elif program in self.expected:
            peak = self.expected[program]
        else:
            peak = max(self.peaks[program]) * MARGIN if program in self.peaks else UNSEEN_NEED
        return max(0.0, peak - self.size(job))

    def size(self, job: Job) -> int:
        return self.started[job].size if job in self.started else 0

    def _pools(self, job: Job) -> list[str]:
        return [pool for pool in (MACHINE, *job.pools) if pool in self.free]

    def spare(self, growing: Iterable[Job]) -> dict[str, float]:
        """What each pool will have free once these jobs have reached their peaks."""
        spare: dict[str, float] = dict(self.free)
        for job in growing:
            self.take(job, spare)
        return spare

    def take(self, job: Job, spare: dict[str, float]) -> None:
        need = self.need(job)
        for pool in self._pools(job):
            spare[pool] -= need

    def short_pool(self, job: Job, spare: dict[str, float]) -> str | None:
        """A pool in which the job does not fit."""
        need = self.need(job)
        return next((pool for pool in self._pools(job) if spare[pool] < need), None)

    def shortfall(self, job: Job, spare: float) -> str:
        return f"needs {text.size(self.need(job))} of memory, {text.size(spare)} free"
