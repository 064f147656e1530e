"""Each terminal on the machine, with all the processes that were started from it."""

import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from governor.linux import proc
from governor.shim import protocol

PTS_MAJOR = 136


class Terminal(NamedTuple):
    key: int | str  # its session, or the id of a governed shell that has no terminal
    name: str  # such as "pts/3"; for a governed shell with no terminal, "shell" and its pid
    front: proc.Process  # the program in the foreground, or else the shell
    processes: list[proc.Process]


def session_of(process: proc.Process, ancestors: Iterable[proc.Process]) -> int:
    """Return the session of the terminal that a process came from, or 0.

    An agent gives each command a session of its own, with no terminal.
    """
    return next((each.session for each in chain([process], ancestors) if each.terminal), 0)


def shell_mark(variables: list[bytes]) -> str:
    """Return the id of the governed shell that an environment names, or nothing."""
    prefix = protocol.SHELL_MARK + b"="
    found = next((each for each in variables if each.startswith(prefix)), prefix)
    return found[len(prefix) :][:32].decode(errors="replace")


def _name(leader: proc.Process) -> str:
    if not leader.terminal:
        return f"shell {leader.pid}"
    kind = "pts/" if os.major(leader.terminal) == PTS_MAJOR else "tty"
    return f"{kind}{os.minor(leader.terminal)}"


def find_all() -> list[Terminal]:
    """List the terminals. A process that has detached counts for its governed shell's."""
    table = {process.pid: process for process in proc.everything() if not process.is_kernel}

    def leader_of(process: proc.Process) -> int:
        if session := session_of(process, proc.ancestors(process)):
            return session
        mark = shell_mark(proc.environment(process.pid))
        if mark.isdecimal() and (shell := table.get(int(mark))) and shell.start <= process.start:
            return session_of(shell, proc.ancestors(shell)) or shell.pid
        return 0

    members = defaultdict(list)
    for process in table.values():
        members[leader_of(process)].append(process)
    terminals = []
    for leader in filter(None, map(table.get, members)):
        front = table.get(leader.foreground_group, leader)
        if front.name == "governor":  # `governor shell -- AGENT`
            front = next(filter(None, map(table.get, proc.children(front.pid)[::-1])), front)
        key = leader.session if leader.terminal else str(leader.pid)
        terminals.append(Terminal(key, _name(leader), front, members[leader.pid]))
    return terminals
