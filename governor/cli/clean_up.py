"""Ending leftovers, or a workspace's commands, with the caller's own rights."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from governor.api import api
from governor.api.api import Request
from governor.core import roles, text
from governor.core.errors import Problem
from governor.core.workspace import Kind
from governor.linux import proc, sockets
from governor.linux.endings import OVER_WITHIN_S, Ending
from governor.linux.polling import until
from governor.workspaces.views import CommandView, WorkspaceView


def _pids(commands: list[CommandView]) -> set[int]:
    return {pid for command in commands for pid, _ in command.processes}


def _is_used(
    command: CommandView, listeners: sockets.Listeners, by: Callable[[], set[int]]
) -> bool:
    """Whether one of these sockets is connected to a command."""
    ports = {pid: listeners.ports(pid) for pid, _ in command.processes}
    clients = {each for pid in ports if ports[pid] for each in sockets.clients(pid, ports[pid])}
    return bool(clients and clients & by())


@dataclass
class Plan:
    ending: list[CommandView]
    kept: list[CommandView]  # each says why
    spared: set[int]  # the pids of every other command

    @classmethod
    def of(cls, chosen: list[CommandView], workspaces: list[WorkspaceView]) -> "Plan":
        everything = [command for each in workspaces for command in each.commands]
        us = proc.find(os.getpid())
        callers = {each.pid for each in (us, *proc.ancestors(us))} if us else set()
        chosen = [command for command in chosen if callers.isdisjoint(_pids([command]))]
        # A browser's tab or an editor's connection is no sign that anyone still needs a server.
        others = [each for each in everything if each.kept != roles.ON_DESKTOP.reason]
        listeners, users = sockets.Listeners(), _pids(others) - _pids(chosen)
        used = cache(lambda: {inode for pid in users for inode in sockets.of(pid)})
        for command in chosen:
            if not command.kept and _is_used(command, listeners, used):
                command.kept = "a program in another terminal is connected to it"
        ending = [command for command in chosen if not command.kept]
        kept = [command for command in chosen if command.kept and not command.is_shell]
        return cls(ending, kept, (_pids(everything) - _pids(ending)) | callers)

    @classmethod
    def for_leftovers(cls, workspaces: list[WorkspaceView]) -> "Plan":
        own = (each for each in workspaces if each.uid == os.geteuid())
        return cls.of([c for each in own for c in each.commands if c.leftover], workspaces)

    @classmethod
    def for_workspace(cls, chosen: WorkspaceView, workspaces: list[WorkspaceView]) -> "Plan":
        """That includes the governed shells inside it, but not the terminals that it has opened."""
        if os.geteuid() not in (0, chosen.uid):
            raise Problem(f"workspace {chosen.id} is not yours; ask its owner or root")
        inside = [chosen]
        for outer in inside:
            inside += [w for w in workspaces if w.outer == outer.id and w.kind == Kind.SHELL]
        return cls.of([command for each in inside for command in each.commands], workspaces)

    @property
    def summary(self) -> str:
        held = text.size(sum(command.memory for command in self.ending))
        return f"{text.count(len(self.ending), 'command')}, with {held}"

    def carry_out(self) -> None:
        def with_descendants(left: list[proc.Process]) -> list[proc.Process]:
            return proc.with_descendants(left, lambda _, child: child.pid not in self.spared)

        ending = Ending(os.geteuid(), with_descendants)
        known = (proc.find(*process) for command in self.ending for process in command.processes)
        ending.found = list(filter(None, known))
        ending.left()  # before a parent's end would hide its children
        with suppress(Problem):  # without a daemon nothing is frozen for long
            api.ask(Request("ending", [pid for command in self.ending for pid in command.jobs]))
        ending.send(signal.SIGTERM)
        if not until(ending.is_over, OVER_WITHIN_S):
            left = ", ".join(str(each.pid) for each in ending.found)
            raise Problem(f"process {left} has not ended; it is stuck in the kernel")
