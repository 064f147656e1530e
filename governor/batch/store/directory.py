"""Where a user's batch queue is kept, and how its runners are woken or started.

Every command imports this, so it imports little.
"""

import os
from contextlib import suppress
from pathlib import Path

from governor.batch.store.post import Post, own_key
from governor.config import paths
from governor.config.machine import Machines
from governor.shim import files

LOOK = b"l"  # to a runner: something has changed
START_DAEMON = b"s"  # the same, and it may start a daemon even after `ctl stop`
JOIN_ONLY = b"j"  # to a new runner: a service is starting the daemon, so wait for that one


def sync(directory: Path) -> None:
    """Make a directory's entries survive a power cut."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Directory:
    """One machine's queue. A home directory may be shared between machines."""

    def __init__(self, path: Path | None = None) -> None:
        state = path.parent.parent if path else paths.user_state()
        self.machines = Machines(state)
        self.path = path or state / "batch" / self.machines.name()
        self.database = self.path / "jobs.db"
        self.reserve = self.path / "reserve"  # disk space for `rm` and `clean` to work in
        self.attempts = self.path / "attempts"
        self.outputs = self.path / "output"
        self.runners = self.path / "runners"
        self.first_pipe = self.path / "wake"  # the first format's sign that there may be work
        self.problem = self.path / "problem"  # why a runner can start nothing just now
        self.errors = self.path / "errors"
        if path is None and self.exists():
            self.machines.claim(self.path.name)

    def exists(self) -> bool:
        """Whether this user has a queue. After `su`, HOME can still be another user's."""
        try:
            return self.database.stat().st_uid == os.geteuid()
        except OSError:
            return False

    def create(self) -> None:
        for each in (*self.path.parents[1::-1], self.path, self.attempts, self.outputs):
            each.mkdir(0o700, parents=True, exist_ok=True)
        # Not opened if it exists: closing it would drop this process's SQLite locks.
        with suppress(FileExistsError):
            self.database.touch(0o600, exist_ok=False)
            self.machines.claim(self.path.name)
            sync(self.path.parent)

    def output(self, number: int) -> Path:
        return self.outputs / f"b{number}"

    def trigger(self, supervisor: tuple[int, int]) -> Path:
        """Return a file whose size is the number of the job that a supervisor is about to spawn.

        The new process empties it before its exec, so it tells whether that job has started.
        """
        return self.runners / "{}.{}.trigger".format(*supervisor)

    def obstacle(self) -> str:
        """Return a runner's reason for starting nothing, if it has one."""
        return files.read(str(self.problem)).decode(errors="replace")

    def post(self, key: str) -> Post:
        return Post(self.runners, key)

    def posts(self) -> list[Post]:
        """List the posts for which there may be work."""
        try:
            return [self.post(name) for name in os.listdir(self.runners) if "." not in name]
        except FileNotFoundError:
            return []

    def expect_work(self, key: str) -> None:
        if self.post(key).open():
            sync(self.runners)
            sync(self.path)

    def tell_runners(self) -> None:
        for post in self.posts():
            post.tell(LOOK)

    def resume(self, message: bytes = LOOK) -> bool:
        """Wake the runners, and start one if it is needed. Returns whether it started one."""
        if not self.exists() or not ((posts := self.posts()) or self.first_pipe.exists()):
            return False
        if message == START_DAEMON:
            self.problem.unlink(missing_ok=True)  # the runner is about to try again
        vacant = {post.key for post in posts if not post.is_attended()}
        for post in posts:
            post.tell(message)
        if len(vacant) == len(posts):
            return self._start_runner(self.post(own_key()), message)
        # Those that work take over the jobs of the others, but a job is best run from its own post.
        is_needed = bool(vacant) and (key := own_key()) in vacant
        return is_needed and self._start_runner(self.post(key), message)

    def _start_runner(self, post: Post, message: bytes) -> bool:
        if (lock := post.take()) is None:
            return False

        from governor.linux import helpers

        try:
            with open(os.open(self.errors, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)) as log:
                command = helpers.python("governor", "runner", self.path, message.decode())
                runner = helpers.start(command, stdin=lock, stdout=log, stderr=log)
            post.sign(lock, runner.pid)
        finally:
            os.close(lock)
        return True
