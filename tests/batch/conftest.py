import os
from contextlib import suppress

import pytest

from governor.api import api
from governor.batch.store.directory import Directory
from governor.batch.store.post import own_key
from governor.shim import files
from tests.machine import until

GATE = "until [ -e go ]; do sleep 0.02; done"  # a job's wait for the test


class Queue:
    """One user's batch queue, used through the commands."""

    def __init__(self, machine, uid=None):
        self.machine = machine
        self.options = {"uid": uid}
        state = machine.state_directory
        if uid is not None:
            home = machine.work / f"home-{uid}"
            home.mkdir()
            os.chown(home, uid, uid)
            self.options["env"] = {"HOME": str(home)}
            state = home / ".local/state/governor"
        self.directory = Directory(state / "batch" / os.uname().nodename)

    def __call__(self, *arguments, **options):
        return self.machine.governor(*arguments, **self.options | options).stdout

    def json(self, *arguments):
        return self.machine.json(*arguments, **self.options)

    def refusal(self, *arguments, **options):
        return self.machine.refusal(*arguments, **self.options | options)

    def submit(self, script, *flags, **options):
        return self("submit", *flags, "sh", "-c", script, **options).strip()

    def submit_lines(self, *scripts):
        (self.machine.work / "jobs").write_text("".join(f"{script}\n" for script in scripts))
        return self("submit", "--file", "jobs").split()

    def listed(self):
        return {job["id"]: job for job in self.json("queue")}

    def ended(self):
        return {job["id"]: job for job in self.json("history")["jobs"]}

    def outcomes(self):
        return {id_: job["outcome"] for id_, job in self.ended().items()}

    def pid(self, id_, state):
        """Wait until the daemon has a job in this state, and return its key in `machine.jobs`."""

        def look():
            job = self.listed().get(id_, {})
            if job.get("state") != state or job["pid"] or state == "running":
                return job.get("state") == state and job["pid"]
            with suppress(api.NoDaemon):
                return (key := f"{job['user']}/{id_}") in self.machine.jobs() and key
            return None

        return until(look, f"{id_} to be {state}")

    def notes(self):
        return b"".join(map(files.read, map(str, self.directory.attempts.iterdir())))

    def runner(self):
        return until(self.runners, "the runner")[0]

    def runners(self):
        listening = (post.runner() for post in self.directory.posts() if post.tell(b""))
        return [runner.pid for runner in listening if runner]

    def take_post(self):
        """Keep `submit` from starting a runner, until the descriptor is closed."""
        self.directory.create()
        post = self.directory.post(own_key())
        lock = until(post.take)
        post.sign(lock, os.getpid())
        return lock

    def open_gate(self):
        (self.machine.work / "go").touch()


@pytest.fixture
def queue(plain):
    queue = Queue(plain)
    yield queue
    if queue.directory.errors.exists():
        assert queue.directory.errors.read_text() == ""
