"""What a process's ancestors say about it: its build, and whether a shell would see it stop."""

import signal
from collections.abc import Iterable, Iterator

from governor import proc

BUILD_TOOLS = ("make", "gmake", "ninja", "samu", "cargo")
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
    """The typed command's process group. ninja gives each compiler a group below its own."""
    return [process, *_command(process, ancestors)][-1].group


def has_no_job_control(process: proc.Process) -> bool:
    """Elsewhere a shell takes a stop for the end of the command, and runs the next one. And the
    kernel sends SIGHUP to a group with a stopped member once that group is orphaned."""
    if process.group != process.session:
        return False
    parent = proc.find(process.parent) if process.pid == process.session else None
    return parent is None or parent.name not in RELAYS


def may_stop(pid: int) -> bool:
    """A build tool hides its children's stops from the shell, and outlives them. In the
    foreground, or after Ctrl-Z, a hang-up would reach its group anyway."""
    process = proc.find(pid)
    if process is None or has_no_job_control(process):
        return True
    return any(
        tool.name in BUILD_TOOLS
        and (tool.stopped or tool.group in (tool.foreground_group, tool.session))
        for tool in _command(process, proc.ancestors(process))
    )
