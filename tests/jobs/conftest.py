"""A registry with real processes and a real spool, but no daemon."""

import asyncio
import inspect
import os
import subprocess
import time

import pytest

from governor.core.job import Job, State
from governor.freezer import Freezer
from governor.jobs.guardian import Pulse
from governor.jobs.job_processes import JobProcesses
from governor.jobs.registry import Registry
from governor.jobs.spool import Spool
from governor.linux import proc
from tests.machine import PATIENCE_S, POLL_S


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run an `async def` test on an event loop of its own."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


async def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        await asyncio.sleep(POLL_S)


class FakeGuardian:
    def __init__(self):
        self.pulse = Pulse(0.0, armed=False)
        self.noted = set()
        self.note, self.forget = self.noted.add, self.noted.discard

    def arm(self):
        self.beat(armed=True)

    def beat(self, armed):
        self.pulse.armed = armed


class Bench:
    def __init__(self, directory):
        self.directory = directory
        self.spool = Spool(directory / "spool")
        self.spool.create()
        self.guardian = FakeGuardian()
        self.processes = JobProcesses()
        self.registry = Registry(self.spool, Freezer(self.processes), self.guardian)
        self.children = {}

    def start(self, script="echo; exec sleep 1000", **fields):
        """Make a running job of a script, once it has printed a line."""
        child = subprocess.Popen(
            ["sh", "-c", script], cwd=self.directory, stdout=subprocess.PIPE, start_new_session=True
        )
        self.children[child.pid] = child
        child.stdout.readline()
        start = proc.find(child.pid).start
        given = {"uid": os.geteuid(), "argv": ["sh"], "seniority": (start, child.pid)} | fields
        job = Job(pid=child.pid, start=start, build=child.pid, since=time.monotonic(), **given)
        self.registry.add(job)
        self.registry.admit(job, "for the test")
        assert job.state is State.RUNNING
        return job

    def recorded(self):
        return {pid: job.state for pid, _, job in self.spool.records()}


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    for child in bench.children.values():
        with child:
            if child.poll() is None:
                os.killpg(child.pid, 9)
