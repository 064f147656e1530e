from typing import Annotated

import typer

from governor.cli.common import Limit
from governor.core.errors import Problem
from governor.jobs import api


def shell(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- CMD...]", help="Instead of $SHELL.")
    ] = None,
    limit: Limit = None,
    wrap: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Govern these programs instead of the compilers."),
    ] = None,
) -> None:
    """Run a command, or a shell, with the compilers governed. Needs no root and no set-up."""
    from governor.cli import governed_shell

    names = [name.strip() for listed in wrap or [] for name in listed.split(",") if name.strip()]
    if len(names) > api.MAX_NAMES:
        raise Problem(
            f"--wrap takes at most {api.MAX_NAMES} programs; use `governor wrap`", status=2
        )
    governed_shell.run(command or [], limit, names)
