"""Aiming the OOM killer at some processes, and undoing that. earlyoom follows the same score."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

from governor.core.job import Aim, Job
from governor.jobs.job_cgroups import MAX_PASSES
from governor.linux import proc
from governor.shim import files

AIMED = 997  # nearly the highest `oom_score_adj`, and so unusual that we know it for ours
UNKILLABLE = -1000
CAPABILITY_VERSION_3, CAP_SYS_RESOURCE = 0x20080522, 24

Key = tuple[int, int]  # a pid and its start
Score = tuple[int, int, int]  # a pid, its start, and its `oom_score_adj`

_libc = ctypes.CDLL(None)


@contextmanager
def _unprivileged() -> Iterator[None]:
    """Lay aside this thread's CAP_SYS_RESOURCE, with which each write would become a floor."""
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # the first is the low half of the effective set
    _libc.capget(header, sets)
    effective = sets[0]
    sets[0] &= ~(1 << CAP_SYS_RESOURCE)
    _libc.capset(header, sets)
    try:
        yield
    finally:
        sets[0] = effective
        _libc.capset(header, sets)


def _read(pid: int) -> int | None:
    content = files.read(f"/proc/{pid}/oom_score_adj")
    return int(content) if content else None


def _write(scores: list[Score]) -> None:
    with _unprivileged():
        for pid, start, score in scores:
            with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as file:
                if proc.find(pid, start):  # so the file is this process's, and stays so
                    file.write(b"%d" % score)


def to_raise(job: Job, processes: list[proc.Process]) -> list[Score]:
    """Return the present scores of those processes that are not yet aimed at, and may be."""
    return [
        (process.pid, process.start, score)
        for process in processes
        if (score := _read(process.pid)) is not None
        and UNKILLABLE < score < AIMED
        and proc.may_signal(job.uid, process.pid)  # a child may have run `sudo`
    ]


def raise_for(scores: list[Score]) -> None:
    _write([(pid, start, AIMED) for pid, start, _ in scores])


def _earlier_score(process: proc.Process, job: Job, aim: Aim, others: set[Key]) -> int | None:
    """Return the score that a process would have without this aim, or None if it is not from it."""
    earlier = {(pid, start): score for pid, start, score in aim.scores}
    is_younger = process.start >= aim.since
    for each in (process, *(proc.ancestors(process) if is_younger else ())):
        if (key := (each.pid, each.start)) in earlier or key in others:
            return earlier.get(key)
    owner = proc.credentials(process.pid)  # an orphan is known only by its age and its owner
    return aim.scores[0][2] if is_younger and owner and owner.real == job.uid else None


def give_back(job: Job, among: Iterable[Job] = ()) -> None:
    """Undo a job's aim, also for what has inherited it and may since have left the job.

    The aims of the other jobs `among` those given stay.
    """
    if (aim := job.aim) is None:
        return
    others = {score[:2] for each in among if each.aim for score in each.aim.scores}
    seen: set[int] = set()
    for _ in range(MAX_PASSES):  # one may fork before it is written to
        fresh = {pid for pid in psutil.pids() if pid not in seen and _read(pid) == AIMED}
        found = [
            (process.pid, process.start, score)
            for process in filter(None, map(proc.find, fresh))
            if (score := _earlier_score(process, job, aim, others)) is not None
        ]
        if not found:
            return
        _write(found)
        seen |= fresh
