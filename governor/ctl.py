"""`governor ctl`: the admin's commands, and an owner's for their own jobs."""

from typing import Annotated

import typer

from governor.api import api
from governor.api.api import Request
from governor.batch.store.directory import Directory
from governor.cli import workspaces
from governor.cli.batch.submit import AtOnce, TimeLimit, given
from governor.cli.common import (
    BatchIds,
    Builds,
    Command,
    Everything,
    Ids,
    Interval,
    Json,
    Limit,
    MaxTime,
    User,
    print_count,
    print_json,
)
from governor.cli.completion import job_ids
from governor.cli.selection import carry_out, selection
from governor.cli.status import status
from governor.core import text
from governor.core.errors import Problem

app = typer.Typer(help="Hold, thaw and move jobs, and control the daemon.", rich_markup_mode=None)
app.command(cls=Command)(status)


def _check_alone(*jobs: object) -> None:
    if any(jobs):
        raise Problem("give either --workspace or jobs", status=2)


@app.command(cls=Command)
def freeze(
    ids: Ids = None,
    everything: Everything = False,
    user: User = None,
    builds: Builds = None,
    workspace: workspaces.Workspace = None,
    as_json: Json = False,
) -> None:
    """Hold jobs and their children until they are thawed.

    With --workspace it holds its commands and its new ones, but not its shell or its agent.

    \b
    Examples:
      governor ctl freeze 4312
      governor ctl freeze --workspace api
    """
    if workspace is not None:
        _check_alone(ids, everything, user, builds)
        print_count(workspaces.hold(workspace, "freeze"), "held", as_json)
        return
    held = carry_out(selection("freeze", ids, everything, user, builds))
    print_count(len(held), "held", as_json)


@app.command(cls=Command)
def thaw(
    ids: Ids = None,
    everything: Everything = False,
    user: User = None,
    builds: Builds = None,
    workspace: workspaces.Workspace = None,
    as_json: Json = False,
) -> None:
    """Release held jobs.

    For an admin it runs the jobs now, whatever the load. With --all it needs no daemon.

    \b
    Example:
      governor ctl thaw --all
    """
    if workspace is not None:
        _check_alone(ids, everything, user, builds)
        print_count(workspaces.hold(workspace, "thaw"), "thawed", as_json)
        return
    count = 0
    if everything:
        try:
            api.status()
        except api.NoDaemon:
            from governor.jobs import recovery

            count = sum(recovery.thaw_without_daemon(spool) for spool in api.spools())
    try:
        count += len(carry_out(selection("thaw", ids, everything, user, builds)))
    except api.NoDaemon:
        if not everything:
            raise
    print_count(count, "thawed", as_json)


@app.command(cls=Command)
def move(
    id_: Annotated[
        str,
        typer.Argument(
            metavar="ID", help="A job, or with --build a build.", autocompletion=job_ids
        ),
    ],
    position: Annotated[
        int, typer.Argument(min=1, max=2**31, help="Among the waiting jobs; 1 is next.")
    ],
    build: Annotated[
        bool, typer.Option("--build", help="Move every waiting job of a build.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Move a waiting job in the queue.

    You can reorder your own jobs; an admin can reorder everyone's.

    \b
    Example:
      governor ctl move b7 1
    """
    chosen = selection("move", [id_])
    chosen.request.position = position
    if build:
        chosen.request.builds, chosen.request.ids = chosen.request.ids, []
    print_count(len(carry_out(chosen)), "moved", as_json)


def _set_time_limit(words: list[str], seconds: float) -> int:
    from governor.batch.control import Control

    control = Control(Directory(), words)
    control.set_time_limit(seconds)
    if control.problems or not control.done:
        raise Problem("\n".join(control.problems) or "those jobs have ended already")
    return len(control.done)


@app.command("set", cls=Command)
def set_limits(
    context: typer.Context,
    ids: BatchIds = None,
    limit: Limit = None,
    max_time: MaxTime = None,
    interval: Interval = None,
    time_limit: TimeLimit = None,
    at_once: AtOnce = None,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The batch jobs to change."),
    ] = None,
    workspace: workspaces.Workspace = None,
    max_memory: workspaces.MaxMemory = None,
    max_cpus: workspaces.MaxCpus = None,
    weight: workspaces.Weight = None,
    as_json: Json = False,
) -> None:
    """Change limits, a batch job's time limit, or a workspace's budget and weight.

    -L, -M and -T last until the next reload or restart. --at-once is stored, and needs no daemon.
    A budget lasts as long as its workspace, or until you set it to `none`.

    \b
    Examples:
      governor ctl set -L 4 -M 2h
      governor ctl set b7 --time-limit 8h
      governor ctl set --name downloads --at-once 2
      governor ctl set --workspace api --max-memory 4G --weight 4
    """
    if ids or time_limit:
        words = [*(ids or []), *filter(None, [name])]
        if not (words and time_limit) or given(context, "ids", "name", "time_limit", "as_json"):
            raise Problem("an ID goes with just --time-limit; for --at-once, use --name", status=2)
        print_count(_set_time_limit(words, time_limit), "changed", as_json)
        return
    is_for_daemon = not (limit is max_time is interval is None)
    is_for_workspace = not (max_memory is max_cpus is weight is None)
    if workspace is not None or is_for_workspace:
        if workspace is None or not is_for_workspace or is_for_daemon or at_once or name:
            raise Problem(
                "give --workspace with just --max-memory, --max-cpus or --weight", status=2
            )
        changed = workspaces.change(workspace, max_memory, max_cpus, weight)
        if as_json:
            print_json(changed)
        else:
            print(text.printable(f"{changed.name}: {', '.join(changed.limits) or 'no budget'}"))
        return
    if at_once is None and (name or not is_for_daemon):
        raise Problem(
            "nothing to set; give -L, -M, -T, --at-once, --time-limit or --workspace", status=2
        )
    if at_once is not None:
        from governor.batch import submission

        submission.set_at_once(Directory(), name, at_once)
    if not is_for_daemon:
        if as_json:
            print_json({"name": name, "at_once": at_once})
        return
    api.ask(Request("set", limit=limit, max_time=max_time, interval=interval))
    if as_json:
        status(as_json)


@app.command(cls=Command)
def reload() -> None:
    """Read the config again.

    If it has a mistake, the old settings stay.

    \b
    Example:
      governor ctl reload
    """
    api.ask(Request("reload"))


@app.command(cls=Command)
def stop(as_json: Json = False) -> None:
    """Thaw everything and end the daemon.

    \b
    Example:
      governor ctl stop
    """
    print_count(api.ask(Request("stop")), "let go of", as_json)
