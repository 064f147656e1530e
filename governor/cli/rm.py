import sys
from contextlib import redirect_stdout, suppress
from typing import Annotated

import typer

from governor.api import api
from governor.cli import ps, workspaces
from governor.cli.common import Builds, Everything, Ids, Json, User, print_json, print_table
from governor.cli.running import confirm, say
from governor.cli.selection import carry_out, print_touched, selection
from governor.core import text
from governor.core.errors import Problem
from governor.core.workspace import Kind


def _is_asked(yes: bool) -> bool:
    return not yes and sys.stdin is not None and sys.stdin.isatty()


def _remove_queue(yes: bool, as_json: bool) -> None:
    if _is_asked(yes):
        confirm("Remove all your batch jobs, which `governor queue` lists?", "nothing was ended")
    count = workspaces.on_own_queue("rm")
    if as_json:
        print_json({"jobs": count})
    else:
        print(f"removed {text.count(count, 'batch job')}")


def _clean_up(word: str | None, yes: bool, as_json: bool) -> None:
    from governor.cli.clean_up import Plan

    if word and workspaces.id_of(word) == Kind.BATCH:
        _remove_queue(yes, as_json)
        return
    listed = workspaces.with_ports(workspaces.fetch())
    plan = (
        Plan.for_workspace(workspaces.choose(word, listed), listed)
        if word
        else Plan.for_leftovers(listed)
    )
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        if plan.ending:
            print_table(ps.HEADINGS, map(ps.command_row, plan.ending))
        for command in plan.kept:
            print(text.printable(f"{command.program} (pid {command.id}) stays, as {command.kept}"))
        sys.stdout.flush()
    if plan.ending and _is_asked(yes):
        confirm(f"End {plan.summary}?", "nothing was ended")
        plan = plan.checked_again()
    plan.carry_out()
    if as_json:
        print_json({"commands": plan.ending, "kept": plan.kept})
    else:
        print(f"ended {plan.summary}" if plan.ending else "there is nothing to end")


def rm(
    ids: Ids = None,
    everything: Everything = False,
    user: User = None,
    builds: Builds = None,
    workspace: workspaces.Workspace = None,
    leftovers: Annotated[
        bool,
        typer.Option("--leftovers", help="What your ended shells and agents have left running."),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: Json = False,
) -> None:
    """Remove jobs, a workspace's commands, or leftovers.

    What has started gets SIGTERM, and SIGKILL 5 seconds later, or after a batch job's --kill-after.
    An admin may remove any job.

    \b
    Examples:
      governor rm 4312 b7
      governor rm --leftovers
    """
    names_jobs = bool(ids or everything or user or builds)
    if names_jobs + (workspace is not None) + leftovers > 1:
        raise Problem("give only one of --workspace, --leftovers and jobs", status=2)
    if workspace is not None or leftovers:
        _clean_up(None if leftovers else workspace or " ", yes, as_json)
        return
    print_touched(carry_out(selection("rm", ids, everything, user, builds)), "removed", as_json)
    if everything and not as_json:
        with suppress(Problem):
            if held := api.status().get("memory_left_over"):
                say(text.leftovers(held))
