import time
from collections.abc import Iterator
from typing import Annotated

import typer

from governor.cli import workspaces
from governor.cli.common import Json, print_json, print_table
from governor.core import text
from governor.workspaces.views import CommandView, WorkspaceView

HEADINGS = ("ID", "MEMORY", "CPU", "AGE", "IDLE", "PORTS", "STATE", "COMMAND")
SCREEN_ROWS, LEAST_ROWS = 20, 3  # of commands; for all workspaces, and for each
MUCH_MEMORY = 2**27  # bytes; it is as notable as the use of a CPU, or a port
MAX_PORTS = 3
OUTSIDE_NAMED, OUTSIDE_LEAST = 4, 2**26  # programs, and bytes


def command_row(command: CommandView) -> tuple[str, ...]:
    ports = [*map(str, command.ports[:MAX_PORTS]), *["..."] * bool(command.ports[MAX_PORTS:])]
    is_plain = command.treatment in ("watched", "left alone")
    state = ["leftover"] * command.leftover + [command.treatment] * (
        not (command.leftover and is_plain)
    )
    if command.leftover and command.agent:
        state[0] += f" of {command.agent}"
    return (
        f"  {command.id}",
        text.size(command.memory),
        f"{command.load:.1f}",
        text.age(time.time() - command.started),
        text.age(command.idle) if command.idle >= 1 else "",
        ",".join(ports),
        ", ".join(state),
        f"  {command.title}",
    )


def workspace_row(workspace: WorkspaceView) -> tuple[str, ...]:
    state = "held" if workspace.held else "ended" if workspace.ended else ""
    title = (
        f"{workspace.name} ({', '.join(workspace.about)})" if workspace.about else workspace.name
    )
    return (
        workspace.id,
        text.size(workspace.memory),
        f"{workspace.load:.1f}",
        "",
        "",
        "",
        state,
        title,
    )


def worth_showing(listed: list[WorkspaceView]) -> list[WorkspaceView]:
    """Leave out idle shells, and put the biggest first."""
    for each in listed:
        each.commands = list(filter(workspaces.is_notable, each.commands))
    return sorted((w for w in listed if w.commands or w.is_set), key=lambda each: -each.memory)


def _notability(command: CommandView) -> float:
    return (
        command.memory / MUCH_MEMORY
        + command.load
        + sum(map(bool, (command.jobs, command.ports, command.kept)))
    )


def most_notable(
    commands: list[CommandView], count: int
) -> tuple[list[CommandView], list[CommandView]]:
    """Split commands into those to show, in their order, and the rest."""
    ranked = sorted(commands, key=_notability, reverse=True)
    shown = {each.id for each in ranked[: count + (len(commands) == count + 1)]}
    return [c for c in commands if c.id in shown], [c for c in commands if c.id not in shown]


def _rows(workspace: WorkspaceView, most: int) -> Iterator[tuple[str, ...]]:
    yield workspace_row(workspace)
    shown, rest = most_notable(workspace.commands, most)
    yield from map(command_row, shown)
    if rest:
        size, load = text.size(sum(c.memory for c in rest)), sum(c.load for c in rest)
        yield "", size, f"{load:.1f}", "", "", "", "", f"  {len(rest)} more, which --all lists"


def ps(
    as_json: Json = False,
    everything: Annotated[
        bool, typer.Option("--all", help="List every command, and idle shells too.")
    ] = False,
) -> None:
    """Show what each workspace runs, and what it has left behind.

    A workspace is a terminal, a `governor shell` or a batch queue, with all that it has started.

    \b
    Example:
      governor ps
    """
    listed = workspaces.with_ports(workspaces.fetch())
    if as_json:
        print_json(listed)
        return
    outside = [
        each
        for each in workspaces.outside(listed).most_common(OUTSIDE_NAMED)
        if each[1] >= OUTSIDE_LEAST
    ]
    if shown := listed if everything else worth_showing(listed):
        most = max(SCREEN_ROWS // len(shown), LEAST_ROWS)
        rows = (
            row for each in shown for row in _rows(each, len(each.commands) if everything else most)
        )
        print_table(HEADINGS, rows)
    else:
        print("no workspace is running anything")
    if outside:
        named = ", ".join(f"{name} {text.size(size)}" for name, size in outside)
        print(text.printable(f"in no workspace: {named}"))
    if leftovers := workspaces.leftovers(listed):
        print(f"{leftovers}; `governor rm --leftovers` cleans up")
