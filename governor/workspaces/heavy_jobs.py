"""Letting go of heavy jobs that have calmed down, or that should not be jobs after all."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from governor.core.job import Job, Origin, State
from governor.core.trend import Trend
from governor.jobs.registry import Registry
from governor.linux import proc, sockets
from governor.workspaces import in_use
from governor.workspaces.shells import Shells

HEAVY_CPU_S = 0.1  # in one stretch of work
HEAVY_MEMORY = 200 * 2**20  # bytes
# As memory runs low, a smaller process is heavy too, once it has grown by a share of what is left.
LEAST_GROWTH = 2**24  # bytes
GROWTH_SHARE, SERVER_GROWTH_SHARE = 1 / 32, 1.0
GROWER_KEPT_S = 30.0  # such a process stays a job for this long after it last grew
CALM_S = 2.0  # a heavy job that idles for this long, and is small, is a job no longer
SERVER_CALM_S = 0.5  # the same for a server of any size, whose next request may be urgent


@dataclass
class Member:
    """A process in a governed shell."""

    process: proc.Process
    shell: str
    read_at: float
    first_argv: list[bytes]  # before it could give itself a title
    cpu_before_work: float = 0.0  # its CPU time when its present stretch of work began
    size: int = 0
    size_before_growth: int = 0
    trend: Trend = field(default_factory=Trend)  # its clock is the process's age
    is_in_a_hurry: bool = False
    has_alarm: bool = False
    is_server: bool = False
    is_in_use: bool = False


@dataclass
class Seen:
    """When a heavy job last worked and last grew."""

    worked_at: float
    cpu: float
    grew_at: float
    peak: int


class HeavyJobs:
    def __init__(self, shells: Shells, registry: Registry, room_for: Callable[[int], int]) -> None:
        """`room_for` returns the bytes that the process with a pid could still take."""
        self.shells = shells
        self.registry = registry
        self.room_for = room_for
        self.members: dict[int, Member] = {}
        self.jobs: dict[Job, Seen] = {}
        registry.on_change.append(self._changed)
        registry.on_end.append(self._ended)

    def _changed(self, job: Job) -> None:
        if job.heavy:
            now = time.monotonic()
            self.jobs[job] = Seen(now, job.cpu, now, job.peak_memory)

    def _ended(self, job: Job) -> None:
        self.jobs.pop(job, None)

    def is_much(self, size: int, share: float, pid: int) -> bool:
        return size >= LEAST_GROWTH and size >= share * self.room_for(pid)

    def leave_alone(self, member: Member, job: Job | None) -> None:
        member.is_in_use = True
        if job and not (job.ended_as or job.state is State.HELD):
            self.registry.note_in_use(job)
            self.registry.release(job)

    def review(self, now: float) -> None:
        self._let_go_of_orphans()
        listeners = sockets.Listeners()
        for job, seen in list(self.jobs.items()):
            if job.state is State.RUNNING and not (job.removed or job.ended_as):
                self._review(job, seen, listeners, now)

    def _review(self, job: Job, seen: Seen, listeners: sockets.Listeners, now: float) -> None:
        """Release a job that has calmed down, or has turned out to be a server or to be in use."""
        processes, member = self.registry.processes_of(job), self.members.get(job.pid)
        # A program may work for a while before it opens its window.
        first = next((p for p in processes if p.pid == job.pid), None)
        if member and first and in_use.is_on_desktop(first, proc.ancestors(first)):
            self.leave_alone(member, job)
            return
        is_server = job.origin is Origin.SERVER
        is_runnable = any(process.state in "RD" for process in processes)
        is_at_work = is_runnable or job.cpu - seen.cpu >= HEAVY_CPU_S * 2
        if is_at_work or (job.peak_memory >= HEAVY_MEMORY and not is_server):
            seen.worked_at, seen.cpu = now, job.cpu
        if job.peak_memory > seen.peak:
            seen.grew_at, seen.peak = now, job.peak_memory
        listens = not is_server and any(listeners.include(p.pid) for p in processes)
        if not listens and now - seen.worked_at < (SERVER_CALM_S if is_server else CALM_S):
            return
        share = SERVER_GROWTH_SHARE if is_server or listens else GROWTH_SHARE
        if now - seen.grew_at < GROWER_KEPT_S and self.is_much(job.memory, share, job.pid):
            return
        self.registry.release(job)
        if member and listens:
            member.is_server, member.cpu_before_work = True, member.process.own_cpu

    def _let_go_of_orphans(self) -> None:
        """Release what has outlived its shell. It would be nobody's job, perhaps for days."""
        for job in list(self.jobs):
            is_ours_to_see_out = job.state is State.HELD or job.removed or job.out_of_room
            if self.shells.has_ended(job.shell) and not is_ours_to_see_out:
                self.registry.release(job)
        ended = set(filter(self.shells.has_ended, {each.shell for each in self.members.values()}))
        for pid, member in list(self.members.items()) if ended else ():
            if not member.is_server and member.shell in ended:
                del self.members[pid]
