"""Putting jobs in the store, and seeing that they get started."""

import os

from governor.api import api
from governor.batch.store import store
from governor.batch.store.context import Context
from governor.batch.store.directory import START_DAEMON, Directory
from governor.batch.store.groups import stored_name
from governor.batch.store.job import Submission
from governor.batch.store.post import own_key
from governor.core.errors import Problem
from governor.linux.polling import until
from governor.shim import program

DAEMON_S = 20.0  # for a daemon to come up; the jobs are safe whether it does or not
MAX_NAME = 200  # characters
MOST_RUNNERS = 16  # each takes about 20 MB


def checked_name(name: str | None) -> str | None:
    if name and len(name) > MAX_NAME:
        raise Problem(f"--name: give at most {MAX_NAME} characters", status=2)
    return name and stored_name(name)


def check_program(name: bytes) -> None:
    try:
        program.find(name, program.places_of(name))
    except program.CannotRun as problem:
        hint = "; for a shell's command line, use `sh -c`" if b" " in name else ""
        raise Problem(f"{problem}{hint}", problem.status) from None


def working_directory() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        raise Problem("the current directory has been removed; change to another") from None


def submit(directory: Directory, wanted: Submission) -> range:
    check_place(directory)
    with store.opened(directory, create=True) as jobs:
        return jobs.submit(wanted, Context.of_this_process())


def set_at_once(directory: Directory, name: str | None, at_once: int) -> None:
    with store.opened(directory, create=True) as jobs, jobs.transaction():
        jobs.set_at_once(checked_name(name) or "", at_once)
    directory.resume()


def check_place(directory: Directory) -> None:
    """Refuse jobs that could not be run, and looked after, as this process would run them."""
    posts = [post for post in directory.posts() if post.is_attended()] if directory.exists() else []
    if any(post.is_out_of_sight() for post in posts):
        cause = "your batch jobs run in another pid namespace"
    elif len(posts) >= MOST_RUNNERS and own_key() not in {post.key for post in posts}:
        cause = f"your batch jobs run under {len(posts)} other sandboxes or sets of limits"
    else:
        return
    raise Problem(f"{cause}; submit from where you submitted them, or when they have ended")


def start(directory: Directory) -> list[str]:
    """See that a runner and a daemon take up the queue. Returns what the user should be told."""
    notes = []
    try:
        if directory.resume(START_DAEMON):
            from governor.batch.run import logout

            if logout.is_fatal():
                notes.append(logout.ADVICE)
    except OSError as error:
        return [f"the jobs are queued, but their runner cannot start: {error}"]
    obstacle = until(lambda: api.answers() or directory.obstacle(), DAEMON_S)
    if obstacle and isinstance(obstacle, str):
        notes.append(f"the jobs are queued, but cannot start: {obstacle}")
    return notes
