import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from governor.batch.store.directory import Directory
from governor.cli.batch import submit
from governor.cli.batch.submit import (
    Cpus,
    GpuMemory,
    Gpus,
    KillAfter,
    MaxFails,
    MaxMemory,
    Memory,
    Retries,
    TimeLimit,
)
from governor.cli.common import BatchIds, Json
from governor.cli.running import confirm, say
from governor.cli.selection import Touched, print_touched
from governor.core import text
from governor.core.errors import Problem

if TYPE_CHECKING:
    from governor.batch.store.job import BatchJob


def _confirm(jobs: list["BatchJob"]) -> None:
    """Ask before running failures from several places: an old one may overwrite a good result."""
    origins = Counter((job.lane.name, job.directory) for job in jobs)
    if len(origins) < 2 or not (sys.stdin and sys.stdin.isatty()):
        return
    for (name, directory), count in origins.items():
        named = f" named {name}" if name else ""
        say(f"{text.count(count, 'job')}{named} in {directory.decode(errors='backslashreplace')}")
    confirm(f"Run all {len(jobs)} again?", "nothing was queued; give a name or ids to choose")


def retry(
    context: typer.Context,
    ids: BatchIds = None,
    failed: Annotated[
        bool,
        typer.Option(
            "--failed",
            help="Only jobs that failed, ran out of memory or time, or were interrupted.",
        ),
    ] = False,
    cpus: Cpus = None,
    memory: Memory = None,
    max_memory: MaxMemory = None,
    gpus: Gpus = None,
    gpu_memory: GpuMemory = None,
    time_limit: TimeLimit = None,
    retries: Retries = None,
    max_fails: MaxFails = None,
    kill_after: KillAfter = None,
    as_json: Json = False,
) -> None:
    """Queue batch jobs again, under the same ids.

    The jobs that were skipped because of them, or by --max-fails, come back too.

    \b
    Examples:
      governor retry b7
      governor retry --failed sweep --time-limit 2h
    """
    from governor.batch import retrying, submission

    if not (ids or failed):
        raise Problem("no job was named; give ids, names or --failed", status=2)
    directory = Directory()
    submission.check_place(directory)
    jobs, insisted = retrying.candidates(directory, ids or [], failed)
    if not ids:
        _confirm(jobs)
    changes = submit.given(context, "ids", "failed", "as_json")
    retrying.check_needs(jobs, changes)
    numbers = retrying.retry(directory, [job.number for job in jobs], insisted, changes)
    for note in submission.start(directory) if numbers else []:
        say(note)
    print_touched(Touched(numbers), "queued", as_json)
