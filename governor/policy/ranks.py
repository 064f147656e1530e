"""The ranks of parallel programs, such as those of `mpirun`, which must run together.

A rank spins while it waits for the others, so it looks busy and would never give them its CPU.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, takewhile

from governor.core.job import Job, State
from governor.policy.model import is_waiting


def _runs(jobs: Iterable[Job]) -> bool:
    return any(job.state is State.RUNNING for job in jobs)


class Ranks:
    def __init__(self) -> None:
        # By user and launcher, and then by rank. A rank that runs `make -j` has many jobs.
        self.launches: dict[tuple[int, int], dict[str, set[Job]]] = {}

    def update(self, job: Job) -> None:
        if job.launcher:
            launch = self.launches.setdefault((job.uid, job.launcher), {})
            launch.setdefault(job.task, set()).add(job)

    def remove(self, job: Job) -> None:
        if launch := self.launches.get((job.uid, job.launcher)):
            launch[job.task].discard(job)
            if not launch[job.task]:
                del launch[job.task]
            if not launch:
                del self.launches[job.uid, job.launcher]

    def peers(self, job: Job) -> Iterator[Job]:
        """Yield the jobs of the other ranks of a job's launch."""
        for task, jobs in self.launches.get((job.uid, job.launcher), {}).items():
            yield from jobs if task != job.task else ()

    def stuck_behind(self, job: Job) -> Iterator[Job]:
        """Yield the jobs of later launches that lack a rank, if this job's launch has begun.

        Two such launches would wait for each other's memory, so the later one gives way.
        """
        if _runs(self.peers(job)):
            own = job.uid, job.launcher
            for key in takewhile(lambda key: key != own, reversed(self.launches)):
                ranks = self.launches[key].values()
                yield from () if all(map(_runs, ranks)) else chain(*ranks)

    def left_behind(self, awake: set[Job]) -> Iterator[Job]:
        """Yield the first waiting job of each rank that has none awake, if another rank runs."""
        for launch in self.launches.values():
            running = {task for task, jobs in launch.items() if _runs(jobs)}
            for task, jobs in launch.items() if running else ():
                first = min(filter(is_waiting, jobs), key=lambda job: job.order, default=None)
                if first and awake.isdisjoint(jobs) and running != {task}:
                    yield first
