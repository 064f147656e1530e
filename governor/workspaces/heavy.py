"""Making a job of a command while it uses much CPU or memory, and letting it go afterwards.

A program that a person is using is left alone, and counts as other work. So is a server, except
while it computes for seconds on end, or grows towards the end of memory.

What is done to a job is done to all that it has started. So a command is no job while it has a
program on the desktop below it, as `npm start` may have.
"""

import math
from weakref import WeakKeyDictionary

from governor.core import roles, text
from governor.core.job import Job, Origin, State
from governor.core.workspace import Kind
from governor.jobs.scheduler import Scheduler
from governor.linux import proc
from governor.linux.job_control import SHELLS
from governor.memory import enforcer
from governor.memory.estimates import command_key
from governor.policy.adaptive import CALM_SAMPLE_S
from governor.report.notices import Notices
from governor.workspaces.census import Census, keeps_its_processes
from governor.workspaces.commands import Command

HEAVY_CPU_S = 0.1  # in one stretch of work
SERVER_CPU_S = 2.0  # in one stretch; no request that somebody waits for takes this long
HEAVY_MEMORY = 200 * 2**20  # bytes
# As memory runs low, a smaller command is heavy too, once it has grown by a share of what is left.
LEAST_GROWTH = 2**24  # bytes
GROWTH_SHARE, SERVER_GROWTH_SHARE = 1 / 32, 1.0
WARNING_GROWTH_SHARE = 4.0  # for a program in use, whose owner is only warned
GROWING_S = 30.0  # a command counts as growing for this long after it last grew
CALM_S = 2.0  # a heavy job that idles for this long, and is small, is a job no longer
CALL_S = 0.5  # for a shell to start its command
SERVER_CALM_S = 0.5  # for a server of any size, whose next request may be urgent


def _must_stay(job: Job) -> bool:
    return bool(job.removed or job.ended_as or job.state is State.HELD)


