"""What `submit` and `retry` do before and after they change the store."""

import os
import time

from governor.batch import limits
from governor.batch.directory import START_DAEMON, Directory
from governor.core.errors import Problem
from governor.jobs import api

DAEMON_S = 20.0  # for a daemon to come up; the jobs are safe whether it does or not
POLL_S = 0.01


def check_limits(directory: Directory) -> None:
    """Refuse jobs that would run under other cgroup limits than this process has."""
    if (runner := directory.runner()) is None:
        return
    if limit := limits.escaped_by(runner, limits.of(os.getpid())):
        cause = f"your batch jobs run outside {limit}, which binds this command"
    elif limit := limits.escaped_by(os.getpid(), limits.of(runner)):
        cause = f"your batch jobs run under {limit}, which does not bind this command"
    else:
        return
    raise Problem(f"{cause}; submit from where you submitted them, or when they have ended")


def start(directory: Directory) -> list[str]:
    """See that a runner and a daemon take up the queue. Returns what the user should be told."""
    notes = []
    try:
        if directory.resume(START_DAEMON):
            from governor.batch import logout

            if logout.is_fatal():
                notes.append(logout.ADVICE)
    except OSError as error:
        return [f"the jobs are queued, but their runner cannot start: {error}"]
    deadline = time.monotonic() + DAEMON_S
    while not api.answers() and time.monotonic() < deadline:
        if obstacle := directory.obstacle():
            return [*notes, f"the jobs are queued, but cannot start: {obstacle}"]
        time.sleep(POLL_S)
    return notes
