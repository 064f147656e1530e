"""What several commands do with workspaces: reading them, naming one, and changing it."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Annotated

import msgspec
import typer

from governor.api import api
from governor.api.api import Operation, Request
from governor.batch.store.directory import Directory
from governor.cli.common import parsed
from governor.core import roles, text, values
from governor.core.errors import Problem
from governor.core.workspace import MAX_WEIGHT, Budget, Kind
from governor.linux import proc, sockets
from governor.shim import files
from governor.workspaces.views import CommandView, WorkspaceView

NO_LIMIT = 0  # what `none` is read as
NOTABLE_MEMORY, NOTABLE_LOAD = 2**25, 0.1  # below these, a shell is not worth a line


def _memory(word: str) -> int:
    if (size := values.size(word)) < values.LEAST_MEMORY_LIMIT:
        raise ValueError(f'{word!r} leaves no memory for jobs; give a size such as "8G"')
    return size


def _weight(word: str) -> float:
    if values.number(0, MAX_WEIGHT)(word) < 1:
        raise ValueError("it should be at least 1; to slow a workspace down, use --max-cpus")
    return float(word)


def _or_none(read: Callable[[str], float]) -> Callable[[str], float]:
    return lambda word: NO_LIMIT if word.strip().lower() in ("none", "off") else read(word)


def _names() -> list[str]:
    try:
        return [word for each in fetch() for word in (each.id, each.name) if word.isprintable()]
    except (Problem, OSError):
        return []


Workspace = Annotated[
    str | None,
    typer.Option(
        "--workspace",
        "-w",
        metavar="W",
        help="A workspace's id or name, as `governor ps` lists it, or . for this one.",
        autocompletion=_names,
    ),
]
MaxMemory = Annotated[
    float | None,
    parsed(_or_none(_memory), "SIZE", "--max-memory", help="The workspace's budget of memory."),
]
MaxCpus = Annotated[
    float | None,
    parsed(_or_none(values.cpus), "N", "--max-cpus", help="The workspace's budget of CPUs."),
]
Weight = Annotated[
    float | None,
    parsed(_weight, "N", "--weight", help="Its share beside your other workspaces, which have 1."),
]


def budget(memory: float | None, cpus: float | None) -> Budget:
    return Budget(int(memory) if memory else None, cpus or None)


def fetch() -> list[WorkspaceView]:
    return msgspec.convert(api.ask(Request("ps")), list[WorkspaceView])


def with_ports(workspaces: list[WorkspaceView]) -> list[WorkspaceView]:
    """Read the ports here, where a big table of sockets does not delay the daemon."""
    listeners = sockets.Listeners()
    for command in (command for each in workspaces for command in each.commands):
        ports = {port for pid, _ in command.processes for port in listeners.ports(pid)}
        command.ports = sorted(ports - {0})
    return workspaces


def is_notable(command: CommandView) -> bool:
    is_small = command.memory < NOTABLE_MEMORY and command.load < NOTABLE_LOAD
    is_idle_shell = command.is_shell and (is_small or command.kept == roles.OWN.reason)
    return command.leftover or bool(command.jobs) or not is_idle_shell


def outside(workspaces: list[WorkspaceView]) -> Counter[str]:
    """Return the bytes that are held by each program that is in no workspace."""
    inside = {pid for w in workspaces for command in w.commands for pid, _ in command.processes}
    sizes = Counter[str]()
    for process in proc.everything(without=inside | {os.getpid()}):
        if process.rss >= 2**20:
            status = files.read(f"/proc/{process.pid}/status")
            private = proc.size(status, b"RssAnon", b"VmSwap")
            sizes[process.name] += (
                min(private, process.faults * proc.PAGE_SIZE) if process.is_fork else private
            )
    return sizes


def choose(word: str, workspaces: list[WorkspaceView]) -> WorkspaceView:
    """Find a workspace by its id, by its name, or by either half of a name such as claude@api."""
    word = word.strip()
    own = [each for each in workspaces if each.uid == os.geteuid()]
    # A terminal with nothing in it often has the same directory as the one that is meant.
    busy = [each for each in own if each.is_set or any(map(is_notable, each.commands))]
    tries = (
        [each for each in workspaces if each.id == word or (word == "." and each.here)],
        [each for each in own if each.name == word and each.is_named],
        [each for each in busy if word in (each.name, *each.name.split("@"))],
        [each for each in own if each.name == word],
        [each for each in workspaces if each.name == word],
    )
    found = next(filter(None, tries), [])
    if len(found) > 1:
        listed = ", ".join(f"{each.id} ({each.name})" for each in found)
        raise Problem(f"{word!r} names several workspaces; give one of {listed}")
    if not found:
        raise Problem(f"there is no workspace {word!r}; `governor ps` lists them")
    return found[0]


def id_of(word: str) -> str:
    """Return what to tell the daemon. Your batch queue is a workspace also while it is empty."""
    if word.strip() == Kind.BATCH:
        return Kind.BATCH
    chosen = choose(word, fetch())
    return Kind.BATCH if is_own_queue(chosen) else chosen.id


def is_own_queue(workspace: WorkspaceView) -> bool:
    return workspace.kind == Kind.BATCH and workspace.uid == os.geteuid()


def on_own_queue(operation: Operation) -> int:
    """Act on your batch jobs in their store, which has those that the daemon has yet to see."""
    from governor.batch.control import Control

    if not (directory := Directory()).exists():
        return 0
    control = Control(directory, None)
    control.carry_out(operation)
    if control.problems:
        raise Problem("\n".join(control.problems))
    return len(control.done)


def hold(word: str, operation: Operation) -> int:
    """Freeze or thaw a workspace, and return the number of jobs."""
    id_ = id_of(word)
    stored = on_own_queue(operation) if id_ == Kind.BATCH else 0
    return stored + int(api.ask(Request(operation, workspace=id_)))


def change(
    word: str, memory: float | None = None, cpus: float | None = None, weight: float | None = None
) -> WorkspaceView:
    lifted = [key for key, value in (("memory", memory), ("cpus", cpus)) if value == NO_LIMIT]
    request = Request("workspace", workspace=id_of(word), lifted=lifted, weight=weight)
    request.budget = budget(memory, cpus)
    return msgspec.convert(api.ask(request), WorkspaceView)


def protect(pid: int, undo: bool) -> CommandView:
    return msgspec.convert(api.ask(Request("protect", [pid], undo=undo)), CommandView)


def leftovers(workspaces: list[WorkspaceView]) -> str:
    """Count your leftovers, if you have any."""
    own = (each for each in workspaces if each.uid == os.geteuid())
    sizes = [command.memory for each in own for command in each.commands if command.leftover]
    return f"{text.count(len(sizes), 'leftover')}, with {text.size(sum(sizes))}" if sizes else ""
