"""A `governor wait` or `--follow` inside a job: it must not wait for that job, or what it holds."""

import math
import os
import time
from collections.abc import Collection
from contextlib import suppress

from governor.api import api
from governor.batch.store.attempt import Start, Waiter
from governor.batch.store.groups import Choice
from governor.batch.store.job import BatchJob, Result, State
from governor.batch.store.store import Store
from governor.core.errors import Problem
from governor.core.gpu import Ask
from governor.linux import proc
from governor.shim import protocol

FIRST_REPORT_S, REPORT_EVERY_S = 0.2, 1.0  # a short wait needs no daemon
ENDLESS = (
    "the job around this command has GPUs that an awaited job needs, so the wait would never end; "
    "use `governor run` here, which can borrow them"
)


class EndlessWait(Problem):
    pass


def _job_around(jobs: Store, me: proc.Process) -> BatchJob | None:
    # A job's supervisor is also above its orphans. The nearest counts: a job may start a runner.
    attempts = ((job, jobs.attempt(job)) for job in jobs.in_state(State.OFFERED))
    starts = ((job, each.read(Start)) for job, each in attempts if not each.has(Result))
    owners = {
        each: job for job, start in starts if start for each in (start.process, start.supervisor)
    }
    above = (owners.get((process.pid, process.start)) for process in (me, *proc.ancestors(me)))
    return next(filter(None, above), None)


def put_first(jobs: Store, numbers: list[int]) -> None:
    """Let the jobs that a batch job waits for go first, so that they get what it lends."""
    if (me := proc.find(os.getpid())) and _job_around(jobs, me):
        with suppress(Problem), jobs.transaction():
            waiting = (j for j in jobs.named(numbers) if j.state is not State.HELD)
            jobs.put_first([job.number for job in waiting if jobs.withdraw(job)])
        jobs.directory.tell_runners()


def begin_wait(jobs: Store, choice: Choice) -> BatchJob | None:
    """Return the job that this process is part of, if any. It is about to wait for `choice`."""
    me = proc.find(os.getpid())
    if me is None or (own := _job_around(jobs, me)) is None:
        return None
    for number in sorted(jobs.with_dependents([own.number]) & choice.by_id):
        raise Problem(f"b{number} cannot end before this command, which is part of {own.id}")
    if choice.by_name or not choice.by_id:
        with suppress(OSError):
            jobs.attempt(own).erase(Waiter)
            jobs.attempt(own).write(Waiter((me.pid, me.start)))
    put_first(jobs, choice.numbers)
    return own


def behind(jobs: Store, own: BatchJob) -> set[int]:
    """Return the jobs that cannot end before `own`, while that waits for all the rest.

    Of two jobs that both wait for all, the older one waits for the younger.
    """
    older = (job for job in jobs.in_state(State.OFFERED) if job.number < own.number)
    waiters = ((job.number, jobs.attempt(job).read(Waiter)) for job in older)
    waiting = [number for number, waiter in waiters if waiter and proc.find(*waiter.process)]
    return jobs.with_dependents([own.number, *waiting])


def _report(ask: Ask | None, started: list[int]) -> object:
    with suppress(Problem):  # there is no daemon, or one of an earlier release
        return api.ask(api.Request("waiting", ids=started, gpus=ask))
    return False


class WaitCheck:
    """A command that waits for batch jobs calls this at each look. The daemon is told of it."""

    def __init__(self) -> None:
        self.due_at = time.monotonic() + FIRST_REPORT_S

    def __call__(self, jobs: Store, numbers: Collection[int], without: Collection[int]) -> None:
        if time.monotonic() < self.due_at:
            return
        self.due_at = time.monotonic() + REPORT_EVERY_S
        starts = [(job, jobs.attempt(job).read(Start)) for job in jobs.awaited(numbers, without)]
        started = [start.process[0] for _, start in starts if start]
        asks = {job.options.gpu_ask for job, start in starts if not start} - {None}
        if (is_endless := _report(None, started)) is None:  # this command is in no job
            self.due_at = math.inf
        elif is_endless or any(_report(ask, []) for ask in asks):
            raise EndlessWait(ENDLESS, protocol.EXIT_REFUSED)
