"""Making a job of whatever uses much CPU or memory in a governed shell.

A program that a person is using is left alone, and counts as other work. So is a server, except
while it computes for seconds on end. It then gives way like a job, but is never frozen.
"""

import asyncio
import time
from dataclasses import dataclass

from governor.core import programs
from governor.core.job import Job, Origin, State
from governor.jobs.registry import Registry
from governor.kernel import cpu_alarms, in_use, job_memory, proc, sockets, terminal
from governor.kernel.process_table import ProcessTable, Reader
from governor.kernel.timer import Timer
from governor.server import naming
from governor.server.intake import Intake
from governor.server.shells import Shells
from governor.shim import program, protocol

HEAVY_CPU_S = 0.1  # in one stretch of work
SERVER_CPU_S = 2.0  # the same for a server; no request that somebody waits for takes this long
HEAVY_MEMORY = 200 * 2**20  # bytes
WORKING_ABOVE = 0.5  # CPUs, for a process whose first thread sleeps
SOONEST_S = 0.04  # between two looks at a process; it grows with the process's age
LATEST_S = 0.5
YOUNG_S = 1.0
CALM_S = 2.0  # a heavy job that idles for this long, and is small, is a job no longer
SERVER_CALM_S = 0.5  # the same for a server of any size, whose next request may be urgent
SWEEP_S = 10.0  # between two searches for missed and ended processes, while anything happens


@dataclass
class Member:
    """A process in a governed shell."""

    process: proc.Process
    shell: str
    read_at: float
    cpu_before_work: float = 0.0  # its CPU time when its present stretch of work began
    has_alarm: bool = False
    is_server: bool = False


def _is_big(process: proc.Process) -> bool:
    return process.rss >= HEAVY_MEMORY and job_memory.resident(process.pid) >= HEAVY_MEMORY


