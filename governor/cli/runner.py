"""The entry point of a user's batch runner."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from governor.batch import logout, runner
from governor.batch.directory import JOIN_ONLY, Directory
from governor.cli.daemon_link import DaemonLink
from governor.core.errors import Problem
from governor.jobs import api
from governor.jobs.spool import Spool
from governor.server import startup


def _connect() -> tuple[api.Client, dict[str, Any]]:
    link = DaemonLink(None, [])
    return link.client, link.status


def main(path: str = "", message: str = "") -> None:
    """Be the runner of the queue at `path`, whose lock is on standard input.

    With no arguments, as at boot, only start a runner if this user's queue needs one.
    """
    if not path:
        Directory().resume(JOIN_ONLY)
        return
    lock, nothing = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    runner.reset_signals()
    for spool in api.spools():  # a job may have submitted, and we must not be frozen with it
        with suppress(Problem):
            startup.leave_job_cgroup(Spool(spool))
    logout.leave_login()
    runner.Runner(Directory(Path(path)), _connect, message.encode()).run(lock)
