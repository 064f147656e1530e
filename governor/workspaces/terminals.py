"""Which terminal a process comes from, and which program is in front in it."""

import os
from collections.abc import Iterable
from itertools import chain

from governor.core import programs
from governor.linux import proc
from governor.linux.job_control import SHELLS
from governor.shim import protocol

PTS_MAJOR = 136


def session_of(process: proc.Process, ancestors: Iterable[proc.Process]) -> int:
    """Return the session of the terminal that a process came from, or 0.

    An agent gives each command a session of its own, and may give it a terminal too. A person's
    terminal is the nearest that is led by a shell with nothing to run, or else the outermost.
    """
    sessions = {each.session: None for each in chain([process], ancestors) if each.terminal}
    *inner, outermost = sessions or [0]
    return next(filter(_is_bare_shell, inner), outermost)


def _is_bare_shell(pid: int) -> bool:
    is_shell = os.fsdecode(proc.short_name(pid)) in SHELLS
    return is_shell and all(word.startswith(b"-") for word in proc.arguments(pid, 4096)[1:])


def shell_mark(variables: list[bytes]) -> str:
    """Return the id of the governed shell that an environment names, or nothing."""
    prefix = protocol.SHELL_MARK + b"="
    found = next((each for each in variables if each.startswith(prefix)), prefix)
    return found[len(prefix) :][:32].decode(errors="replace")


def name(terminal: int) -> str:
    kind = "pts/" if os.major(terminal) == PTS_MAJOR else "tty"
    return f"{kind}{os.minor(terminal)}" if terminal else ""


def front(leader: proc.Process) -> proc.Process:
    """Return the program in a shell's foreground, or else the shell. It may be `governor shell`."""
    first = proc.find(leader.foreground_group) if leader.foreground_group > 0 else None
    if first is None or leader.pid not in (each.pid for each in proc.ancestors(first)):
        first = leader
    children = proc.children(first.pid) if programs.is_own(first.name) else []
    # `governor shell` may have started a daemon too, which has a session of its own.
    own = (each for each in map(proc.find, children) if each and each.session == first.session)
    return next(own, first)
