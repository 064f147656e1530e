"""Who holds the memory. A tool that is ended for it may look just like a leak, so we always say."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import psutil

from governor.core.job import Job, Rival
from governor.core.workspace import Place
from governor.jobs.job_usage import JobUsage
from governor.linux import proc
from governor.linux.polling import Paced
from governor.policy.model import MACHINE, Headroom, pools_of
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
    is_governed: bool
    build: int | None


def _name(program: str, place: Place) -> str:
    return f"protected {program}" if place.protected else program


def _fullest(job: Job, rooms: list[Headroom]) -> Headroom | None:
    return min((each for each in rooms if each.holds(job)), key=lambda r: r.left, default=None)


class Holders:
    def __init__(self, usage: JobUsage) -> None:
        self.usage = usage
        self.listed = Paced(lambda: list(self._list()), LISTING_SHARE)
        # It returns the bytes that leftovers hold, by uid and pool.
        self.leftovers: Callable[[], Mapping[tuple[int, str], int]] = dict

    def left_over(self, job: Job, rooms: list[Headroom]) -> int:
        """Return what the leftovers of a job's owner hold of its fullest pool, if that is much."""
        room = _fullest(job, rooms)
        size = self.leftovers().get((job.uid, room.pool if room and room.is_budget else MACHINE), 0)
        return size if size >= LEAST_HELD else 0

    def beside(self, job: Job, rooms: list[Headroom], of_all: bool) -> list[Rival]:
        """Return the programs that hold most of a job's fullest pool, each with all its copies.

        Unless `of_all`, those that are not governed are left out, since no job waits for them.
        """
        room = _fullest(job, rooms)
        biggest: dict[tuple[int, str], Holder] = {}
        for each in sorted(self.listed(), key=lambda each: each.size, reverse=True):
            is_inside = room is None or room.pool in (MACHINE, *each.pools)
            counts = room is None or room.is_kernels or each.counts_for_our_limit
            if is_inside and counts and (of_all or each.is_governed) and each.pid != job.pid:
                first = biggest.get((each.uid, each.program), each._replace(size=0))
                biggest[each.uid, each.program] = first._replace(size=first.size + each.size)
        return [
            Rival.seen_by(
                job, each.uid, each.program, proc.working_directory(each.pid), each.size, each.build
            )
            for each in sorted(biggest.values(), key=lambda each: each.size, reverse=True)[:NAMED]
        ]

    def _list(self) -> Iterator[Holder]:
        """Yield the jobs, the commands that are in none, and the rest, such as a browser."""
        usage, commands = self.usage, self.usage.commands.by_pid
        in_jobs = {pid for last in usage.last.values() for pid in last.pids}
        for job in (each for each in usage.last if each.memory >= LEAST_HELD):
            about = job.pid, job.uid, _name(job.program, job.place), job.memory, pools_of(job)
            yield Holder(*about, not job.in_use, True, job.build)
        for pid in set(psutil.pids()) - in_jobs:
            if (command := commands.get(pid)) and command.meter.size:
                size = command.meter.size if pid == command.pid else 0
            else:
                size = proc.size(files.read(f"/proc/{pid}/status"), b"RssAnon", b"VmSwap")
            if size >= LEAST_HELD and (it := proc.find(pid)) and (who := proc.credentials(pid)):
                name = _name(command.facts.title, command.place) if command else it.name
                pools = usage.placements.cgroups(pid).memory_pools
                about = (
                    pid,
                    who.effective,
                    name,
                    size,
                    pools + (command.place.within if command else ()),
                )
                yield Holder(*about, bool(command and command.counted), bool(command), None)
