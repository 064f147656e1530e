"""Making a big job that grows swap out its own pages, rather than the editor's.

Such a job's cgroup gets a `memory.high` just short of the memory that there is. The kernel never
kills for that limit, and it goes with the cgroup, so a crash cannot leave it behind.

The limit helps only while it moves pages to swap that the job does not need. Otherwise it merely
slows the job, so it is then lifted for good.
"""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from governor.core.job import Job
from governor.linux import cgroup_limits, pressure
from governor.linux.proc import PAGE_SIZE
from governor.memory.headroom import LEAST_SWAP
from governor.policy.model import Sample
from governor.shim import files
from governor.systemd import systemd

KEPT_SHARE = 0.1  # of memory; with less available, the kernel starts to swap everybody's pages
GROWING_S = 2.0  # after its last rise
STUCK_S = 0.3  # at the limit, with nothing going to swap
NEEDED_SHARE = 0.02  # of memory; a job that takes this much back from swap needs those pages
# systemd-oomd kills after 20 s in which a user's programs all stalled for half of the time.
STALLED_SHARE, STALLED_S = 0.45, 12.0


class Reading(NamedTuple):
    used: int  # bytes, with page cache, as `memory.high` counts them
    swapped: int
    taken_back: int  # from swap, so far


def _read(directory: str) -> Reading | None:
    if not (used := files.read(f"{directory}/memory.current")):
        return None  # it has ended, or has no memory controller
    stats = cgroup_limits.table(f"{directory}/memory.stat")
    return Reading(
        int(used),
        int(files.read(f"{directory}/memory.swap.current") or 0),
        stats.get(b"workingset_refault_anon", 0) * PAGE_SIZE,
    )


def _write(directory: str, limit: bytes) -> None:
    with suppress(OSError):
        files.write(f"{directory}/memory.high", limit)


@dataclass
class Limit:
    size: int
    first: Reading
    last: Reading
    worked_at: float  # when the job was last under it, or last swapped
    calm_at: float  # when the job was last seen not to stall

    def helps(self, reading: Reading, stall: float, sample: Sample) -> bool:
        now = sample.now
        if reading.used <= self.size or reading.swapped > self.last.swapped:
            self.worked_at = now
        if stall < STALLED_SHARE:
            self.calm_at = now
        self.last = reading
        is_stuck = now - self.worked_at > STUCK_S  # as under `mlockall`, or with swappiness 0
        is_needed = reading.taken_back - self.first.taken_back > NEEDED_SHARE * sample.total_memory
        is_in_danger = now - self.calm_at > STALLED_S and systemd.is_oomd_running()
        return not (is_stuck or is_needed or is_in_danger)


class Swapping:
    def __init__(self) -> None:
        self.limits: WeakKeyDictionary[Job, Limit] = WeakKeyDictionary()
        self.given_up: WeakSet[Job] = WeakSet()
        self.writer = ThreadPoolExecutor(1)  # a write returns only once the excess is swapped out
        self.writing: Future[None] | None = None

    def follow(self, sample: Sample) -> None:
        kept = KEPT_SHARE * sample.total_memory
        if sample.available_memory >= 2 * kept or not sample.headroom:
            self.lift(list(self.limits))
            return
        for job, usage in sample.usage.items():
            if job.memory < kept:  # as when a script has gone on to its next step
                self.lift([job] if job in self.limits else [])
                continue
            is_growing = usage.trend.gain(GROWING_S) > 0
            is_wanted = job in self.limits or (is_growing and sample.free_swap >= LEAST_SWAP)
            if is_wanted and job.cgroup and job not in self.given_up:
                self._adjust(job, job.cgroup, sample, int(sample.available_memory - kept))

    def _adjust(self, job: Job, directory: str, sample: Sample, spare: int) -> None:
        if not (reading := _read(directory)):
            return
        new = Limit(reading.used, reading, reading, sample.now, sample.now)
        limit = self.limits.setdefault(job, new)
        stall = pressure.share(f"{directory}/memory.pressure", b"full")
        if job.in_use or sample.free_swap < LEAST_SWAP or not limit.helps(reading, stall, sample):
            self.given_up.add(job)
            self.lift([job])
        elif not self.writing or self.writing.done():
            # It is never made to give up more than it takes, whatever other programs do.
            limit.size = max(reading.used + spare, min(limit.size, reading.used))
            self.writing = self.writer.submit(_write, directory, b"%d" % limit.size)

    def lift(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self.limits.pop(job, None)
            if job.cgroup:
                self.writer.submit(_write, job.cgroup, b"max")
