from typing import Annotated

import typer

from governor.cli.batch import quick_wait
from governor.cli.common import BatchIds, parsed
from governor.core import values


def wait(
    ids: BatchIds = None,
    for_any: Annotated[
        bool, typer.Option("--any", help="Only until one has ended; print its id.")
    ] = False,
    timeout: Annotated[
        float | None,
        parsed(values.time, "TIME", "--timeout", help="Give up after this, and exit with 75."),
    ] = None,
) -> None:
    """Wait for these batch jobs, or all of yours.

    Exits with 0 only if all have succeeded.

    \b
    Examples:
      governor wait b1 b2
      governor wait sweep --timeout 10m
    """
    quick_wait.wait_for(ids or [], for_any, timeout)
