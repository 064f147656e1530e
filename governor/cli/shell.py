from typing import Annotated

import typer

from governor.api import api
from governor.cli.common import Limit
from governor.core import values
from governor.core.errors import Problem


def shell(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- CMD...]", help="Instead of $SHELL.")
    ] = None,
    limit: Limit = None,
    wrap: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Govern these programs too. Patterns work."),
    ] = None,
) -> None:
    """Run a command or a shell with its heavy work governed.

    Its compilers, linkers and heavy processes become jobs. This needs no root and no set-up.

    \b
    Examples:
      governor shell -- make -j16
      governor shell --wrap pytest,tsc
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
    governed_shell.run(command or [], limit, names)
