import os
import sys
from collections import defaultdict
from typing import Annotated, Any

import typer
from msgspec import structs

from governor.batch.store.directory import Directory
from governor.cli.common import BatchIds, Json, clock_time, print_json, print_table
from governor.cli.selection import owned_id
from governor.core import text
from governor.linux import users
from governor.report import view
from governor.report.view import Ended

SUMMED = ("waited", "ran", "frozen", "cpu")
ROWS = 20
NOT_FAILURES = ("finished", "ended", "remote", "left alone", "removed", "skipped")


def _jobs(words: list[str], failed: bool, uid: int | None, limit: int | None) -> list[Ended]:
    """Return the ended jobs, the oldest first. Only as many are read as are wanted."""
    from governor.batch import views
    from governor.batch.store.job import ENDED, FAILURES

    directory, me = Directory(), os.geteuid()
    owned = {word: owned_id(word) or (me, word) for word in words}
    own = [id_ for owner, id_ in owned.values() if owner == me]
    stored = []
    if uid in (None, me) and (own or not words):
        stored = views.history(directory, own, FAILURES if failed else ENDED, limit)

    def is_wanted(job: Ended) -> bool:
        is_named = not words or (job.uid, str(job.id).rpartition("/")[2]) in owned.values()
        is_stored = job.is_own_batch_job and directory.exists()
        return is_named and not is_stored and uid in (None, job.uid)

    def merged(known: list[Ended]) -> list[Ended]:
        jobs = sorted([*filter(is_wanted, known), *stored], key=lambda job: job.ended)
        jobs = [job for job in jobs if not failed or _has_failed(job)]
        return jobs if limit is None else jobs[max(len(jobs) - limit, 0) :]

    if words and len(own) == len(owned):
        return merged([])
    if limit and len(known := view.history(limit)) >= limit:
        jobs = merged(known)
        if len(jobs) == limit and jobs[0].ended >= known[0].ended:  # no older one can be wanted
            return jobs
    return merged(view.history())


def _has_failed(job: Ended) -> bool:
    return job.outcome not in NOT_FAILURES or (
        job.outcome == "remote" and bool(job.exit_status or job.signal)
    )


def outcome(job: Ended) -> str:
    # The first release said `finished` of any job that had run, and stored no status.
    is_unknown = job.outcome == "finished" and job.exit_status is None and not job.batch
    notes = [job.reason, job.slurm_id and f"Slurm job {job.slurm_id}"]
    notes += [f"replaced by {job.replaced_by}"] if job.replaced_by else []
    return ", ".join(map(str, filter(None, ["ended" if is_unknown else job.outcome, *notes])))


def exit_of(job: Ended) -> str:
    if job.signal:
        return text.signal_name(job.signal)
    return "-" if job.exit_status is None else str(job.exit_status)


def _totals(jobs: list[Ended], key: str) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[getattr(job, key)].append(job)
    totals = [
        {
            key: name,
            "jobs": len(group),
            **{field: round(sum(getattr(job, field) for job in group), 3) for field in SUMMED},
            "peak_memory": max(job.peak_memory for job in group),
        }
        for name, group in groups.items()
    ]
    return sorted(totals, key=lambda total: -total["cpu"])


def _figures(row: dict[str, Any], with_frozen: bool = True) -> list[str]:
    peak = text.size(row["peak_memory"]) if row["peak_memory"] else "-"
    waited, ran, frozen, cpu = (text.duration(row[field]) for field in SUMMED)
    return [waited, ran, frozen if with_frozen else "", cpu, peak]


def history(
    ids: BatchIds = None,
    as_json: Json = False,
    failed: Annotated[bool, typer.Option("--failed", help="Only the jobs that failed.")] = False,
    user: Annotated[
        str | None, typer.Option("--user", metavar="USER", help="Only this user's jobs.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Only the last N jobs, also in JSON.")
    ] = None,
    last: Annotated[
        int | None,
        typer.Option("-n", "--last", min=0, metavar="N", help="Rows to list. By default, 20."),
    ] = None,
) -> None:
    """Show ended jobs, with totals by user and program.

    \b
    Example:
      governor history --failed --limit 10
    """
    jobs = _jobs(ids or [], failed, users.uid_of(user) if user else None, limit)
    last = (limit or ROWS) if last is None else last
    totals = {key: _totals(jobs, key) for key in ("user", "program")}
    if as_json:
        print_json({"jobs": jobs, "users": totals["user"], "programs": totals["program"]})
        return
    if not jobs:
        print("no such job has ended" if failed or user or ids else "no job has ended yet")
        return
    has_retries = any(job.tries and job.tries > 1 for job in jobs)
    is_whole = not sys.stdout.isatty()  # in 80 columns, the outcome would be cut for these two
    has_users = is_whole or any(job.uid != os.geteuid() for job in jobs)
    has_frozen = is_whole or any(job.frozen for job in jobs)
    figures = ("WAITED", "RAN", "FROZEN", "CPU", "PEAK")
    print_table(
        ("ENDED", "ID", "USER", "OUTCOME", "EXIT", "TRIES", *figures, "GPU", "VALUES", "COMMAND"),
        (
            (
                clock_time(job.ended),
                job.id,
                job.user if has_users else "",
                outcome(job),
                exit_of(job),
                job.tries or "-" if has_retries else "",
                *_figures(structs.asdict(job), has_frozen),
                job.gpu_text,
                text.values(job.values or {}),
                job.title,
            )
            for job in jobs[max(0, len(jobs) - last) :]
        ),
    )
    if 0 < last < len(jobs):
        print(f"these are the last {last} of {len(jobs)} jobs; -n {len(jobs)} lists them all")
    for key, rows in totals.items():
        print()
        print_table(
            ("JOBS", *figures, key.upper()),
            ((row["jobs"], *_figures(row), row[key]) for row in rows),
        )
