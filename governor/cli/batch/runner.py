"""The entry point of a user's batch runner."""

import os
from contextlib import suppress
from pathlib import Path

from governor.api import api
from governor.batch.run import logout, runner
from governor.batch.store import lock_holders
from governor.batch.store.directory import JOIN_ONLY, Directory
from governor.batch.store.post import own_key
from governor.core.errors import Problem
from governor.jobs.spool import Spool
from governor.linux import inheritance
from governor.service import startup


def main(path: str = "", message: str = "") -> None:
    """Be a runner of the queue at `path`. The lock of its post is on standard input.

    With no arguments, as at boot, only start a runner if this user's queue needs one.
    """
    if not path:
        Directory().resume(JOIN_ONLY)
        return
    lock, nothing = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    directory = Directory(Path(path))
    post = directory.post(own_key())
    if not post.is_held_by(lock):  # we took so long to start that the post was given up
        os.close(lock)
        if (retaken := post.take()) is None:
            return
        lock = retaken
    runner.reset_signals()
    lock_holders.accept_nudges()
    inheritance.relax(os.getpid())
    for spool in api.spools():  # a job may have submitted, and we must not be frozen with it
        with suppress(Problem):
            startup.leave_job_cgroup(Spool(spool))
    logout.leave_login()
    runner.Runner(directory, post, message.encode()).run(lock)
