"""Who holds the memory. A tool that is ended for it may look just like a leak, so we always say."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from governor.core.job import Job, Rival
from governor.jobs.job_usage import JobUsage
from governor.linux import proc
from governor.linux.polling import Paced
from governor.policy.model import MACHINE, Headroom
from governor.shim import files

NAMED = 3
LEAST_HELD = 2**23  # bytes, for one process or command
LISTING_SHARE = 0.01  # of a CPU


class Holder(NamedTuple):
    pid: int
    uid: int
    program: str
    size: int
    pools: tuple[str, ...]
    counts_for_our_limit: bool
    build: int | None = None


class Holders:
    def __init__(self, usage: JobUsage) -> None:
        self.usage = usage
        self.listed = Paced(lambda: list(self._governed()), LISTING_SHARE)

    def beside(self, job: Job, rooms: list[Headroom], of_all: bool) -> list[Rival]:
        """Return the programs that hold most of a job's fullest pool, each with all its copies.

        Unless `of_all`, those that are not governed are left out, since no job waits for them.
        """
        room = min((each for each in rooms if each.holds(job)), key=lambda r: r.left, default=None)
        biggest: dict[tuple[int, str], Holder] = {}
        holders = [*self.listed(), *(self._others() if of_all else ())]
        for each in sorted(holders, key=lambda each: each.size, reverse=True):
            is_inside = room is None or room.pool in (MACHINE, *each.pools)
            counts = room is None or room.is_kernels or each.counts_for_our_limit
            if is_inside and counts and each.pid != job.pid:
                first = biggest.get((each.uid, each.program), each._replace(size=0))
                biggest[each.uid, each.program] = first._replace(size=first.size + each.size)
        return [
            Rival.seen_by(
                job, each.uid, each.program, proc.working_directory(each.pid), each.size, each.build
            )
            for each in sorted(biggest.values(), key=lambda each: each.size, reverse=True)[:NAMED]
        ]

    def _governed(self) -> Iterator[Holder]:
        usage, now = self.usage, time.monotonic()
        for job in usage.last:
            if job.memory >= LEAST_HELD:
                yield Holder(
                    job.pid, job.uid, job.program, job.memory, job.pools, not job.in_use, job.build
                )
        for command in set(usage.commands) - usage.commands_in_jobs():
            if (size := command.meter.size) >= LEAST_HELD:
                pools = usage.placements.cgroups(command.pid, now).memory_pools
                yield Holder(
                    command.pid, command.uid, command.facts.name, size, pools, bool(command.counted)
                )

    def _others(self) -> Iterator[Holder]:
        usage, now = self.usage, time.monotonic()
        measured = {pid for last in usage.last.values() for pid in last.pids}
        measured.update(pid for pid, each in usage.commands.by_pid.items() if each.meter.size)
        for pid in set(psutil.pids()) - measured:  # such as a browser
            size = proc.size(files.read(f"/proc/{pid}/status"), b"RssAnon", b"VmSwap")
            if (
                size >= LEAST_HELD
                and (process := proc.find(pid))
                and (who := proc.credentials(pid))
            ):
                pools = usage.placements.cgroups(pid, now).memory_pools
                yield Holder(pid, who.effective, process.name, size, pools, False)
