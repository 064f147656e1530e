"""Counting what jobs use as they run, for `governor usage` and the metrics."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from governor.core.errors import Problem
from governor.core.job import Job, State
from governor.jobs.background_file import BackgroundFile
from governor.jobs.registry import Observer, Registry
from governor.report import history, usage_file
from governor.report.usage_file import OTHER, Amounts

WRITE_AFTER_S = 15.0  # a daemon that is killed loses this much
MOST_UNWRITTEN = 10_000  # pairs of a user and a program


@dataclass(slots=True)
class Meter:
    """What has been counted of one job."""

    read_at: float
    cpu: float = 0.0
    waited: float = 0.0
    memory: float = 0.0  # these two have yet to be added
    gpu: float = 0.0


def _waited(job: Job, now: float) -> float:
    """A batch job's runner reports the wait before its start, which began at its submission."""
    return job.time_in(State.FROZEN, now) + (0 if job.batch else job.time_in(State.QUEUED, now))


class Usage(Observer):
    def __init__(self, spool: Path, registry: Registry, gpus_of: Callable[[Job], float]) -> None:
        self.path, self.registry, self.gpus_of = usage_file.path_for(spool), registry, gpus_of
        self.meters: dict[Job, Meter] = {}
        self.unwritten: defaultdict[tuple[int, str], Amounts] = defaultdict(Amounts)
        self.by_user: defaultdict[int, Amounts] = defaultdict(Amounts)  # under this daemon
        self.file = BackgroundFile(self._prepare, "usage is not counted", WRITE_AFTER_S)
        self.turn = asyncio.Lock()

    def changed(self, job: Job) -> None:
        if job not in self.meters:
            meter = self.meters[job] = Meter(now := time.monotonic())
            if not self.registry.is_open:  # an earlier daemon has counted its past
                meter.cpu, meter.waited = job.cpu, _waited(job, now)
            self.file.changed()

    def follow(self, jobs: Iterable[Job], now: float) -> None:
        """Call this with the jobs that a sample has read."""
        for job in jobs:
            if meter := self.meters.get(job):
                seconds, meter.read_at = max(now - meter.read_at, 0), now
                meter.memory += job.memory * seconds
                if job.gpus:
                    meter.gpu += self.gpus_of(job) * min(seconds, max(now - job.gpus.since, 0))

    def ended(self, job: Job) -> None:
        self._settle(job, time.monotonic(), jobs=not history.has_gone_back(job))
        del self.meters[job]

    def _settle(self, job: Job, now: float, jobs: int = 0) -> None:
        self.follow([job], now)
        old, waited = self.meters[job], _waited(job, now)
        self.meters[job] = Meter(now, job.cpu, waited)
        used = Amounts(int(jobs), job.cpu - old.cpu, old.memory, old.gpu, waited - old.waited)
        self.add(job.uid, job.program[:255], used)

    def add(self, uid: int, program: str, used: Amounts) -> None:
        if any(used):
            key = uid, program if len(self.unwritten) < MOST_UNWRITTEN else OTHER
            self.unwritten[key] = self.unwritten[key].plus(used)
            self.by_user[uid] = self.by_user[uid].plus(used)
            self.file.changed()

    def settle_all(self) -> None:
        now = time.monotonic()
        for job in self.meters:
            self._settle(job, now)

    def _prepare(self) -> Callable[[], None] | None:
        self.settle_all()
        if self.meters:
            self.file.changed()
        used, self.unwritten = self.unwritten, defaultdict(Amounts)
        return partial(usage_file.add, self.path, used, time.time()) if used else None

    async def report(self, since: float, viewer: int | None) -> dict[str, Any]:
        async with self.turn:  # so that many questions take only one thread
            await self.file.flush()
            try:
                return await asyncio.to_thread(
                    usage_file.report, self.path, since, viewer, time.time()
                )
            except OSError as error:
                raise Problem(str(error)) from None
