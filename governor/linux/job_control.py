"""Shells' job control: which typed command a process is part of, and whether it may be stopped."""

import os
import signal
from collections.abc import Iterable, Iterator
from itertools import dropwhile, pairwise, takewhile

from governor.core import programs
from governor.linux import proc, tty
from governor.shim import files

COMPILER_CACHES = frozenset({"ccache", "sccache"})
BUILD_TOOLS = frozenset(
    {"make", "gmake", "ninja", "samu", "cargo", "cmake", "meson", "scons", "bazel", "go", "just"}
    | {*COMPILER_CACHES, "xargs", "parallel"}
)
# Each waits for what it starts. Before it exits, `governor shell` has its jobs continued.
OUTLIVE_CHILDREN = BUILD_TOOLS | {"governor", "configure", "pip", "pip3", "uv", "gradle", "mvn"}
# These give a command a session of its own, and stop themselves when it stops.
RELAYS = ("script", "su", "runuser", "sudo")
SHELLS = ("sh", "dash", "bash", "zsh", "ksh", "mksh", "busybox", "fish", "tcsh", "csh")
# A shell without job control starts a command that ends in `&` with these ignored.
IN_BACKGROUND = proc.bit(signal.SIGINT) | proc.bit(signal.SIGQUIT)
WAITING_FOR_CHILD = (b"do_wait", b"sigsuspend")  # in the name of the function that it sleeps in


def _command(process: proc.Process, ancestors: Iterable[proc.Process]) -> Iterator[proc.Process]:
    """Yield the ancestors that belong to the same typed command."""
    group = process.group
    for ancestor in ancestors:
        # A shell that does job control ignores Ctrl-Z, and each group below it is one command.
        is_shell = ancestor.group != group and ancestor.ignored & proc.bit(signal.SIGTSTP)
        if is_shell or ancestor.session != process.session:
            return
        group = ancestor.group
        yield ancestor


def is_interactive_shell(process: proc.Process) -> bool:
    """Whether a process in a terminal is a shell that has nothing to run, or does job control."""
    if process.name not in SHELLS:
        return False
    does_job_control = bool(process.ignored & proc.bit(signal.SIGTSTP))
    return does_job_control or all(
        w.startswith(b"-") for w in proc.arguments(process.pid, 4096)[1:]
    )


def build(process: proc.Process, ancestors: Iterable[proc.Process]) -> int:
    """Return the typed command's process group. ninja gives each compiler a group of its own."""
    return [process, *_command(process, ancestors)][-1].group


def agents_command(process: proc.Process, shell: int) -> proc.Process | None:
    """Return the command around a process that an agent in a governed shell has started.

    That is the outermost process whose stderr was chosen by a program other than a shell. A build
    tool chooses its compilers' too, but what they write there can change the build's result.
    """
    upwards = [process, *proc.ancestors(process)]
    inside = list(takewhile(lambda each: each.pid != shell, upwards))
    for parent, child in pairwise(inside[::-1] if inside != upwards else ()):
        if parent.name in BUILD_TOOLS or programs.is_build_step(parent.name):
            break
        is_redirected = proc.link(child.pid, "fd/2") != proc.link(parent.pid, "fd/2")
        is_by_shell = os.path.basename(proc.link(parent.pid, "exe")) in SHELLS
        if is_redirected and not is_by_shell and not tty.is_attended(child):
            name = programs.name_of(proc.arguments(child.pid, 4096))
            is_compiler = name in COMPILER_CACHES or programs.is_build_step(name)
            return None if is_compiler else child
    return None


def is_traced(pid: int) -> bool:
    """Whether a debugger would see this process stop, and take that for an event of its own."""
    return proc.field(files.read(f"/proc/{pid}/status"), b"TracerPid") not in ([], [b"0"])


def may_stop(process: proc.Process, ancestors: Iterable[proc.Process]) -> bool:
    """Whether SIGSTOP is known to be safe for this process.

    It can do harm in two ways. A parent that watches for stops takes one for the end of the
    command. And the kernel sends SIGHUP to a process group with a stopped member when that group
    is orphaned, which is when it loses its last parent elsewhere in the session.
    """
    if is_traced(process.pid):
        return False
    if process.group == process.session:  # this group is an orphan from its start
        parent = proc.find(process.parent) if process.pid == process.session else None
        return parent is None or parent.name not in RELAYS
    above = list(ancestors)
    command = list(_command(process, above))
    if not any(each.name in OUTLIVE_CHILDREN for each in command) or command[0].name in RELAYS:
        return False
    if command[0].group != process.group:  # as under `set -m`, whose shell watches for stops
        return command[0].name in BUILD_TOOLS
    group = [process, *takewhile(lambda each: each.group == process.group, command)]
    starter = next(iter(above[len(group) - 1 :]), None)
    return _stay_together(group) and _stays_attached(group[-1], starter)


def _stay_together(group: list[proc.Process]) -> bool:
    """Whether each of a process's ancestors in its group will outlive it."""
    if any(each.name == "governor" for each in group[1:]):
        group = list(dropwhile(lambda each: each.name != "governor", group))
    return not any(
        child.ignored & IN_BACKGROUND == IN_BACKGROUND != parent.ignored & IN_BACKGROUND
        for child, parent in pairwise(group)
    )


def _stays_attached(top: proc.Process, starter: proc.Process | None) -> bool:
    """Whether what started a process group will outlive it, or has gone already."""
    if starter is None or starter.session != top.session:
        return top.pid == top.group  # else the group has lost this process, and goes on elsewhere
    # In the foreground, or after Ctrl-Z, a hang-up would reach the group anyway.
    if top.stopped or top.group == top.foreground_group:
        return True
    interpreter = os.path.basename(proc.link(starter.pid, "exe"))  # a script has its own name
    return interpreter not in ("", *SHELLS) or _is_waiting_for(starter, top)


def _is_waiting_for(shell: proc.Process, child: proc.Process) -> bool:
    """Whether a shell waits, and has started nothing since but the rest of the child's pipeline."""
    sleeps_in = files.read(f"/proc/{shell.pid}/wchan")
    if not any(name in sleeps_in for name in WAITING_FOR_CHILD):
        return False
    children = proc.children(shell.pid)
    if child.pid not in children:
        return False
    later = children[children.index(child.pid) + 1 :]
    inputs = [proc.link(pid, "fd/0") for pid in later]
    return all(each.startswith("pipe:") and each != proc.link(shell.pid, "fd/0") for each in inputs)
