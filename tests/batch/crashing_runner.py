"""Runs a batch runner, killing it just before its Nth act on the store, an attempt or a job."""

import itertools
import os
import signal
import sys
from contextlib import contextmanager

import governor.batch.run.runner
from governor.batch.store.database import Database
from governor.batch.store.directory import Directory
from governor.cli.batch.runner import main

last, runner = int(sys.argv[1]), os.getpid()
steps = itertools.count(1)
transaction = Database.transaction


def step():
    if os.getpid() == runner and next(steps) == last:
        os.kill(runner, signal.SIGKILL)


@contextmanager
def stepping(database):
    with transaction(database):
        yield
        step()  # before the commit
    step()


ACTS = ("os.mkdir", "os.fork", "os.rmdir", "os.remove")
sys.addaudithook(lambda event, _: event in ACTS and step())
os.register_at_fork(after_in_parent=step)
Database.transaction = stepping
governor.batch.run.runner.IDLE_S = 0
main(str(Directory().path), "j")
