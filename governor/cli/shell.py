import re
from typing import Annotated

import typer

from governor.api import api
from governor.cli import workspaces
from governor.cli.common import Limit
from governor.core import values
from governor.core.errors import Problem

MAX_NAME = 64  # characters


def _checked(name: str) -> str:
    name = name.strip()
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        raise Problem(f"--name: give 1 to {MAX_NAME} printable characters", status=2)
    if re.fullmatch(r"w\d+|batch|\.", name):
        raise Problem(f"--name: {name!r} already means another workspace; choose another", status=2)
    return name


def shell(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- CMD...]", help="Instead of $SHELL.")
    ] = None,
    limit: Limit = None,
    wrap: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Govern these programs too. Patterns work."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The name of this workspace.")
    ] = None,
    max_memory: workspaces.MaxMemory = None,
    max_cpus: workspaces.MaxCpus = None,
    clean_up: Annotated[
        bool, typer.Option("--clean-up", help="At its end, end what it has left running.")
    ] = False,
) -> None:
    """Run a command or a shell with its heavy work governed.

    Its compilers, linkers and heavy processes become jobs. This needs no root and no set-up.

    \b
    Examples:
      governor shell -- make -j16
      governor shell --wrap pytest,tsc
      governor shell --max-memory 4G --clean-up -- claude
    """
    from governor.cli import governed_shell

    try:
        names = list(values.programs(wrap or []))
    except ValueError as error:
        raise Problem(f"--wrap: {error}", status=2) from None
    if len(names) > api.MAX_NAMES:
        raise Problem(
            f"--wrap takes at most {api.MAX_NAMES} programs; use `governor wrap`", status=2
        )
    request = api.Request("shell", names=names, budget=workspaces.budget(max_memory, max_cpus))
    request.name = name if name is None else _checked(name)
    governed_shell.run(command or [], limit, request, clean_up)