class Heavy:
    def __init__(self, census: Census, scheduler: Scheduler, notices: Notices) -> None:
        self.census, self.scheduler, self.notices = census, scheduler, notices
        self.intake, self.registry = census.intake, census.registry
        self.needed_at: WeakKeyDictionary[Command, float] = WeakKeyDictionary()  # as a job
        self.warned_at_size: WeakKeyDictionary[Command, int] = WeakKeyDictionary()

    def judge(self, command: Command, now: float) -> bool:
        """Act on a reading. Returns whether the command must be read again even if it idles."""
        if job := self.registry.jobs.get(command.pid):
            return self._review(command, job, now)
        self._free_if_on_desktop(command)
        if self._is_held(command):
            if command.is_shell and self._may_be_calling_us(command):
                return True
            self._take(command, Origin.SERVER if command.role is roles.SERVER else Origin.HEAVY)
        elif command.role in roles.IN_USE:
            self._warn_if_it_grows(command)
        elif not command.cost and self._was_big(command):  # this is its first reading
            self._take(command, Origin.BIG)
        elif self._is_heavy(command):
            command.role = roles.classify(command.facts)  # this is slow, so it is left until now
            if self._is_heavy(command):
                self._take(command, Origin.SERVER if command.role is roles.SERVER else Origin.HEAVY)
        # A slow leak takes too little CPU time to wake us.
        return command.meter.size >= LEAST_GROWTH and command.meter.trend.gain(GROWING_S) > 0

    def _free_if_on_desktop(self, command: Command) -> None:
        """Let go the heavy jobs in which a command has opened its window."""
        while (job := self.intake.job_around(command.facts.process)) and job.heavy:
            if _must_stay(job) or not command.facts.is_on_desktop:
                return
            self.registry.release(job)

    def _is_held(self, command: Command) -> bool:
        """A hold leaves out a workspace's own shell and its agent, so that they still answer."""
        workspaces = self.census.workspaces.of(command.place)
        if not any(each.held_by for each in workspaces):
            return False
        is_top = (
            workspaces[0].kind is Kind.SHELL
            and workspaces[0].leader == command.facts.process.parent
        )
        command.role = roles.classify(command.facts)
        return command.role.gives_way and not ((is_top and command.is_shell) or command.must_answer)

    def _may_be_calling_us(self, shell: Command) -> bool:
        """An agent runs its hook through a shell, and would wait for that until the thaw."""
        is_young = proc.age(shell.facts.process.start) < CALL_S and not shell.worked
        return is_young or any(each.facts.is_own for each in shell.inner)

    def _was_big(self, command: Command) -> bool:
        facts, scheduler = command.facts, self.scheduler
        if scheduler.settings.policy != "adaptive" or facts.process.name in SHELLS:
            return False
        key = command_key(command.uid, proc.working_directory(command.pid), facts.argv)
        return scheduler.estimates.is_big(key) and roles.classify(facts) is roles.PLAIN

    def _is_much(self, command: Command, size: int, share: float) -> bool:
        room_for, within = self.scheduler.sensors.room_for, self.census.workspaces.of(command.place)
        return size >= LEAST_GROWTH and size >= share * room_for(command.pid, within)

    def _has_grown_much(self, command: Command) -> bool:
        share = SERVER_GROWTH_SHARE if command.role is roles.SERVER else GROWTH_SHARE
        return self._is_much(command, command.meter.trend.gain(math.inf), share)

    def _is_heavy(self, command: Command) -> bool:
        worked = command.worked + 1e-6
        if command.role is roles.SERVER:
            is_busy = worked >= SERVER_CPU_S
        else:
            is_busy = worked >= HEAVY_CPU_S or command.meter.size >= HEAVY_MEMORY
        has_risen = command.meter.trend.has_risen
        return command.role.gives_way and (is_busy or (has_risen and self._has_grown_much(command)))

    def _warn_if_it_grows(self, command: Command) -> None:
        size, trend = command.meter.size, command.meter.trend
        growth = min(trend.gain(math.inf), size - self.warned_at_size.get(command, 0))
        is_big = trend.has_risen and size >= HEAVY_MEMORY
        if is_big and self._is_much(command, growth, WARNING_GROWTH_SHARE):
            self.warned_at_size[command] = size
            name = f"{command.facts.name} (pid {command.pid})"
            line = enforcer.warning(name, f"It has grown to {text.size(size)}.")
            self.notices.to_owner(command.facts.process, command.uid, line)

    def _take(self, command: Command, origin: Origin) -> None:
        intake, process = self.intake, command.facts.process
        if intake.is_taken(process.pid) or intake.move_around(process):
            return
        if keeps_its_processes(intake.job_around(process)):
            return
        below = (each.pid for each in proc.with_descendants([process], lambda *_: True))
        if any(each.facts.is_on_desktop for each in self.census.commands.led_by(below)):
            self._warn_if_it_grows(command)
            return
        # A build server outlives its shell, and works for the next one.
        shell = self.census.shells.around(process.pid, command.uid, intake.ancestors(process))
        mark = shell.id if shell else command.shell
        if job := intake.unasked(process, command.facts.argv, mark, origin):
            # A server's other children may be terminals or notebooks, so they stay out of the job.
            only = set(command.processes) if origin is Origin.SERVER else None
            intake.take(job, lambda: self._adopt(command, job), only=only)

    def _adopt(self, command: Command, job: Job) -> None:
        """A test's driver may become a job after its browser, and must not then be waited for."""
        inside = list(command.inner)
        for each in inside:
            inside += each.inner
            if (inner := self.registry.jobs.get(each.pid)) and inner.uid == job.uid:
                inner.put_inside(job)

    def _review(self, command: Command, job: Job, now: float) -> bool:
        """Let a job go that has calmed down, or has turned out to be a server or to be in use."""
        if _must_stay(job):
            return False
        role = command.role = roles.classify(command.facts)
        if command.wants_cpu:  # after a long sleep, samples are seconds apart
            self.scheduler.timer.within(CALM_SAMPLE_S)
        if role in roles.IN_USE:
            self.registry.note_in_use(job)
        elif role.gives_way and (
            job.state is not State.RUNNING or self._is_needed(command, job, now)
        ):
            may_change = bool(command.facts.put_off) or not self._stays_for_its_size(command, job)
            return job.state is State.RUNNING and may_change
        self.registry.release(job)
        self.needed_at.pop(command, None)
        command.worked = 0.0
        return True

    def _stays_for_its_size(self, command: Command, job: Job) -> bool:
        """A script with many small commands in it does not, since reading those is slow."""
        parts = command.meter.parts
        own = [parts[pid].size for pid in command.processes if pid in parts]
        is_one_program, is_big = len(own) == len(parts), sum(own) >= HEAVY_MEMORY
        was_big = job.peak_memory >= HEAVY_MEMORY and (is_one_program or is_big)
        return was_big and command.role is not roles.SERVER

    def _is_needed(self, command: Command, job: Job, now: float) -> bool:
        is_server = command.role is roles.SERVER
        if command.meter.trend.gain(GROWING_S) > 0 and self._has_grown_much(command):
            return True
        if is_server and job.role is not roles.SERVER:
            return False
        is_awake = command.wants_cpu or job in self.scheduler.policy.activity.awake
        if is_awake or self._stays_for_its_size(command, job):
            self.needed_at[command] = now
        idle_for = now - self.needed_at.setdefault(command, now)
        return idle_for < (SERVER_CALM_S if is_server else CALM_S)
