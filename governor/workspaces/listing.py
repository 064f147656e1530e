"""Listing each workspace's commands: what they use, what we do with them, and which can go."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from msgspec import structs

from governor.core import programs, roles, text
from governor.core.job import Job, State
from governor.core.workspace import Kind, Place, Workspace, is_user
from governor.jobs.job_usage import JobUsage
from governor.linux import proc, users
from governor.linux.polling import Paced
from governor.memory import job_memory
from governor.policy.model import MACHINE
from governor.workspaces import naming, terminals
from governor.workspaces.census import Census, runs_an_agent
from governor.workspaces.commands import Command
from governor.workspaces.views import AGENT, SHARED, CommandView, WorkspaceView

MAX_ARGUMENTS = 400  # characters
CLASSIFIED_PER_TURN = 50  # then the event loop sees to other things
LEFTOVERS_SHARE = 0.005  # of a CPU
IDLE_AFTER_S = 2.0  # a command that sleeps is not read, so its last load would stand


@dataclass(eq=False)
class Member:
    """A command, a job, or a command that is a job."""

    pid: int
    command: Command | None
    job: Job | None
    outer: "Member | None" = None
    is_abandoned: bool = False  # its shell or its agent has ended

    @property
    def either(self) -> Command | Job:
        either = self.command or self.job
        assert either
        return either

    @property
    def place(self) -> Place:
        return self.either.place

    @property
    def role(self) -> roles.Role:
        return self.either.role

    @property
    def is_shell(self) -> bool:
        return self.command is not None and self.command.is_shell

    @cached_property
    def kept(self) -> str:
        """Say why cleaning up must leave it running, if it must."""
        if self.place.protected:
            return "it is protected"
        if (command := self.command) is None:
            return AGENT if self.job and runs_an_agent(self.job) and not self.is_abandoned else ""
        if command.is_shared:
            return SHARED
        if programs.AGENT.fullmatch(command.facts.title) and not self.is_abandoned:
            return AGENT
        if self.role is roles.AT_TERMINAL:  # its terminal may have closed since
            now = proc.find(self.pid)
            return self.role.reason if now and now.terminal else ""
        return "" if self.role.gives_way or self.role is roles.UNREADABLE else self.role.reason

    def is_part_of_outer(self) -> bool:
        """Whether the same line has started both. An agent gives each line a session."""
        outer, place = self.outer, self.place
        if outer is None or outer.place.within != place.within or outer.kept != self.kept:
            return False
        if place.agent and place.agent.pid == outer.pid:
            return False
        if outer.command is None:
            return True
        if outer.role is roles.OWN or (outer.is_shell and outer.role in roles.IN_USE):
            return False
        session = outer.command.facts.process.session
        return self.command is None or self.command.facts.process.session == session


def _in_lines(members: dict[int, Member]) -> dict[Member, list[Member]]:
    """Group members under the first of their line. What a script runs is a line of its own."""
    heads: dict[Member, Member] = {}
    lines = defaultdict(list)
    for member in members.values():
        upwards = [member]
        while upwards[-1] not in heads and upwards[-1].outer and upwards[-1].is_part_of_outer():
            upwards.append(upwards[-1].outer)
        head = heads.get(upwards[-1], upwards[-1])
        for each in reversed(upwards):
            head = heads[each] = heads.get(each) or (each if head.is_shell else head)
        lines[head].append(member)
    return lines


def _as_seen_by_others(view: WorkspaceView) -> WorkspaceView:
    commands = [
        structs.replace(each, argv=[each.program], folder=None, reason="") for each in view.commands
    ]
    return structs.replace(view, name=view.id, folder=None, commands=commands)


class Listing:
    def __init__(self, census: Census, usage: JobUsage, reason: Callable[[Job], str]) -> None:
        """`reason` says why a job waits."""
        self.census, self.usage, self.reason = census, usage, reason
        self.table, self.commands, self.jobs = (
            census.workspaces,
            census.commands,
            census.registry.jobs,
        )
        self.leftovers = Paced(self._add_up_leftovers, LEFTOVERS_SHARE)

    async def refresh(self) -> None:
        """Find out what is otherwise left until a command is heavy."""
        self.census.catch_up()
        stale = [each for each in self.commands if each.classified_at < each.read_at]
        for count, command in enumerate(stale, 1):
            if command.processes and command.pid not in self.jobs:
                command.role, command.classified_at = (
                    roles.classify(command.facts),
                    time.monotonic(),
                )
                self.commands.recount(command)
            if count % CLASSIFIED_PER_TURN == 0:
                await asyncio.sleep(0)

    def lines(self) -> dict[Member, list[Member]]:
        members = {
            each.pid: Member(each.pid, each, None) for each in self.commands if each.place.within
        }
        for pid, job in self.jobs.items():
            members.setdefault(pid, Member(pid, None, None)).job = job
        is_left_over = cache(self.table.is_left_over)
        for member in members.values():
            member.is_abandoned = is_left_over(member.place)
            if member.command:
                above = [member.command.outer.pid] if member.command.outer else []
            else:
                callers = (pid for pid, _ in (member.job.callers if member.job else ()))
                above = [
                    self.commands.by_pid[p].pid if p in self.commands.by_pid else p for p in callers
                ]
            member.outer = next(filter(None, map(members.get, above)), None)
        return _in_lines(members)

    # Figures

    def _use(self, member: Member, now: float) -> tuple[int, float, float]:
        """Return a member's memory, load and idle time, without those of the members inside it."""
        command, job = member.command, member.job
        if job:
            if (last := self.usage.last.get(job)) is None:
                return command.meter.size if command else 0, 0.0, now - job.since
            inside = self.commands.led_by(last.pids) - {command}
            inside = {each for each in inside if each.pid not in self.jobs}
            memory = job.memory - sum(each.meter.size for each in inside)
            load = last.load / -math.expm1(-max(last.ran, 0.1))  # it began as 0
            load -= sum(each.load for each in inside if not each.is_idle)
            return (
                max(memory, 0),
                max(load, 0) * (job.state is State.RUNNING),
                now - last.stirred_at,
            )
        assert command
        memory, idle = command.meter.size, now - command.used_cpu_at
        if command.role is roles.LEFT_OUT:  # nothing else reads it
            quick = job_memory.read_quickly(list(command.processes.values()))
            memory = sum(each.made for each in quick.values()) + job_memory.most_shared(quick)
        return memory, command.load * (idle < IDLE_AFTER_S), idle

    def _processes(self, member: Member) -> Iterable[tuple[int, int]]:
        if member.command:
            return ((each.pid, each.start) for each in member.command.processes.values())
        job = member.job
        assert job
        started = self.usage.processes.of(job) if job.has_run else []
        others = (each for each in started if each.pid not in self.commands.by_pid)
        return [(job.pid, job.start), *((each.pid, each.start) for each in others)]

    def _add_up_leftovers(self) -> Counter[tuple[int, str]]:
        """Return the bytes of each user's leftovers, by pool."""
        now, sizes = time.monotonic(), Counter[tuple[int, str]]()
        places = {each.place for each in (*self.commands, *self.jobs.values())}
        for head, members in (
            self.lines().items() if any(map(self.table.is_left_over, places)) else ()
        ):
            if head.is_abandoned and not head.kept:
                size, uid = sum(self._use(each, now)[0] for each in members), head.either.uid
                sizes.update({(uid, pool): size for pool in (MACHINE, *head.place.within)})
        return sizes

    # Views

    def _treatment(self, head: Member, members: list[Member], jobs: list[Job]) -> tuple[str, str]:
        states = Counter(job.state for job in jobs)
        if waiting := next((job for job in jobs if job.state is not State.RUNNING), None):
            counts = ", ".join(f"{states[state]} {state}" for state in State if states[state])
            return counts if jobs[1:] else waiting.state.value, self.reason(waiting)
        if head.place.protected:
            return "protected", "it is never chosen to pay for memory"
        if jobs[1:]:
            return f"{len(jobs)} running", jobs[0].role.reason
        if jobs:
            is_heavy = jobs[0].heavy
            return "running", "it is heavy, so it gives way" if is_heavy else jobs[0].role.reason
        if not head.role.gives_way:
            return "left alone", head.role.reason
        if any(each.role is roles.SERVER for each in members):
            return (
                "watched",
                "it is a server, and is left alone unless it computes or grows for long",
            )
        return "watched", "it is left alone unless it becomes heavy"

    def view_of(self, head: Member, members: list[Member], now: float) -> CommandView:
        if command := head.command:
            words = command.facts.argv  # npm fills in its title only later
            words = words if words[1:] else naming.named_argv(command.facts.process)
            argv = [each.decode(errors="backslashreplace") for each in words]
            program, start = command.facts.title, command.facts.process.start
            folder = proc.working_directory(head.pid)
        else:
            assert head.job
            argv, program = head.job.argv, head.job.program
            start, folder = head.job.start, head.job.directory
        memory, load, idle = zip(*(self._use(each, now) for each in members), strict=True)
        jobs = sorted((each.job for each in members if each.job), key=lambda job: job.order)
        treatment, reason = self._treatment(head, members, jobs)
        return CommandView(
            id=head.pid,
            program=program,
            argv=text.shortened(argv, MAX_ARGUMENTS),
            folder=folder,
            started=round(proc.epoch_of(start), 2),
            memory=sum(memory),
            load=round(sum(load), 2),
            idle=round(min(idle), 1),
            processes=list(dict.fromkeys(p for each in members for p in self._processes(each))),
            jobs=[job.pid for job in jobs],
            treatment=treatment,
            reason=reason,
            agent=head.place.agent.name if head.place.agent else None,
            is_shell=head.is_shell or head.role is roles.OWN,
            leftover=head.is_abandoned and not head.kept,
            protected=head.place.protected,
            kept=head.kept,
        )

    def rename(self, workspace: Workspace) -> str:
        """Name a workspace after what is in front in it. Returns the name of its terminal."""
        if not (leader := proc.find(workspace.leader, workspace.start)):
            return ""
        front = terminals.front(leader)
        if inner := self.table.by_leader.get((workspace.uid, front.parent)):
            front = front if inner is workspace else leader  # that is a workspace of its own
        command = self.commands.by_pid.get(front.pid)
        is_program = command and not (command.is_shell or command.facts.is_own)
        # In a terminal, the name would change with each command that is typed.
        is_named = (
            command and is_program and (workspace.kind is not Kind.TERMINAL or command.is_agent)
        )
        workspace.agent = command.facts.title if command and is_named else ""
        workspace.directory = proc.working_directory(front.pid) or workspace.directory
        return terminals.name(leader.terminal)

    def workspace_view(self, workspace: Workspace, commands: list[CommandView]) -> WorkspaceView:
        terminal, has_ended = self.rename(workspace), self.table.has_ended(workspace)
        if has_ended and not workspace.agent:
            workspace.agent = next((each.agent for each in commands if each.agent), "")
        return WorkspaceView(
            id=workspace.id,
            name=workspace.title,
            is_named=bool(workspace.name),
            uid=workspace.uid,
            user=users.name(workspace.uid),
            kind=workspace.kind.value,
            terminal=terminal,
            folder=workspace.directory,
            outer=None if is_user(workspace.outer) else workspace.outer or None,
            ended=has_ended,
            memory=sum(each.memory for each in commands),
            load=round(sum(each.load for each in commands), 2),
            max_memory=workspace.budget.memory,
            max_cpus=workspace.budget.cpus,
            weight=workspace.weight,
            held=bool(workspace.held_by),
            commands=sorted(commands, key=lambda each: each.started),
        )

    def everything(self, viewer: int | None, here: str) -> list[WorkspaceView]:
        """`viewer` is None for an admin."""
        now, commands = time.monotonic(), defaultdict(list)
        for head, members in self.lines().items():
            line = self.view_of(head, members, now)
            if line.folder or proc.find(head.pid):
                commands[head.place.workspace].append(line)
            elif head.command:  # a zombie, which nothing has told us of
                self.census.wake_all([head.command])
        views = []
        for workspace in (each for each in self.table.by_id.values() if not is_user(each.id)):
            view = self.workspace_view(workspace, commands[workspace.id])
            view.here = workspace.id == here
            if view.commands or view.is_set or (workspace.start and not view.ended):
                views.append(view if viewer in (None, view.uid) else _as_seen_by_others(view))
        return views
