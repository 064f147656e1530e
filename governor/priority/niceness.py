"""Raising the nice value of a job's processes, and giving it back to those that outlive the job."""

import os
from collections.abc import Iterator
from contextlib import suppress

from governor.core.job import Job
from governor.linux import proc


def _threads(job: Job, processes: list[proc.Process]) -> Iterator[int]:
    for process in processes:
        if proc.may_signal(job.uid, process.pid):  # a child may have run `sudo`
            yield from map(int, proc.entries(f"/proc/{process.pid}/task"))


def apply(job: Job, processes: list[proc.Process]) -> None:
    for thread in _threads(job, processes):
        with suppress(OSError):
            if job.nice > os.getpriority(os.PRIO_PROCESS, thread):
                os.setpriority(os.PRIO_PROCESS, thread, job.nice)


def give_back(job: Job, processes: list[proc.Process]) -> None:
    """Undo `apply`. The kernel lets only root do that, or a user with RLIMIT_NICE."""
    for thread in _threads(job, processes):
        with suppress(OSError):
            if job.nice == os.getpriority(os.PRIO_PROCESS, thread) > job.nice_before:
                os.setpriority(os.PRIO_PROCESS, thread, job.nice_before)
