from typing import Annotated

import typer

from governor.cli import workspaces
from governor.cli.common import Json, print_json
from governor.core import text
from governor.core.errors import Problem
from governor.report import view


def _pid_of(word: str) -> int:
    if (word := word.strip()).isdecimal() and len(word) < 10:
        return int(word)
    for job in view.queue():
        if job.is_own_batch_job and job.pid and word == str(job.batch).partition(".")[0]:
            return job.pid
    raise Problem(f"{word!r} is no pid and no running batch job; `governor ps` lists them")


def protect(
    id_: Annotated[str, typer.Argument(metavar="ID", help="Any pid in the command.")],
    undo: Annotated[bool, typer.Option("--undo", help="Take the protection away.")] = False,
    as_json: Json = False,
) -> None:
    """Keep a command from being frozen or ended for memory, or cleaned up.

    It is for a database or a notebook. If memory runs out, your next growing command pays.

    \b
    Example:
      governor protect 4312
    """
    command = workspaces.protect(_pid_of(id_), undo)
    if as_json:
        print_json(command)
    else:
        now = "no longer protected" if undo else "protected"
        print(text.printable(f"{command.program} (pid {command.id}) is {now}"))
