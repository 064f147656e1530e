import os
import time
from contextlib import suppress
from typing import Annotated, Any

import typer

from governor.batch.directory import Directory
from governor.cli.common import Json, print_json, print_table
from governor.core import text
from governor.jobs import api

BATCH_ROWS = 20  # of the batch jobs that the daemon has yet to be offered


def _listed(limit: int) -> tuple[list[dict[str, Any]], str]:
    """Return the jobs, and a line about the batch queue."""
    if not (directory := Directory()).exists():
        return api.ask(api.Request("queue")), ""

    from governor.batch import views

    try:
        known = api.ask(api.Request("queue"))
    except api.NoDaemon:
        known = []
    jobs, unlisted, progress = views.queue(directory, known, limit)
    if not (progress["running"] or progress["waiting"]):
        return jobs, ""
    more = f"; --all lists {unlisted} more" if unlisted else ""
    return jobs, f"batch jobs: {views.summary(progress)}{more}"


def _others_backlogs() -> list[str]:
    with suppress(api.NoDaemon):
        backlogs = api.ask(api.Request("status")).get("backlogs", [])
        return [text.backlog(each) for each in backlogs if each["uid"] != os.geteuid()]
    return []


def queue(
    as_json: Json = False,
    everything: Annotated[
        bool, typer.Option("--all", help="List every waiting batch job, as --json does.")
    ] = False,
) -> None:
    """List the jobs in order, and why each waits.

    \b
    Example:
      governor queue --json
    """
    jobs, footer = _listed(-1 if as_json or everything else BATCH_ROWS)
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
                    "" if job["state"] == "running" else job["reason"],
                    text.title(job),
                )
                for job in jobs
            ),
        )
    footers = list(filter(None, [footer, *_others_backlogs()]))
    if footers or not jobs:
        print("\n".join(footers) or "no jobs")
