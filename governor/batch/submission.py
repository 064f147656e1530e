"""What `submit` and `retry` do before and after they change the store."""

import time

from governor.batch.directory import START_DAEMON, Directory
from governor.batch.post import own_key
from governor.core.errors import Problem
from governor.jobs import api

DAEMON_S = 20.0  # for a daemon to come up; the jobs are safe whether it does or not
POLL_S = 0.01
MOST_RUNNERS = 16  # each takes about 20 MB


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
