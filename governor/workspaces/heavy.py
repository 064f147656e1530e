"""Making a job of whatever uses much CPU or memory in a governed shell.

A program that a person is using is left alone, and counts as other work. So is a server, except
while it computes for seconds on end, or grows towards the end of memory.
"""

import asyncio
import time
from collections.abc import Iterator

from governor.core import programs, text
from governor.core.job import Job, Origin
from governor.core.trend import Trend
from governor.jobs.intake import Intake
from governor.linux import cpu_alarms, job_control, proc, sockets, tty
from governor.linux.process_table import ProcessTable, Reader
from governor.linux.timer import Timer
from governor.memory import enforcer, estimates, job_memory
from governor.report.notices import Notices
from governor.shim import program
from governor.workspaces import commands, in_use, naming
from governor.workspaces.heavy_jobs import (
    GROWTH_SHARE,
    HEAVY_CPU_S,
    HEAVY_MEMORY,
    LEAST_GROWTH,
    SERVER_GROWTH_SHARE,
    HeavyJobs,
    Member,
)

SERVER_CPU_S = 2.0  # the same for a server; no request that somebody waits for takes this long
WARNING_GROWTH_SHARE = 4.0  # for a program in use, whose owner is only warned
WORKING_ABOVE = 0.5  # CPUs, for a process whose first thread sleeps
SOONEST_S = 0.04  # between two looks at a process; it grows with the process's age
LATEST_S = 0.5
FAST_GROWTH = 2**26  # bytes a second; such a process is looked at again as soon as can be
YOUNG_S = 1.0
SWEEP_S = 10.0  # between two searches for missed and ended processes, while anything happens


def _is_at_a_terminal(process: proc.Process) -> bool:
    return job_control.is_interactive_shell(process) or tty.is_attended(process)


def _keeps_its_processes(job: Job | None) -> bool:
    """Whether all that a job starts is part of it. The commands of an agent in use are not."""
    if job is None or job.heavy:
        return False
    main = None if programs.is_build_step(job.program) else proc.find(job.pid, job.start)
    return not (main and tty.is_attended(main))


