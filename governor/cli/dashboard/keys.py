"""What each key of `top` does to the chosen row."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from governor.api.api import Operation, Request
from governor.cli import workspaces
from governor.cli.clean_up import Plan
from governor.cli.dashboard.table import Row
from governor.cli.selection import Selection, carry_out
from governor.core.errors import Problem
from governor.workspaces.views import WorkspaceView

FAVOURED = 4.0  # a weight
NAMED = 5  # commands in a question


class Deed(NamedTuple):
    do: Callable[[], object]  # it blocks
    question: str = ""  # to ask first


def _workspace(row: Row | None) -> WorkspaceView:
    if not (row and row.workspace):
        raise Problem("choose a row in a workspace first")
    return row.workspace


def _ending(plan: Plan) -> Deed:
    if not plan.ending:
        reasons = (f"{each.program} stays, as {each.kept}" for each in plan.kept)
        raise Problem(next(reasons, "there is nothing to end"))
    lines = [f"{each.id} {each.title[:60]}" for each in plan.ending[:NAMED]]
    lines += ["..."] * bool(plan.ending[NAMED:])
    return Deed(
        lambda: plan.checked_again().carry_out(), "\n".join([*lines, f"End {plan.summary}?"])
    )


def favour(row: Row | None) -> Deed:
    workspace = _workspace(row)
    return Deed(
        partial(workspaces.change, workspace.id, weight=FAVOURED if workspace.weight == 1 else 1)
    )


def pause(row: Row | None) -> Deed:
    workspace = _workspace(row)
    return Deed(partial(workspaces.hold, workspace.id, "thaw" if workspace.held else "freeze"))


def protect(row: Row | None) -> Deed:
    if row and row.command:
        return Deed(partial(workspaces.protect, row.command.id, undo=row.command.protected))
    raise Problem("choose a command first")


def clean_up(row: Row | None) -> Deed:
    return _ending(Plan.for_leftovers(workspaces.fetch()))


def act(row: Row | None, operation: Operation, position: int = 1) -> Deed:
    """Freeze, thaw, move or remove the jobs of a row. Removing also ends what is no job."""
    if row is None or row.kind == "more":
        raise Problem("choose a workspace, a command or a job first")
    if row.kind == "workspace" and operation in ("freeze", "thaw"):
        return Deed(partial(workspaces.hold, row.id, operation))
    if row.kind == "workspace" and operation == "rm" and workspaces.is_own_queue(_workspace(row)):
        return Deed(partial(workspaces.on_own_queue, "rm"), "Remove all your batch jobs?")
    chosen = Selection(Request(operation, position=position), [])
    if row.kind in ("batch", "group"):
        chosen.batch.append(row.id)
    elif row.kind == "job":
        chosen.request.ids.append(int(row.id))
    elif operation == "rm" and _workspace(row).uid == os.geteuid():
        listed = workspaces.fetch()
        if row.command:
            return _ending(
                Plan.of([c for w in listed for c in w.commands if c.id == row.command.id], listed)
            )
        return _ending(Plan.for_workspace(workspaces.choose(row.id, listed), listed))
    else:
        commands = [row.command] if row.command else _workspace(row).commands
        chosen.request.ids = [pid for command in commands for pid in command.jobs]
    if not (chosen.batch or chosen.request.ids):
        raise Problem("it has no job; `p` pauses its whole workspace")
    what = (
        f"every job of {row.id}" if row.kind in ("group", "workspace") else f"{row.kind} {row.id}"
    )
    return Deed(partial(carry_out, chosen), f"Remove {what}?" if operation == "rm" else "")
