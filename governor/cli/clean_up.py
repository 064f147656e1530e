"""Ending leftovers, or a workspace's commands, with the caller's own rights."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from governor.api import api
from governor.api.api import Request
from governor.cli import workspaces
from governor.core import programs, roles, text
from governor.core.errors import Problem
from governor.core.workspace import Kind
from governor.linux import proc, sockets
from governor.linux.endings import OVER_WITHIN_S, Ending
from governor.linux.polling import until
from governor.workspaces.views import SHARED, CommandView, WorkspaceView


def _pids(commands: list[CommandView]) -> set[int]:
    return {pid for command in commands for pid, _ in command.processes}


class Needs:
    """What the programs that stay need of the others."""

    def __init__(self) -> None:
        self.listeners = sockets.Listeners()
        self.users: set[int] = set()  # the pids whose connections count
        self.ancestors: set[int] = set()
        self.pipes: set[tuple[str, bool]] = set()  # each, and whether its other end is the reader
        self.sockets_of = cache(sockets.of)

    def add_user(self, command: CommandView) -> None:
        # A browser's tab or an editor's connection is no sign that anyone still needs a server.
        if command.kept != roles.ON_DESKTOP.reason:
            self.users |= _pids([command])

    def add_kept(self, command: CommandView) -> None:
        """Its script's traps, or the end of its pipeline, could take it along."""
        self.add_user(command)
        if (first := proc.find(command.id)) and not (command.is_shell or command.kept == SHARED):
            self.ancestors |= {each.pid for each in proc.ancestors(first)}
            self.pipes |= {(pipe, not reads) for pipe, reads in _pipes(command)}

    def of(self, command: CommandView) -> str:
        """Say why a command must stay too, if it must."""
        if _pids([command]) & self.ancestors or (self.pipes and _pipes(command) & self.pipes):
            return "a program that stays depends on it"
        ports = {pid: self.listeners.ports(pid) for pid, _ in command.processes}
        clients = {each for pid in ports if ports[pid] for each in sockets.clients(pid, ports[pid])}
        is_used = clients and any(clients & self.sockets_of(pid) for pid in self.users)
        return "a program that stays is connected to it" if is_used else ""


def _pipes(command: CommandView) -> set[tuple[str, bool]]:
    ends = ((proc.link(command.id, f"fd/{number}"), number == 0) for number in (0, 1, 2))
    return {end for end in ends if end[0].startswith("pipe:")}


@dataclass
class Plan:
    ending: list[CommandView]
    kept: list[CommandView]  # each says why
    spared: set[int]  # the pids of every other command

    @classmethod
    def of(cls, chosen: list[CommandView], listed: list[WorkspaceView]) -> "Plan":
        everything = [command for each in listed for command in each.commands]
        us = proc.find(os.getpid())
        callers = {each.pid for each in (us, *proc.ancestors(us))} if us else set()
        chosen = [command for command in chosen if callers.isdisjoint(_pids([command]))]
        needs, ids = Needs(), {command.id for command in chosen}
        for command in everything:
            if command.id not in ids:
                needs.add_user(command)
        staying = [command for command in everything if command.kept]
        while True:  # what stays for one program may need another
            for command in staying:
                needs.add_kept(command)
            candidates = [command for command in chosen if not command.kept]
            for command in candidates:
                command.kept = needs.of(command)
            if not (staying := [command for command in candidates if command.kept]):
                break
        ending = [command for command in chosen if not command.kept]
        kept = [command for command in chosen if command.kept and not command.is_shell]
        return cls(ending, kept, (_pids(everything) - _pids(ending)) | callers)

    @classmethod
    def for_leftovers(cls, listed: list[WorkspaceView]) -> "Plan":
        own = (each for each in listed if each.uid == os.geteuid())
        return cls.of([c for each in own for c in each.commands if c.leftover], listed)

    @classmethod
    def for_workspace(cls, chosen: WorkspaceView, listed: list[WorkspaceView]) -> "Plan":
        """That includes the governed shells inside it, but not the terminals that it has opened."""
        if os.geteuid() not in (0, chosen.uid):
            raise Problem(f"workspace {chosen.id} is not yours; ask its owner or root")
        inside = [chosen]
        for outer in inside:
            inside += [w for w in listed if w.outer == outer.id and w.kind == Kind.SHELL]
        return cls.of([command for each in inside for command in each.commands], listed)

    def checked_again(self) -> "Plan":
        """Leave out what has come to be protected or in use while someone was being asked."""
        listed, agreed = workspaces.fetch(), {each.processes[0] for each in self.ending}
        same = [c for each in listed for c in each.commands if agreed.intersection(c.processes)]
        return Plan.of(same, listed)

    @property
    def summary(self) -> str:
        held = text.size(sum(command.memory for command in self.ending))
        return f"{text.count(len(self.ending), 'command')}, with {held}"

    def carry_out(self) -> None:
        def is_inside(parent: proc.Process, child: proc.Process) -> bool:
            return child.pid not in self.spared

        known = (proc.find(*process) for command in self.ending for process in command.processes)
        found = list(filter(None, known))
        # A job is listed whole, and may have started a tmux server or the like.
        shared = (
            p
            for p in found
            if p.pid == p.session and programs.SHARED.fullmatch(p.name.partition(" ")[0])
        )
        self.spared |= {each.pid for each in proc.with_descendants(shared, lambda *_: True)}
        ending = Ending(os.geteuid(), lambda left: proc.with_descendants(left, is_inside))
        ending.found = [each for each in found if each.pid not in self.spared]
        ending.left()  # before a parent's end would hide its children
        with suppress(Problem):  # without a daemon nothing is frozen for long
            api.ask(Request("ending", [pid for command in self.ending for pid in command.jobs]))
        ending.send(signal.SIGTERM)
        if not until(ending.is_over, OVER_WITHIN_S):
            left = ", ".join(str(each.pid) for each in ending.found)
            raise Problem(f"process {left} has not ended; it is stuck in the kernel")
