"""Queuing ended jobs again."""

from collections.abc import Mapping

from msgspec import structs

from governor.batch import needs
from governor.batch.store import store
from governor.batch.store.context import Context
from governor.batch.store.directory import Directory
from governor.batch.store.job import ENDED, FAILURES, BatchJob
from governor.core.errors import Problem


def candidates(
    directory: Directory, words: list[str], failed: bool
) -> tuple[list[BatchJob], set[int]]:
    """Return the jobs to retry, and the numbers of those among them that were given by id."""
    suits = FAILURES if failed else ENDED
    with store.opened(directory) as jobs:
        choice = jobs.groups.choose(words)
        # `--failed` picks from the names, or with no name from every job.
        pool = jobs.named(choice.by_name) if choice.by_name or not failed else jobs.current(*suits)
        chosen = [*jobs.named(choice.by_id), *(job for job in pool if job.state in suits)]
        if failed:
            is_all = not words
            chosen += [job for job in jobs.stranded() if is_all or job.number in choice.by_name]
    return list({job.number: job for job in chosen}.values()), choice.by_id


def check_needs(jobs: list[BatchJob], changes: Mapping[str, float]) -> None:
    """Refuse a change with which a job could never start."""
    if changes.keys() & {"gpus", "gpu_memory", "cpus", "memory", "time_limit"}:
        for job in {job.lane: job for job in jobs}.values():
            needs.check(structs.replace(job.options, **changes), [job.command])


def retry(
    directory: Directory, numbers: list[int], insisted: set[int], changes: Mapping[str, float]
) -> list[int]:
    """Queue jobs again with changed options, and return the numbers of those that are queued.

    If one of `insisted` cannot be, none is.
    """
    with store.opened(directory) as jobs, jobs.transaction():
        for job in jobs.named(insisted):
            if not job.result:
                raise Problem(f"job {job.id} has not ended; `governor rm {job.id}` ends it")
        ended = [job for job in jobs.named(numbers) if job.result]
        ended = list({job.number: job for job in (*ended, *jobs.halted_with(ended))}.values())
        jobs.retry(ended, Context.of_this_process(), changes)
        for job in jobs.named(insisted):
            if job.result:
                raise Problem(f"{job.id} would be {job.result.describe()}; retry that job too")
        return [job.number for job in jobs.named([job.number for job in ended]) if not job.result]
