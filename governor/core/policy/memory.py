"""What programs have been seen to need, and whether one more job fits."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from governor.core import text
from governor.core.job import Job
from governor.core.policy.model import MACHINE, Sample

UNSEEN_NEED = 2**30  # bytes: a heavy C++ compile
MARGIN = 1.1  # a peak can fall between two readings
GROWTH = 1.5  # how much further a job is expected to grow once it has outgrown its program's past
# A job that grows past both of these shows that its program's past, a `configure` say, is no guide.
SURPRISE_FACTOR = 2
SURPRISE_SIZE = 2**26  # bytes
SETTLED_AFTER_S = 2.0  # a job that has not grown for this long has shown its size
NEGLIGIBLE = 0.25  # of a pool's free memory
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
        self.settled: set[Program] = set()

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
        self.expected, self.settled = {}, set()
        for job, footprint in self.started.items():
            program = job.uid, job.program
            past = max(self.peaks.get(program, [0])) * MARGIN
            settled = footprint.steady_for >= SETTLED_AFTER_S
            outgrowing = job.peak_memory > past and not settled
            size = job.peak_memory * (GROWTH if outgrowing else MARGIN)
            is_surprise = job.peak_memory > max(SURPRISE_FACTOR * past, SURPRISE_SIZE)
            if outgrowing and is_surprise and program in self.peaks:
                size = max(size, UNSEEN_NEED)
            self.expected[program] = max(self.expected.get(program, past), size)
            if settled:
                self.settled.add(program)

    def _is_unseen(self, job: Job) -> bool:
        program = job.uid, job.program
        return (
            job.terms.memory is None and program not in self.peaks and program not in self.settled
        )

    def need(self, job: Job, wary: bool) -> float:
        """The bytes that a job has yet to take.

        Only a start is `wary` of programs not yet seen. A started job is frozen on evidence alone.
        """
        program = job.uid, job.program
        peak = self.expected.get(program) or max(self.peaks.get(program, [0])) * MARGIN
        if job.terms.memory is not None:
            peak = job.terms.memory
        elif wary and self._is_unseen(job):
            peak = max(peak, UNSEEN_NEED)
        return max(0.0, peak - self.size(job))

    def size(self, job: Job) -> int:
        return self.started[job].size if job in self.started else 0

    def _pools(self, job: Job) -> list[str]:
        return [pool for pool in (MACHINE, *job.pools) if pool in self.free]

    def tightest_pool(self, job: Job) -> str:
        return min(self._pools(job), key=self.free.__getitem__, default=MACHINE)

    def obstacle(self, job: Job, rivals: list[Job]) -> str | None:
        """Why a job should wait for these started ones. With none in its way, it runs alone."""
        wary = job not in self.started
        need = self.need(job, wary)
        for pool in self._pools(job):
            sharing = [other for other in rivals if pool in self._pools(other)]
            growth = sum(self.need(other, wary) for other in sharing)
            spare = self.free[pool] - growth
            if sharing and spare < need:
                # On a small machine the guess never fits, and a small job may run for days.
                taken = growth + sum(map(self.size, sharing))
                if spare < self.need(job, wary=False) or taken > NEGLIGIBLE * self.free[pool]:
                    return f"needs {text.size(need)} of memory, {text.size(spare)} free"
        return None

    def crowded_out(self, running: Iterable[Job], short: set[str]) -> Iterator[Job]:
        """The jobs that do not fit beside the bigger ones. A `short` pool has room for one."""
        spare: dict[str, float] = dict(self.free)
        in_use: set[str] = set()
        for job in sorted(running, key=lambda job: (-self.size(job), job.rank)):
            need, pools = self.need(job, wary=False), self._pools(job)
            if any(pool in in_use and (pool in short or spare[pool] < need) for pool in pools):
                yield job
                continue
            in_use.update(pools)
            for pool in pools:
                spare[pool] -= need

    def is_short_everywhere(self, job: Job, rivals: list[Job]) -> bool:
        """Whether it is the machine that lacks room, and not just a cgroup of the job's own."""
        growth = sum(self.need(other, wary=True) for other in rivals)
        return self.free.get(MACHINE, math.inf) - growth < self.need(job, wary=True)
