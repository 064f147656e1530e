import os
import shlex
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from governor.api import api
from governor.batch.store.directory import Directory
from governor.cli import lookup
from governor.cli.common import Ids, Json, print_json, print_table
from governor.core import text
from governor.report import view

if TYPE_CHECKING:
    from governor.batch.views import Queue

FAILURE_LINES = 5
BATCH_ROWS = 20  # of the batch jobs that the daemon has yet to be offered


def _footers(listed: "Queue") -> list[str]:
    """Return some lines about the user's batch queue."""
    from governor.batch import views

    _, unlisted, progress, failures = listed
    lines = [
        f"{name or 'unnamed jobs'}: {figures['failed']} of {sum(figures.values())} failed; "
        f"see `governor log --failed --tail 5{name and ' ' + shlex.quote(name)}`"
        for name, figures in list(failures.items())[:FAILURE_LINES]
    ]
    if len(failures) > FAILURE_LINES:
        lines.append("more have failed; see `governor history --failed`")
    if progress["running"] or progress["waiting"]:
        more = f"; --all lists {unlisted} more" if unlisted else ""
        lines.append(f"batch jobs: {views.summary(progress)}{more}")
    return list(map(text.printable, lines))


def _print_jobs(jobs: list[view.Pending]) -> None:
    if not jobs:
        print("no jobs")
        return
    print_table(
        ("ID", "USER", "BUILD", "STATE", "AGE", "GPU", "REASON", "COMMAND"),
        (
            (j.id, j.user, j.build or "-", j.state, j.age, j.gpu_text, j.remark, j.title)
            for j in jobs
        ),
    )


def queue(
    ids: Ids = None,
    as_json: Json = False,
    everything: Annotated[
        bool, typer.Option("--all", help="List every batch job by itself, as --json does.")
    ] = False,
) -> None:
    """List the jobs in order, or only these, and why each waits.

    \b
    Examples:
      governor queue --json
      governor queue sweep
    """
    from governor.batch import views

    if ids:
        jobs = [job for job in lookup.jobs(ids, with_ended=False) if isinstance(job, view.Pending)]
        (print_json if as_json else _print_jobs)(jobs)
        return
    if not (directory := Directory()).exists():  # batch jobs can be listed with no daemon
        api.status()
    listed = views.queue(directory, view.queue(), -1 if as_json or everything else BATCH_ROWS)
    if as_json:
        print_json(listed.jobs)
        return
    _print_jobs(listed.jobs)
    for line in _footers(listed):
        print(line)
    with suppress(api.NoDaemon):
        for backlog in api.status()["backlogs"]:
            if backlog["uid"] != os.geteuid():
                print(text.backlog(backlog))
