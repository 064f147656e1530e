"""Shells' job control: which typed command a process is part of, and whether it may be stopped."""

import signal
from collections.abc import Iterable, Iterator

from governor.kernel import proc

BUILD_TOOLS = frozenset(
    {"make", "gmake", "ninja", "samu", "cargo", "cmake", "meson", "scons", "bazel", "go", "just"}
    | {"ccache", "sccache", "xargs", "parallel"}
)
# Each waits for what it starts. Before it exits, `governor shell` has its jobs continued.
OUTLIVE_CHILDREN = BUILD_TOOLS | {"governor", "configure", "pip", "pip3", "uv", "gradle", "mvn"}
# These give a command a session of its own, and stop themselves when it stops.
RELAYS = ("script", "su", "runuser", "sudo")


def _command(process: proc.Process, ancestors: Iterable[proc.Process]) -> Iterator[proc.Process]:
    """The ancestors that belong to the same typed command."""
    group = process.group
    for ancestor in ancestors:
        # A shell that does job control ignores Ctrl-Z, and each group below it is one command.
        is_shell = ancestor.group != group and ancestor.ignored & proc.bit(signal.SIGTSTP)
        if is_shell or ancestor.session != process.session:
            return
        group = ancestor.group
        yield ancestor


def build(process: proc.Process, ancestors: Iterable[proc.Process]) -> int:
    """Return the typed command's process group. ninja gives each compiler a group of its own."""
    return [process, *_command(process, ancestors)][-1].group


def _has_no_job_control(process: proc.Process) -> bool:
    """Whether no shell would see this process stop.

    A shell with job control takes a stop for the end of the command, and runs the next one. The
    kernel also sends SIGHUP to a group with a stopped member once that group is orphaned.
    """
    if process.group != process.session:
        return False
    parent = proc.find(process.parent) if process.pid == process.session else None
    return parent is None or parent.name not in RELAYS


def may_stop(process: proc.Process, ancestors: Iterable[proc.Process]) -> bool:
    """Whether SIGSTOP is safe for this process.

    It also is below a build tool, which hides its children's stops from the shell and outlives
    them. In the foreground, or after Ctrl-Z, a hang-up would reach the tool's group anyway.
    """
    if _has_no_job_control(process):
        return True
    command = list(_command(process, ancestors))
    if command and command[0].name in RELAYS:
        return False
    return any(
        tool.name in OUTLIVE_CHILDREN
        and (tool.stopped or tool.group in (tool.foreground_group, tool.session))
        for tool in command
    )