class HeavyFinder:
    def __init__(
        self, intake: Intake, shells: Shells, registry: Registry, table: ProcessTable
    ) -> None:
        self.intake = intake
        self.shells = shells
        self.registry = registry
        self.timer = Timer(self._look)
        self.active = False
        self.reader = Reader(table)
        self.alarms = cpu_alarms.CpuAlarms()
        self.new: list[int] = []  # most end before the next look, and so cost nothing
        self.members: dict[int, Member] = {}
        self.jobs: dict[Job, tuple[float, float]] = {}  # when each last worked, and its CPU time
        self.swept_at = self.reviewed_at = 0.0
        asyncio.get_running_loop().add_signal_handler(cpu_alarms.SIGNAL, self._wake_members)
        registry.on_change.append(self._changed)
        registry.on_end.append(self._ended)

    def start(self) -> None:
        self.active = True
        self.stir()  # an earlier daemon may have left heavy jobs

    def stir(self) -> None:
        """Look again soon, since a program has started."""
        if self._has_work():
            self.timer.within(SOONEST_S)

    def _has_work(self) -> bool:
        return self.active and bool(self.shells or self.jobs)

    def _changed(self, job: Job) -> None:
        if job.heavy:
            self.jobs[job] = time.monotonic(), job.cpu
            self.stir()

    def _ended(self, job: Job) -> None:
        self.jobs.pop(job, None)

    def _wake_members(self) -> None:
        """Wake only jobs and what has worked or ended, since a desktop has hundreds that sleep."""
        for pid in [*self.alarms.take_rung(), *(job.pid for job in self.jobs)]:
            if member := self.members.get(pid):
                member.has_alarm = False
        self.stir()

    def _look(self) -> None:
        now = time.monotonic()
        if not self._has_work():
            return
        for pid in self.new:
            self._meet(pid, now)
        self.new = self.reader.new(now, SWEEP_S)
        if now - self.swept_at > SWEEP_S:
            self.swept_at = now
            self._wake_members()
        pauses = [self._visit(m, now) for m in list(self.members.values()) if not m.has_alarm]
        if now - self.reviewed_at >= LATEST_S:
            self.reviewed_at = now
            self._review_jobs(now)
        if self.new:
            pauses.append(SOONEST_S)
        if self.jobs:
            pauses.append(LATEST_S)
        if pause := min(filter(None, pauses), default=None):
            self.timer.within(pause)

    def _meet(self, pid: int, now: float) -> None:
        if self.intake.is_taken(pid) or not (process := proc.find(pid)):
            return
        outer = self.intake.job_around(process)
        if (outer and not outer.heavy) or str(pid) in self.shells.open:
            return
        who = proc.credentials(pid)
        if who and self.intake.may_take(process, who):
            ancestors = self.intake.ancestors(process)
            if shell := self.shells.around(pid, who.effective, ancestors):
                at_birth = process._replace(own_cpu=0.0, state="R")
                self.members[pid] = Member(at_birth, shell.id, now - proc.age(process.start))

    def _visit(self, member: Member, now: float) -> float | None:
        """Look at a process if that is due. Returns the pause until the next look, if any."""
        before = member.process
        age = proc.age(before.start)
        pause = min(max(age / 8, SOONEST_S), LATEST_S)
        if now - member.read_at < pause * 0.9:
            return pause
        process = proc.find(before.pid, before.start)
        job = self.registry.jobs.get(before.pid)
        if process is None or (job and not job.heavy) or terminal.is_attended(process):
            if process and job and job.heavy:
                self._release(job)
            del self.members[before.pid]
            return None
        used, elapsed = process.own_cpu - before.own_cpu, now - member.read_at
        member.process, member.read_at = process, now
        wants_cpu = before.state == process.state == "R" and elapsed < 2 * LATEST_S
        if not (wants_cpu or used >= WORKING_ABOVE * elapsed):
            member.cpu_before_work = process.own_cpu
        worked = process.own_cpu - member.cpu_before_work + 1e-6
        if member.is_server:
            is_heavy = worked >= SERVER_CPU_S
        else:
            is_heavy = worked >= HEAVY_CPU_S or _is_big(process)
        if is_heavy and not job:
            self._take(member)
        # CPU time is counted in ticks, and a process can grow by tens of megabytes within one.
        is_asleep = not used and process.rss <= before.rss and process.state != "R"
        if is_asleep and age > YOUNG_S:
            member.has_alarm = self.alarms.set(process.pid)
        return None if member.has_alarm else pause

    def _take(self, member: Member) -> None:
        process, who = member.process, proc.credentials(member.process.pid)
        if not who or self.intake.is_taken(process.pid) or not self.intake.may_take(process, who):
            return
        argv, outer = naming.named_argv(process), self.intake.job_around(process)
        if programs.name_of(argv) in programs.OWN or program.is_shim(process.pid):
            return  # on a slow machine these are heavy too, and a shim has yet to ask
        if outer and (not outer.heavy or outer.program == programs.name_of(argv)):
            return  # it is part of that job
        if self.intake.move_around(process):
            return
        if in_use.is_on_desktop(process, self.intake.ancestors(process)):
            del self.members[process.pid]
            return
        if not member.is_server and sockets.Listeners().include(process.pid):
            member.is_server = True
            return
        # A build server outlives its shell, and works for the next one.
        shell = self.shells.around(process.pid, who.effective, self.intake.ancestors(process))
        if shell is None:
            return
        request = protocol.Request(argv, shell.id.encode(), False, False)
        job = self.intake.describe(process, who, request, Origin.HEAVY)
        if job.terms.exempt:
            del self.members[process.pid]
            return
        self.intake.take(job, lambda: self.active, then=lambda _: None, is_server=member.is_server)

    def _review_jobs(self, now: float) -> None:
        self._let_go_of_orphans()
        listeners = sockets.Listeners()
        for job, (worked_at, cpu) in list(self.jobs.items()):
            if job.state is State.HELD or job.removed:
                continue
            processes, member = self.registry.processes_of(job), self.members.get(job.pid)
            is_server = member is not None and member.is_server
            is_at_work = job.cpu - cpu >= HEAVY_CPU_S * 2 or any(p.state in "RD" for p in processes)
            is_big = job.peak_memory >= HEAVY_MEMORY and not is_server
            if is_at_work or is_big or job.state is not State.RUNNING:
                self.jobs[job] = (worked_at := now), job.cpu
            listening = [p.pid for p in processes if not is_server and listeners.include(p.pid)]
            is_calm = now - worked_at >= (SERVER_CALM_S if is_server else CALM_S)
            # A program may work for a while before it opens its window.
            first = next((p for p in processes if p.pid == job.pid), None)
            has_window = first and in_use.is_on_desktop(first, self.intake.ancestors(first))
            if listening or is_calm or has_window:
                self._release(job)
            if listening and member:
                member.is_server, member.cpu_before_work = True, member.process.own_cpu

    def _let_go_of_orphans(self) -> None:
        """Release what has outlived its shell. It would be nobody's job, perhaps for days."""
        for job in list(self.jobs):
            if self.shells.has_ended(job.shell) and job.state is not State.HELD and not job.removed:
                self._release(job)
        for pid, member in list(self.members.items()):
            if not member.is_server and self.shells.has_ended(member.shell):
                del self.members[pid]

    def _release(self, job: Job) -> None:
        for process in self.registry.processes_of(job):
            job_memory.withdraw_from_oom_killer(process.pid, job.oom_score_before)
        self.registry.release(job)
