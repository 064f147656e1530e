import os
import shlex
import time
from contextlib import suppress
from typing import Annotated, Any

import typer

from governor.batch.directory import Directory
from governor.cli.common import Json, print_json, print_table
from governor.core import text
from governor.jobs import api

FAILURE_LINES = 5
BATCH_ROWS = 20  # of the batch jobs that the daemon has yet to be offered


def _listed(limit: int) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the jobs, and some lines about the batch queue."""
    if not (directory := Directory()).exists():
        return api.ask(api.Request("queue")), []

    from governor.batch import views

    try:
        known = api.ask(api.Request("queue"))
    except api.NoDaemon:
        known = []
    jobs, unlisted, progress, failures = views.queue(directory, known, limit)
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
    return jobs, list(map(text.printable, lines))


def _others_backlogs() -> list[str]:
    with suppress(api.NoDaemon):
        backlogs = api.ask(api.Request("status")).get("backlogs", [])
        return [text.backlog(each) for each in backlogs if each["uid"] != os.geteuid()]
    return []


def queue(
    as_json: Json = False,
    everything: Annotated[
        bool, typer.Option("--all", help="List every batch job by itself, as --json does.")
    ] = False,
) -> None:
    """List the jobs in order, and why each waits.

    \b
    Example:
      governor queue --json
    """
    jobs, footers = _listed(-1 if as_json or everything else BATCH_ROWS)
    if as_json:
        print_json(jobs)
        return
    if jobs:
        print_table(
            ("ID", "USER", "BUILD", "STATE", "AGE", "REASON", "COMMAND"),
            (
                (
                    job["id"],
                    job["user"],
                    job["build"] or "-",
                    job["state"],
                    text.duration(max(0, time.time() - job["started"])),
                    "" if job["state"] == "running" and "group" not in job else job["reason"],
                    text.title(job),
                )
                for job in jobs
            ),
        )
    else:
        print("no jobs")
    for line in (*footers, *_others_backlogs()):
        print(line)
