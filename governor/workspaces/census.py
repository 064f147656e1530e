"""Keeping the table of commands up to date, at a cost that does not grow with those that sleep."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from governor.core import programs, roles
from governor.core.job import Job, State
from governor.core.workspace import Place
from governor.jobs.intake import Intake
from governor.jobs.registry import Observer, Registry
from governor.linux import cpu_alarms, proc, tty
from governor.linux.job_control import SHELLS
from governor.linux.new_processes import NewProcesses
from governor.linux.polling import Paced
from governor.linux.timer import Timer
from governor.workspaces import environments, facts, relatives
from governor.workspaces.commands import Command
from governor.workspaces.records import Records, Remembered
from governor.workspaces.shells import Shells

SOONEST_S, LATEST_S = 0.04, 0.5  # between two readings of a command; it grows with its age
READING_SHARE = 0.02  # of a CPU, for each command
FAST_GROWTH = 2**25  # bytes a second; such a command is read again as soon as can be
WORKING_ABOVE = 0.5  # CPUs, for a command that is not seen to want one
YOUNG_S = 1.0
SWEEP_SHARE = 0.0005  # of a CPU, for finding the sleepers that have ended
ZOMBIE_SIZE = 2**24  # bytes; it does no harm to count a smaller command until it is reaped
MAX_PARTS = 1000  # processes of one job that are looked at again when it ends
FEW = 4  # so many idle commands are nothing but what a script has started


def keeps_its_processes(job: Job | None) -> bool:
    """Whether all that a job starts is part of it. The commands of an agent in use are not."""
    if job is None or job.heavy:
        return False
    main = None if job.role is roles.BUILD_STEP else proc.find(job.pid, job.start)
    return not (main and tty.is_attended(main))


def runs_an_agent(job: Job) -> bool:
    """Whether someone has made a job of an agent, as with `governor run`."""
    if job.heavy or job.batch or not job.has_run:
        return False
    return bool(programs.AGENT.fullmatch(job.program)) or not keeps_its_processes(job)


class Census(Observer):
    def __init__(
        self, records: Records, shells: Shells, intake: Intake, registry: Registry
    ) -> None:
        self.records, self.shells, self.intake, self.registry = records, shells, intake, registry
        self.workspaces, self.commands = records.workspaces, records.workspaces.commands
        self.parts: defaultdict[Job, deque[int]] = defaultdict(lambda: deque(maxlen=MAX_PARTS))
        self.reader = NewProcesses()
        self.timer = Timer(self._look)
        self.alarms = cpu_alarms.CpuAlarms()
        self.new: list[int] = []  # most end before the next look, and so cost nothing
        self.due: dict[Command, float] = {}  # the commands that are awake
        self.sweep = Paced(self._sweep, SWEEP_SHARE)
        # It is told of each reading, and returns whether it needs more even if the command idles.
        self.judge: Callable[[Command, float], bool] = lambda command, now: False
        asyncio.get_running_loop().add_signal_handler(cpu_alarms.SIGNAL, self._wake_rung, True)

    def hear(self, pids: Iterable[int]) -> None:
        """Take note that programs have started. A server may be about to wipe its environment."""
        for pid in pids if self.shells else ():
            environments.note(pid)
            self._wake(self.commands.by_pid.get(pid))
        self.stir()

    def catch_up(self) -> None:
        """Bring the table up to date now, as for a listing or when a shell ends."""
        now = time.monotonic()
        self._sweep()
        self.due = dict.fromkeys(self.due, now)
        self.new += self.reader.find(now, pause=0)
        self._look()
        self.stir()

    def wake_all(self, commands: Iterable[Command]) -> None:
        for command in commands:
            self._wake(command)

    def _sweep(self) -> None:
        """Notice the sleepers that have ended. The kernel sends no signal for those."""
        self._wake_rung()
        for command in self.commands:  # a zombie's alarm is still set
            matters = command.counted > ZOMBIE_SIZE or self.shells.has_ended(command.shell)
            if matters and not proc.find(command.pid):
                self._wake(command)

    def changed(self, job: Job) -> None:
        for command in self.commands.led_by([job.pid]):
            self.commands.recount(command, is_job=True)  # also at its end, until it is read again
        self._wake(self.commands.by_pid.get(job.pid))

    def ended(self, job: Job) -> None:
        """What a job leaves running are commands from now on, in the job's place."""
        self.changed(job)
        for process in filter(None, map(proc.find, self.parts.pop(job, ()))):
            opted_out = bool(facts.opts_out(process.pid))
            known = Remembered(process.pid, process.start, job.shell, opted_out, job.place)
            self.records.unmet[process.pid] = known
            self.new.append(process.pid)
            self.stir()

    def stir(self) -> None:
        self.timer.within(SOONEST_S)

    def _wake(self, command: Command | None) -> None:
        if command and command.processes:
            soonest = command.read_at + max(SOONEST_S, command.cost / READING_SHARE)
            self.due[command] = min(self.due.get(command, math.inf), soonest)
            self.stir()

    def _wake_rung(self, only_one: bool = False) -> None:
        for pid in self.alarms.take_rung():
            self._wake(self.commands.by_pid.get(pid))
            if only_one and proc.find(pid):  # one that has ended sent no signal
                return

    def _look(self) -> None:
        now, had_leftovers = time.monotonic(), self.shells.has_leftovers
        heavy_jobs = (job for job in self.registry.jobs.values() if job.heavy)
        has_work = self.shells or self.commands.by_pid or self.records.unmet or any(heavy_jobs)
        if not (self.registry.is_open and has_work):
            return
        due, self.new = self.new, []
        for pid in due:
            self._meet(pid, now)
        self.new += self.reader.find(now)
        self.sweep()
        for command in [each for each, due in self.due.items() if due <= now + SOONEST_S / 10]:
            self._visit(command, now)
        if self.new:
            self.stir()
        if self.due:
            self.timer.within(max(min(self.due.values()) - now, SOONEST_S))
        if self.shells.has_leftovers:  # nothing else would tell us that the last one has ended
            self.timer.within(max(self.sweep.due - now, 2 * LATEST_S))
        elif had_leftovers:
            self.shells.note_change()

    # Arriving

    def _meet(self, pid: int, now: float, before: Command | None = None) -> None:
        """Put a process into a command. It may have been in one `before`."""
        job = self.registry.jobs.get(pid)
        if (job and not job.heavy) or not (process := proc.find(pid)):
            return
        has_no_program = not process.image and proc.is_in_exec(process)
        if has_no_program or self.intake.is_about_to_be_adopted(process):
            self.new.append(pid)
            return
        if known := self.commands.by_pid.get(pid):
            if known.processes[pid].start == process.start:
                return
            self._visit(known, now)  # its pid has been used again
        parent = self.commands.by_pid.get(process.parent)
        if parent and not job and self._works_for(parent, process):
            self.commands.join(process, parent)
            self._wake(parent)
        elif str(pid) not in self.shells.open and (who := proc.credentials(pid)):
            self._begin(process, who, parent, before or parent, now)

    def _works_for(self, parent: Command, process: proc.Process) -> bool:
        """The workers of a program in use are commands, and so is one that has its own LOAD=off."""
        if parent.facts.opted_out:
            return relatives.is_worker(process)
        is_open = parent.role.gives_way or parent.role is roles.UNREADABLE
        return is_open and relatives.is_worker(process) and not self._has_opted_out(process, None)

    def _begin(
        self,
        process: proc.Process,
        who: proc.Credentials,
        outer: Command | None,
        source: Command | None,
        now: float,
    ) -> None:
        """Make a new command. What it cannot show itself, it inherits from its `source`."""
        pid, job = process.pid, self.registry.jobs.get(process.pid)
        around = None if job else self.intake.job_around(process)
        if around and keeps_its_processes(around):
            if around.shell or around.batch:
                self.parts[around].append(pid)
            return
        if not self.intake.may_take(process, who):
            return
        earlier, ancestors = self.records.take(process), self.intake.ancestors(process)
        opted_out = earlier.opted_out if earlier else self._has_opted_out(process, source)
        opted_out = bool(opted_out) if job else opted_out  # an earlier daemon has seen it in time
        shell: str | None = job.shell if job else earlier.shell if earlier else None
        if shell is None and (found := self.shells.around(pid, who.effective, ancestors)):
            shell = found.id
        elif shell is None and source and process.is_fork and facts.opts_out(pid) is None:
            shell = source.shell  # a server has detached
        if shell is None and not opted_out:  # else its children may yet wipe their LOAD=off
            self.new += [pid] if proc.is_in_exec(process) else []
            return
        if source and not outer:
            outer = source if source.processes else source.outer
        known = facts.Facts(process, opted_out, self.intake.is_exempt)
        if known.name.startswith("governor."):  # a helper of ours, which may outlive every shell
            return
        age = proc.age(process.start)
        meter = self.commands.meter_of(pid, process.start, grew_unseen=age > YOUNG_S)
        place = Place() if shell is None else self._place(process, who, earlier, source)
        shell = shell if shell and not opted_out else ""
        read_at = now - min(age, YOUNG_S)
        command = Command(
            known, who.effective, shell, place, outer, meter, read_at, used_cpu_at=now
        )
        if opted_out:
            command.role = roles.LEFT_OUT
        elif job:
            command.role = job.role
        self.commands.add(command)
        command.processes[pid] = process._replace(own_cpu=0.0) if age < YOUNG_S else process
        self.due[command] = now

    def _place(
        self,
        process: proc.Process,
        who: proc.Credentials,
        earlier: Remembered | None,
        source: Command | None,
    ) -> Place:
        if earlier and (self.workspaces.of(earlier.place) or not earlier.place.within):
            return earlier.place
        inherited = None
        if source:
            inherited = source.place if source.pid == process.pid else source.passed_on()
        return self.workspaces.place(process, who, self.intake.ancestors(process), inherited)

    def _has_opted_out(self, process: proc.Process, source: Command | None) -> bool | None:
        """Return None if it has wiped its environment, and we have come too late to see that."""
        if (opted_out := facts.opts_out(process.pid)) is not None:
            return opted_out
        if not process.is_fork and len(proc.environment(process.pid)) > 1:  # else it is only empty
            return None
        return source.facts.opted_out if source else False

    # Reading

    def _visit(self, command: Command, now: float) -> None:
        began, job = time.thread_time(), self.registry.jobs.get(command.pid)
        self.due.pop(command, None)
        before, was_idle = dict(command.processes), command.is_idle
        if command.outer:
            command.outer.inner_has_changed = True
        if not (before and self._regroup(command, now)):
            return
        self._note_work(command, before, now)
        if command.facts.is_at_terminal and command.role.gives_way:
            command.role = roles.classify(command.facts)
        self._note_size(command, job, now)
        command.read_at = now
        is_wanted = self.judge(command, now)
        self.commands.recount(command, is_job=job is not None)
        has_grown = any(each.rss > before[pid].rss for pid, each in command.processes.items())
        is_frozen = job is not None and job.state is not State.RUNNING
        command.is_idle = not (command.worked or command.wants_cpu or has_grown or is_frozen)
        if command.is_idle and not was_idle and command.outer:
            self._wake(command.outer)
        command.cost, age = time.thread_time() - began, proc.age(command.facts.process.start)
        may_sleep = command.is_idle and not (is_wanted or command.meter.gauge.is_unsure)
        if not (may_sleep and age > YOUNG_S and all(map(self.alarms.set, command.processes))):
            is_urgent = not job and command.meter.trend.rate > FAST_GROWTH
            pause = SOONEST_S if is_urgent else min(max(age / 8, SOONEST_S), LATEST_S)
            self.due[command] = now + max(pause, command.cost / READING_SHARE)

    def _regroup(self, command: Command, now: float) -> bool:
        """Read a command's processes, and place anew each that is no longer its worker.

        Returns whether the command still exists. After an exec, its process begins a new one.
        """
        first, job = command.facts.process, self.registry.jobs.get(command.pid)
        strays = []
        for pid, old in list(command.processes.items()):
            new = proc.find(pid, old.start)
            is_worker = new and new.parent in command.processes and command.role not in roles.IN_USE
            if new and new.image == old.image and (pid == first.pid or is_worker):
                command.processes[pid] = new
            else:
                self.commands.leave(pid)
                strays += [pid] if new else []
        exists = first.pid in command.processes and not (job and not job.heavy)
        if exists:
            command.facts.process = command.processes[first.pid]
        else:
            strays += command.processes
            self.commands.remove(command)
            self._wake(command.outer if command.outer and command.outer.meter.left_behind else None)
        for pid in strays:
            self._meet(pid, now, command)
            if (heir := self.commands.by_pid.get(pid)) and heir.pid == pid == first.pid:
                heir.processes[pid] = heir.facts.process  # the work so far was another program's
        return exists

    def _note_work(self, command: Command, before: dict[int, proc.Process], now: float) -> None:
        """A server's workers each serve a request, so only its own work counts."""
        is_server, elapsed = command.role is roles.SERVER, now - command.read_at
        processes = [command.facts.process] if is_server else command.processes.values()
        used, wants_cpu = 0.0, False
        for process in processes:
            own = process.own_cpu - before[process.pid].own_cpu
            may_run = own or command.wants_cpu  # else its threads need not be read
            wants_cpu = wants_cpu or "R" in (
                proc.thread_states(process) if may_run else process.state
            )
            used += own
        has_waited = command.wants_cpu and wants_cpu and elapsed < 2 * LATEST_S
        is_at_work = has_waited or used >= WORKING_ABOVE * elapsed
        command.worked, command.wants_cpu = command.worked + used if is_at_work else 0.0, wants_cpu
        used = sum(each.own_cpu - before[pid].own_cpu for pid, each in command.processes.items())
        command.load = proc.smoothed_load(command.load, used, elapsed)
        command.used_cpu_at = now if used else command.used_cpu_at

    def _note_size(self, command: Command, job: Job | None, now: float) -> None:
        """A script that leaves ever more commands behind it grows by those. An agent does not."""
        meter, first = command.meter, command.facts.process
        is_agent = str(first.parent) in self.shells.open and first.name not in SHELLS
        if command.role is not roles.PLAIN or is_agent:
            meter.left_behind = 0
        elif command.inner_has_changed or job:
            sizes = (c.meter.trend.size for c in command.idle_inner() if c.pid not in meter.parts)
            meter.left_behind, command.inner_has_changed = sum(sorted(sizes)[:-FEW]), bool(job)
        if not job:  # the sensors read a job
            processes = [] if command.role is roles.LEFT_OUT else list(command.processes.values())
            meter.read(processes, now - command.read_at, math.inf)
