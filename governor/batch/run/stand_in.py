"""Looking after a job whose supervisor has been killed.

A runner forks a stand-in, which takes the attempt's lock and keeps the time limit. It is not the
job's parent, so it cannot learn the exit status.
"""

import time
from contextlib import suppress
from pathlib import Path

from governor.batch.run import ending, task
from governor.batch.run.clock import WATCH_S, Clock
from governor.batch.store.attempt import Attempt, Refusal, Start
from governor.batch.store.job import BatchJob, State


def run(attempt: Attempt, job: BatchJob, start: Start, spools: list[Path] | None) -> None:
    clock = Clock(start.process[0], spools, job.time_limit)
    clock.catch_up()
    is_at_daemon = False  # its supervisor may have been killed before it could tell
    while start.is_alive():
        is_at_daemon = is_at_daemon or task.tell_daemon(job, start.process[0], False, "", spools)
        clock.change(attempt.time_limit())
        if clock.is_needed and clock.is_up():
            with suppress(OSError):  # the disk is full, or someone else is ending it too
                attempt.write(Refusal(State.TIMED_OUT, clock.reason()))
            ending.end_alone(job, start, State.TIMED_OUT, spools)
        elif refusal := attempt.read(Refusal):
            ending.end_alone(job, start, refusal.state, spools)
        time.sleep(WATCH_S)
