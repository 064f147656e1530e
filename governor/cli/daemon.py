import gc
import os
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from governor.cli.common import Interval, Limit, MaxTime, parsed
from governor.config import paths
from governor.core import values
from governor.shim import locate

PolicyChoice = Literal["adaptive", "classic"]
FreezerChoice = Literal["auto", "cgroup", "signal"]


def daemon(
    limit: Limit = None,
    max_time: MaxTime = None,
    interval: Interval = None,
    policy: Annotated[PolicyChoice | None, typer.Option(help="How to decide what runs.")] = None,
    freezer: Annotated[FreezerChoice | None, typer.Option(help="How to pause a job.")] = None,
    grace: Annotated[
        float | None,
        parsed(values.time, "TIME", "--grace", help="How long jobs wait for a new daemon."),
    ] = None,
    spool: Annotated[Path | None, typer.Option(metavar="DIR", help="The spool directory.")] = None,
    config_file: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="The config file.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Log what would be done, and hold nothing back.")
    ] = False,
    for_shells: Annotated[bool, typer.Option("--for-shells", hidden=True)] = False,
) -> None:
    """Run the daemon in the foreground.

    \b
    Example:
      governor daemon -L 8
    """
    gc.disable()  # until the daemon is ready; its start makes many objects, and no garbage
    from governor.config import loading
    from governor.daemon import serve
    from governor.systemd import systemd

    flags = {
        "limit": limit,
        "max_time": max_time,
        "interval": interval,
        "policy": policy,
        "freezer": freezer,
        "grace": grace,
    }
    if for_shells:  # it must outlive the terminal that started it
        systemd.enter_own_scope("governor-daemon")
    default = paths.user_config() if for_shells else paths.default_config()
    path = Path(os.path.abspath(config_file or default))
    spool = spool or Path(os.fsdecode(locate.spools()[0 if os.geteuid() == 0 else -1]))
    serve(spool, partial(loading.load, path, config_file is not None, flags), dry_run, for_shells)
