"""Making a big job that grows swap out its own pages, rather than the editor's.

Such a job's cgroup gets a `memory.high` just short of the memory that there is. With no swap left,
the kernel slows the job there instead, in case the daemon is late to stop it. The kernel never
kills for that limit, and it goes with the cgroup, so a crash cannot leave it behind.
"""

import math
import re
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from governor.core.job import Job
from governor.core.policy.model import MACHINE, Sample
from governor.kernel import cgroup_limits, headroom, systemd
from governor.shim import files

KEPT_SHARE = 0.1  # of memory; with less available, the kernel starts to swap everybody's pages
LEAST_SWAP = 2**22  # bytes; with less, swap is full
# systemd-oomd kills after 20 s in which a user's programs all stalled for half of the time.
STALLED_PERCENT, STALLED_S = 45.0, 12.0


def _write(directory: str, limit: bytes) -> None:
    with suppress(OSError):  # it has ended, or has no memory controller
        files.write(f"{directory}/memory.high", limit)


def _stall(directory: str) -> float:
    found = None
    with suppress(OSError):  # PSI is turned off
        found = re.search(rb"full avg10=([\d.]+)", files.read(f"{directory}/memory.pressure"))
    return float(found[1]) if found else 0.0


class Swapping:
    def __init__(self, is_growing: Callable[[Job], bool]) -> None:
        self.is_growing = is_growing
        self.limited: dict[Job, float] = {}  # when each was last seen not to stall
        self.spared: set[Job] = set()
        self.writer = ThreadPoolExecutor(1)  # a write returns only once the excess is swapped out
        self.writing: Future[None] | None = None

    def follow(self, sample: Sample) -> None:
        least = kept = KEPT_SHARE * sample.total_memory
        if sample.free_swap < LEAST_SWAP:
            kept = headroom.never_given(MACHINE, sample.total_memory)
        is_short = sample.available_memory < 2 * least and bool(sample.headroom)
        big = (
            [job for job in sample.usage if job.cgroup and job.memory >= least] if is_short else []
        )
        wanted = {job for job in big if self._is_to_be_limited(job, sample.now)}
        self.lift([job for job in self.limited if job not in wanted])
        if self.writing and not self.writing.done():
            return
        for job in wanted:
            if memory := cgroup_limits.memory_used(str(job.cgroup)):
                self.limited.setdefault(job, sample.now)
                limit = b"%d" % max(memory + sample.available_memory - kept, least)
                self.writing = self.writer.submit(_write, str(job.cgroup), limit)

    def _is_to_be_limited(self, job: Job, now: float) -> bool:
        if job in self.limited and _stall(str(job.cgroup)) < STALLED_PERCENT:
            self.limited[job] = now
        elif now - self.limited.get(job, math.inf) > STALLED_S and systemd.is_oomd_running():
            self.spared.add(job)
        return not (job in self.spared or job.in_use) and self.is_growing(job)

    def lift(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self.limited.pop(job, None)
            if job.cgroup:
                self.writer.submit(_write, job.cgroup, b"max")

    def forget(self, job: Job) -> None:
        self.limited.pop(job, None)
        self.spared.discard(job)