class HeavyFinder:
    def __init__(
        self, intake: Intake, heavy: HeavyJobs, table: ProcessTable, notices: Notices
    ) -> None:
        self.intake = intake
        self.heavy = heavy
        self.shells, self.registry = heavy.shells, heavy.registry
        self.members, self.jobs = heavy.members, heavy.jobs
        self.notices = notices
        self.timer = Timer(self._look)
        self.active = False
        self.reader = Reader(table)
        self.alarms = cpu_alarms.CpuAlarms()
        self.new: list[int] = []  # most end before the next look, and so cost nothing
        self.swept_at = self.reviewed_at = 0.0
        asyncio.get_running_loop().add_signal_handler(cpu_alarms.SIGNAL, self._wake_members)
        self.registry.on_change.append(lambda job: self.stir() if job.heavy else None)

    def start(self) -> None:
        self.active = True
        self.stir()  # an earlier daemon may have left heavy jobs

    def stir(self) -> None:
        """Look again soon, since a program has started."""
        if self._has_work():
            self.timer.within(SOONEST_S)

    def governed(self) -> Iterator[proc.Process]:
        """Yield the processes that are, or may become, heavy jobs."""
        return (member.process for member in self.members.values() if not member.is_in_use)

    def trend_of(self, pid: int) -> Trend | None:
        return self.members[pid].trend if pid in self.members else None

    def _has_work(self) -> bool:
        return self.active and bool(self.shells or self.jobs)

    def _wake_members(self) -> None:
        """Wake only jobs and what has worked or ended, since a desktop has hundreds that sleep."""
        for pid in [*self.alarms.take_rung(), *(job.pid for job in self.jobs)]:
            if member := self.members.get(pid):
                member.has_alarm, member.is_in_a_hurry = False, True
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
            self.heavy.review(now)
        if self.new:
            pauses.append(SOONEST_S)
        if self.jobs:
            pauses.append(LATEST_S)
        if pause := min(filter(None, pauses), default=None):
            self.timer.within(pause)

    def _meet(self, pid: int, now: float) -> None:
        job = self.registry.jobs.get(pid)
        if (job and not job.heavy) or not (process := proc.find(pid)):
            return
        outer = self.intake.job_around(process)
        if _keeps_its_processes(outer) or str(pid) in self.shells.open:
            return
        who = proc.credentials(pid)
        if who and self.intake.may_take(process, who):
            ancestors = self.intake.ancestors(process)
            if shell := self.shells.around(pid, who.effective, ancestors):
                at_birth, age = process._replace(own_cpu=0.0, state="R"), proc.age(process.start)
                member = Member(at_birth, shell.id, now - age, naming.named_argv(process))
                member.is_server = job is not None and job.origin is Origin.SERVER
                if age > YOUNG_S:
                    member.size = member.size_before_growth = job_memory.held_by(pid)
                    member.trend = Trend(member.size, age)
                self.members[pid] = member

    def _visit(self, member: Member, now: float) -> float | None:
        """Look at a process if that is due. Returns the pause until the next look, if any."""
        before = member.process
        age = proc.age(before.start)
        pause = min(max(age / 8, SOONEST_S), LATEST_S)
        soonest = SOONEST_S if member.is_in_a_hurry else pause
        if now - member.read_at < soonest * 0.9:
            return soonest
        process = proc.find(before.pid, before.start)
        job = self.registry.jobs.get(before.pid)
        if process is None or (job and not job.heavy):
            del self.members[before.pid]
            return None
        if process.image != before.image:  # the work so far was another program's
            member.first_argv, member.cpu_before_work = naming.named_argv(process), process.own_cpu
        if not member.is_in_use and _is_at_a_terminal(process):
            self.heavy.leave_alone(member, job)
        used, elapsed = process.own_cpu - before.own_cpu, now - member.read_at
        member.process, member.read_at = process, now
        wants_cpu = before.state == process.state == "R" and elapsed < 2 * LATEST_S
        if not (wants_cpu or used >= WORKING_ABOVE * elapsed):
            member.cpu_before_work = process.own_cpu
        growth = 0
        if process.rss >= LEAST_GROWTH and (used or process.rss != before.rss or not member.size):
            growth = job_memory.held_by(process.pid) - member.size
            member.size += growth
            member.size_before_growth = min(member.size_before_growth, member.size)
        member.trend.note(member.size, age)
        member.is_in_a_hurry = not job and (growth > FAST_GROWTH * elapsed or growth > LEAST_GROWTH)
        if member.is_in_use:
            self._warn_if_it_grows(member, growth)
        elif not job and self._is_heavy(member, growth):
            self._take(member)
        # CPU time is counted in ticks, and a process can grow by tens of megabytes within one.
        is_asleep = not used and process.rss <= before.rss and process.state != "R"
        if is_asleep and age > YOUNG_S:
            member.has_alarm = self.alarms.set(process.pid)
        return None if member.has_alarm else SOONEST_S if member.is_in_a_hurry else pause

    def _has_grown(self, member: Member, share: float) -> bool:
        return self.heavy.is_much(
            member.size - member.size_before_growth, share, member.process.pid
        )

    def _is_heavy(self, member: Member, growth: int) -> bool:
        worked = member.process.own_cpu - member.cpu_before_work + 1e-6
        if member.is_server:
            is_busy, share = worked >= SERVER_CPU_S, SERVER_GROWTH_SHARE
        else:
            is_busy, share = worked >= HEAVY_CPU_S or member.size >= HEAVY_MEMORY, GROWTH_SHARE
        return is_busy or (growth > 0 and self._has_grown(member, share))

    def _warn_if_it_grows(self, member: Member, growth: int) -> None:
        process, is_big = member.process, member.size >= HEAVY_MEMORY
        if growth > 0 and is_big and self._has_grown(member, WARNING_GROWTH_SHARE):
            member.size_before_growth = member.size
            name = f"{programs.name_of(naming.named_argv(process))} (pid {process.pid})"
            cause = f"It has grown to {text.size(member.size)}."
            if who := proc.credentials(process.pid):
                self.notices.to_owner(process, who.effective, enforcer.warning(name, cause))

    def _may_lead(self, pid: int) -> bool:
        """Whether a process can be a job together with its workers."""
        member = self.members.get(pid)
        return member is not None and not (member.is_server or member.is_in_use)

    def _take(self, member: Member) -> None:
        """Make a job of a process or, if it is a worker, of the program that it works for."""
        if not member.is_server:
            member = self.members[commands.driver_of(member.process, self._may_lead).pid]
        process, who = member.process, proc.credentials(member.process.pid)
        if not who or self.intake.is_taken(process.pid) or not self.intake.may_take(process, who):
            return
        argv, outer = naming.named_argv(process), self.intake.job_around(process)
        if programs.name_of(argv) in programs.OWN or program.is_shim(process.pid):
            return  # on a slow machine these are heavy too, and a shim has yet to ask
        if process.terminal and job_control.may_become_interactive_shell(argv):
            return  # so are these
        if _keeps_its_processes(outer) or self.intake.move_around(process):
            return
        if outer and outer.origin is not Origin.SERVER and commands.is_helper(process, argv, outer):
            return
        if in_use.is_on_desktop(process, self.intake.ancestors(process)):
            member.is_in_use = True
            return
        if not member.is_server and sockets.Listeners().include(process.pid):
            member.is_server = True
            return
        # A build server outlives its shell, and works for the next one.
        shell = self.shells.around(process.pid, who.effective, self.intake.ancestors(process))
        if shell is None:
            return
        origin = Origin.SERVER if member.is_server else Origin.HEAVY
        if not (job := self.intake.unasked(process, who, argv, shell.id, origin)):
            del self.members[process.pid]
            return
        job.command = estimates.command_key(job.uid, job.directory, member.first_argv)
        self.intake.take(job, lambda: self.active, then=lambda _: None)
