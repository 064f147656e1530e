"""Letting jobs go with no daemon to do it: for the guardian, `thaw --all`, and damaged spools."""

import os
import signal
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from governor.core.errors import Problem
from governor.core.job import Job
from governor.freezer import Freezer
from governor.jobs import job_cgroups
from governor.jobs.job_processes import JobProcesses
from governor.jobs.spool import Spool, log
from governor.linux import proc
from governor.linux.endings import Ending
from governor.linux.polling import until
from governor.memory import oom_score
from governor.priority import cpu_groups, niceness
from governor.priority.cpu_groups import Group
from governor.shim import protocol

LOCK_PATIENCE_S = 10.0  # a guardian holds the lock while it lets jobs go


@contextmanager
def logging_errors(pid: int) -> Iterator[None]:
    """Log an error with one job, so that it does not stall the rest."""
    try:
        yield
    except OSError as error:
        log.error("job %d: %s", pid, error)


def is_shim(job: Job) -> bool:
    """Check whether the job has yet to exec. Its record can lag, if the daemon died or hung."""
    process = proc.find(job.pid, job.start)
    return process is not None and process.image == job.shim_image


def release(job: Job) -> None:
    """Make the job an ordinary process again. A shim asks once more, and with no daemon it runs."""
    processes = JobProcesses()
    with logging_errors(job.pid):
        try:
            if job.removed:
                end(job, lambda: processes.of(job), signal.SIGKILL)
            Freezer(processes).thaw(job)
            oom_score.give_back(job)
            if job.nice:
                niceness.give_back(job, processes.of(job))
            if job.cgroup:
                job_cgroups.dissolve(job.cgroup)
        finally:
            if is_shim(job):
                proc.send(job.pid, job.start, protocol.WAKE)


def end(
    job: Job, members: Callable[[], list[proc.Process]], number: int = signal.SIGTERM
) -> Ending:
    """Signal a removed job. A shim exits by itself, and first cancels what it has in Slurm."""
    is_alone = is_shim(job)
    ending = Ending(job.uid, lambda _: (p for p in members() if p.pid == job.pid or not is_alone))
    ending.send(*(protocol.REMOVED, protocol.WAKE) if is_alone else [number])
    return ending


def release_unreadable(spool: Spool, pid: int, start: int, has_cgroup: bool) -> None:
    """Continue a job whose record is lost, even if it may be the user who stopped it."""
    if not has_cgroup:
        job = Job(pid=pid, start=start, uid=0, argv=["?"], build=0, seniority=(0, 0), since=0.0)
        for process in reversed(JobProcesses().of(job)):
            proc.send(
                process.pid, process.start, signal.SIGCONT if process.stopped else protocol.WAKE
            )
    spool.delete(pid, start)


def recover(spool: Spool) -> list[Job]:
    """Return the spool's readable jobs in queue order, and release every other job."""
    records = list(spool.records())
    jobs = sorted((job for _, _, job in records if job), key=lambda job: job.order)
    strays = sweep(spool, keep={job.cgroup for job in jobs})
    for pid, start, job in records:
        if job is None:
            release_unreadable(spool, pid, start, has_cgroup=pid in strays)
    return jobs


def sweep(spool: Spool, keep: Collection[str | None] = ()) -> set[int]:
    """Dissolve this spool's cgroups, found by their tag alone. Returns their jobs' pids."""
    swept = set()
    oldest_first = sorted(job_cgroups.of_spool(spool.path), key=lambda found: (found[2], found[1]))
    for directory, pid, start in oldest_first:
        if directory in keep:
            continue
        # Anyone with a delegated cgroup can make this name; only a member vouches for the pid.
        is_member = pid in job_cgroups.pids_in(directory)
        with logging_errors(pid):
            job_cgroups.dissolve(directory)
        if is_member:
            proc.send(pid, start, protocol.WAKE)
            swept.add(pid)
    return swept


def release_all(spool: Spool, jobs: Iterable[Job]) -> None:
    # Thawing is quick and dissolving is not, so no job waits for the others' cgroups to go.
    freezer = Freezer(JobProcesses())
    jobs = sorted(jobs, key=lambda job: job.order)
    for job in jobs:
        if job.launched and not job.removed:
            with logging_errors(job.pid):
                freezer.thaw(job)
    for job in jobs:
        release(job)
        spool.delete(job.pid, job.start)


def restore_priorities(groups: Iterable[Group]) -> None:
    for group in groups:
        with suppress(BlockingIOError):
            until(partial(cpu_groups.restore, group), LOCK_PATIENCE_S, BlockingIOError)


def forget_priorities(spool: Spool, groups: Iterable[Group]) -> None:
    """Restore groups for good. Needs the lock."""
    restore_priorities(groups)
    with suppress(OSError):
        (spool.path / "lowered").unlink()


def thaw_without_daemon(path: Path, patience: float = LOCK_PATIENCE_S) -> int:
    """Let go of every job of a spool, even a deleted one. Returns how many there were."""
    spool = Spool(path)
    if not spool.path.exists():
        return len(sweep(spool))
    if spool.path.stat().st_uid == 0 != os.geteuid():  # the system's spool, and not ours to open
        return 0
    spool.check()
    with suppress(OSError):  # read-only: then no daemon can start there either
        if not spool.lock(patience):
            raise Problem(f"a daemon holds {spool.path}/lock but does not answer; kill it first")
    try:
        jobs = recover(spool)
        release_all(spool, jobs)
        forget_priorities(spool, spool.lowered())
    finally:
        spool.unlock()
    return len(jobs)
