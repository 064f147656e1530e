"""The daemon's answers as files, for a command in a sandbox that forbids Unix sockets.

The command opens the file `knock`, which needs only the right to read. The daemon hears that
through inotify, and writes the files afresh. `public` has what every user may see, and a file named
by uid has one user's own jobs.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from governor.core.errors import Problem
from governor.linux.open_file_locks import flock
from governor.linux.polling import until

DIRECTORY, KNOCK, PUBLIC = "answers", "knock", "public"
OPERATIONS = ("status", "queue", "history")

Entries = list[dict[str, Any]]


class Answers(msgspec.Struct):
    status: dict[str, Any] = {}
    queue: Entries = []
    history: Entries = []


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def refresh(spool: Path, patience: float) -> bool:
    """Have the files written afresh. Returns whether there is a daemon, which locks `knock`."""
    directory = spool / DIRECTORY
    try:
        before, knock = _version(directory / PUBLIC), (directory / KNOCK).open("rb")
    except OSError:
        return False

    def is_answered() -> bool:
        return _version(directory / PUBLIC) != before

    with knock:
        if not until(lambda: is_answered() or flock(knock.fileno(), is_shared=True), patience):
            raise Problem(f"the daemon at {spool} has not answered in {patience:g} s")
    return is_answered()


def read(spool: Path) -> Answers:
    """Put together the files that we may read. In a user namespace our uid would not say which."""
    whole = Answers()
    own: dict[int, dict[str, Any]] = {}
    with suppress(OSError):
        for name in os.listdir(spool / DIRECTORY):
            with suppress(OSError, msgspec.DecodeError):
                if name == PUBLIC or name.isdecimal():
                    part = msgspec.json.decode(
                        (spool / DIRECTORY / name).read_bytes(), type=Answers
                    )
                    if name == PUBLIC:
                        whole.status, whole.queue = part.status, part.queue
                    else:
                        own |= {job["pid"]: job for job in part.queue}
                        whole.history += part.history
    whole.queue = [own.get(job["pid"], job) for job in whole.queue]
    whole.history.sort(key=lambda entry: entry.get("ended", 0))
    return whole
