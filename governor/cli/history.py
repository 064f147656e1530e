import os
import time
from collections import defaultdict
from typing import Annotated, Any

import typer

from governor.cli.common import Json, print_json, print_table
from governor.core import text
from governor.jobs import api

SUMMED = ("waited", "ran", "frozen", "cpu")


def _entries() -> list[dict[str, Any]]:
    try:
        return list(api.ask(api.Request("history")))
    except api.NoDaemon:
        # The daemon of a `governor shell` has ended just when its user wants to look back.
        from governor.jobs.history import read

        for spool in reversed(api.spools()):
            if os.access(spool / "history", os.R_OK):
                return read(spool)
        raise


def _totals(jobs: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[job[key]].append(job)
    totals = [
        {
            key: name,
            "jobs": len(group),
            **{field: round(sum(job[field] for job in group), 3) for field in SUMMED},
            "peak_memory": max(job["peak_memory"] for job in group),
        }
        for name, group in groups.items()
    ]
    return sorted(totals, key=lambda total: -total["cpu"])


def _figures(row: dict[str, Any]) -> list[str]:
    peak = text.size(row["peak_memory"]) if row["peak_memory"] else "-"
    return [*(text.duration(row[field]) for field in SUMMED), peak]


def history(
    as_json: Json = False,
    last: Annotated[
        int, typer.Option("-n", "--last", min=0, metavar="N", help="Jobs to list in the table.")
    ] = 20,
) -> None:
    """Show the jobs that have ended lately, with totals by user and by program."""
    jobs = _entries()
    totals = {key: _totals(jobs, key) for key in ("user", "program")}
    if as_json:
        print_json({"jobs": jobs, "users": totals["user"], "programs": totals["program"]})
        return
    if not jobs:
        print("no job has ended yet")
        return
    figures = ("WAITED", "RAN", "FROZEN", "CPU", "PEAK")
    print_table(
        ("ENDED", "ID", "USER", "OUTCOME", *figures, "COMMAND"),
        (
            (
                time.strftime("%H:%M:%S", time.localtime(job["ended"])),
                job["id"],
                job["user"],
                job["outcome"] + (f", Slurm job {job['slurm_id']}" if job["slurm_id"] else ""),
                *_figures(job),
                text.command([job["program"], *job["argv"][1:]]),
            )
            for job in jobs[max(0, len(jobs) - last) :]
        ),
    )
    for key, rows in totals.items():
        print()
        print_table(
            ("JOBS", *figures, key.upper()),
            ((row["jobs"], *_figures(row), row[key]) for row in rows),
        )
