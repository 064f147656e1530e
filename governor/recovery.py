"""Letting jobs go with no daemon to do it: for the guardian, `thaw --all`, and damaged spools."""

import os
import signal
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from governor import freezer, proc, protocol
from governor.errors import Problem
from governor.job import Job
from governor.spool import Spool, log

LOCK_PATIENCE_S = 10.0  # a guardian holds the lock while it lets jobs go


@contextmanager
def carrying_on(pid: int) -> Iterator[None]:
    """One bad job never stalls the rest."""
    try:
        yield
    except OSError as error:
        log.error("job %d: %s", pid, error)


def is_shim(job: Job) -> bool:
    """Whether the job has yet to exec. Its record can lag, if the daemon died or hung."""
    process = proc.find(job.pid, job.start)
    return process is not None and process.image == job.shim_image


def release(job: Job) -> None:
    """Make the job an ordinary process again. A shim asks once more, and with no daemon it runs."""
    freezers = freezer.Freezers()
    with carrying_on(job.pid):
        try:
            if job.removed:
                terminate(job, freezers.of(job), signal.SIGKILL)
            freezers.of(job).thaw(job)
            if job.cgroup:
                freezer.dissolve(job.cgroup)
        finally:
            if is_shim(job):
                proc.send(job.pid, job.start, protocol.WAKE)


def terminate(job: Job, back_end: freezer.Freezer, number: int) -> list[proc.Process]:
    """Signal a removed job, and return the processes that were told."""
    processes = [p for p in back_end.processes(job) if proc.may_signal(job.uid, p.pid)]
    numbers: tuple[int, ...] = (number,)
    if is_shim(job):
        # It exits by itself, with its own status, and first cancels what it has in Slurm.
        processes = [process for process in processes if process.pid == job.pid]
        numbers = (protocol.REMOVED, protocol.WAKE)
    # A stopped process would never act on the signal, so here alone we continue the user's stop.
    for process in processes:
        proc.send(process.pid, process.start, *numbers, *[signal.SIGCONT] * process.stopped)
    return processes


def release_unreadable(spool: Spool, pid: int, start: int, has_cgroup: bool) -> None:
    """With its record gone we cannot tell our stop from the user's, and stranding is the worse."""
    if not has_cgroup:
        job = Job(pid=pid, start=start, uid=0, argv=["?"], build=0, seniority=(0, 0), since=0.0)
        for process in reversed(freezer.Freezers().signals.processes(job)):
            proc.send(
                process.pid, process.start, signal.SIGCONT if process.stopped else protocol.WAKE
            )
    spool.delete(pid, start)


def recover(spool: Spool) -> list[Job]:
    """The spool's readable jobs in queue order; every other trace of a job is released."""
    records = list(spool.records())
    jobs = sorted((job for _, _, job in records if job), key=lambda job: job.rank)
    strays = sweep(spool, keep={job.cgroup for job in jobs})
    for pid, start, job in records:
        if job is None:
            release_unreadable(spool, pid, start, has_cgroup=pid in strays)
    return jobs


def sweep(spool: Spool, keep: Collection[str | None] = (), only_dead: bool = False) -> set[int]:
    """Dissolve this spool's cgroups, found by their tag alone. Returns their jobs' pids."""
    swept = set()
    for folder, pid, start in sorted(freezer.job_cgroups(spool.path), key=lambda c: (c[2], c[1])):
        if folder in keep or (only_dead and proc.find(pid, start)):
            continue
        # Anyone with a delegated cgroup can make this name; only a member vouches for the pid.
        is_member = pid in freezer.pids_in(folder)
        with carrying_on(pid):
            freezer.dissolve(folder)
        if is_member:
            proc.send(pid, start, protocol.WAKE)
            swept.add(pid)
    return swept


def release_all(spool: Spool, jobs: Iterable[Job]) -> None:
    # Thawing is quick and dissolving is not, so no job waits for the others' cgroups to go.
    freezers = freezer.Freezers()
    jobs = sorted(jobs, key=lambda job: job.rank)
    for job in jobs:
        if job.launched and not job.removed:
            with carrying_on(job.pid):
                freezers.of(job).thaw(job)
    for job in jobs:
        release(job)
        spool.delete(job.pid, job.start)


def thaw_without_daemon(path: Path) -> int:
    """Let go of every job of a spool, even a deleted one. Returns how many there were."""
    spool = Spool(path)
    if not spool.path.exists():
        return len(sweep(spool))
    if spool.path.stat().st_uid == 0 != os.geteuid():  # the system's spool, and not ours to open
        return 0
    spool.check()
    with suppress(OSError):  # read-only: then no daemon can start there either
        if not spool.lock(LOCK_PATIENCE_S):
            raise Problem(f"a daemon holds {spool.path}/lock but does not answer; kill it first")
    jobs = recover(spool)
    release_all(spool, jobs)
    return len(jobs)
