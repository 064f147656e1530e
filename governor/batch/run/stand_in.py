"""Looking after a job whose supervisor has been killed.

A runner forks a stand-in, which takes the attempt's lock and keeps the time limit. It is not the
job's parent, so it cannot learn the exit status.
"""

import time
from contextlib import suppress
from pathlib import Path

from governor.batch.run import supervisor
from governor.batch.run.clock import Clock
from governor.batch.store.attempt import Attempt, Refusal, Start
from governor.batch.store.directory import Directory
from governor.batch.store.job import BatchJob, State
from governor.linux import proc


def end(attempt: Attempt, start: Start, ending: Refusal, spools: list[Path] | None = None) -> None:
    """End a job that has no supervisor, and note why."""
    with suppress(OSError):  # the disk is full, or someone else is ending it too
        attempt.write(ending)
    pid = start.process[0]  # it leads a Unix session, which its orphans keep
    supervisor.end(
        pid, ending.state, spools, lambda: [p for p in proc.everything() if p.session == pid]
    )


def run(directory: Directory, job: BatchJob, start: Start, spools: list[Path] | None) -> None:
    clock = Clock(start.process[0], spools, job.options.time_limit)
    clock.catch_up()
    while start.is_alive():
        if clock.is_needed and clock.is_up():
            ending = Refusal(State.TIMED_OUT, clock.reason())
            end(Attempt(directory, job.label), start, ending, spools)
        time.sleep(supervisor.WATCH_S)
