"""Keeping a `governor wait` inside a batch job from waiting for that job."""

import os
from contextlib import suppress

from governor.batch.attempt import Start, Waiter
from governor.batch.groups import Choice
from governor.batch.job import BatchJob, State
from governor.batch.store import Store
from governor.core.errors import Problem
from governor.kernel import proc


def begin_wait(jobs: Store, choice: Choice) -> BatchJob | None:
    """Return the job that this process is part of, if any. It is about to wait for `choice`."""
    if (me := proc.find(os.getpid())) is None:
        return None
    # A job's supervisor is also above its orphans. The nearest counts: a job may start a runner.
    starts = ((job, jobs.attempt(job).read(Start)) for job in jobs.in_state(State.OFFERED))
    owners = {
        each: job for job, start in starts if start for each in (start.process, start.supervisor)
    }
    above = (owners.get((process.pid, process.start)) for process in (me, *proc.ancestors(me)))
    if (own := next(filter(None, above), None)) is None:
        return None
    for number in sorted(jobs.with_dependents([own.number]) & choice.by_id):
        raise Problem(f"b{number} cannot end before this command, which is part of {own.id}")
    if choice.by_name or not choice.by_id:
        with suppress(OSError):
            jobs.attempt(own).erase(Waiter)
            jobs.attempt(own).write(Waiter((me.pid, me.start)))
    return own


def behind(jobs: Store, own: BatchJob) -> set[int]:
    """Return the jobs that cannot end before `own`, while that waits for all the rest.

    Of two jobs that both wait for all, the older one waits for the younger.
    """
    older = (job for job in jobs.in_state(State.OFFERED) if job.number < own.number)
    waiters = ((job.number, jobs.attempt(job).read(Waiter)) for job in older)
    waiting = [number for number, waiter in waiters if waiter and proc.find(*waiter.process)]
    return jobs.with_dependents([own.number, *waiting])
