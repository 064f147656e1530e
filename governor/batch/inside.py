"""Keeping a `governor wait` or `--follow` inside a batch job from waiting for that job."""

import os
from contextlib import suppress

from governor.api import api
from governor.batch.store.attempt import Start, Waiter
from governor.batch.store.groups import Choice
from governor.batch.store.job import PENDING, BatchJob, State
from governor.batch.store.store import Store
from governor.core.errors import Problem
from governor.linux import proc


def _job_around(jobs: Store, me: proc.Process) -> BatchJob | None:
    # A job's supervisor is also above its orphans. The nearest counts: a job may start a runner.
    starts = ((job, jobs.attempt(job).read(Start)) for job in jobs.in_state(State.OFFERED))
    owners = {
        each: job for job, start in starts if start for each in (start.process, start.supervisor)
    }
    above = (owners.get((process.pid, process.start)) for process in (me, *proc.ancestors(me)))
    return next(filter(None, above), None)


def _make_way(jobs: Store, own: BatchJob, numbers: list[int]) -> None:
    """Lend a job's CPUs and memory. The jobs that it waits for go first, so that they get them."""
    chosen = jobs.named(numbers)
    if chosen and all(job.state not in PENDING or job.number == own.number for job in chosen):
        return
    if queued := [job.number for job in chosen if job.state is State.QUEUED]:
        with suppress(Problem), jobs.transaction():
            jobs.put_first(queued)
    if start := jobs.attempt(own).read(Start):
        with suppress(Problem):  # it then lends once the daemon sees that it is idle
            api.ask(api.Request("lend", ids=[start.process[0]]))


def begin_following(jobs: Store, numbers: list[int]) -> None:
    if (me := proc.find(os.getpid())) and (own := _job_around(jobs, me)):
        _make_way(jobs, own, numbers)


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
    _make_way(jobs, own, choice.numbers)
    return own


def behind(jobs: Store, own: BatchJob) -> set[int]:
    """Return the jobs that cannot end before `own`, while that waits for all the rest.

    Of two jobs that both wait for all, the older one waits for the younger.
    """
    older = (job for job in jobs.in_state(State.OFFERED) if job.number < own.number)
    waiters = ((job.number, jobs.attempt(job).read(Waiter)) for job in older)
    waiting = [number for number, waiter in waiters if waiter and proc.find(*waiter.process)]
    return jobs.with_dependents([own.number, *waiting])
