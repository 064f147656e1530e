"""Batch jobs as `queue`, `history` and `top` list them, beside the daemon's own lists."""

import os
import time
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from governor.batch import store
from governor.batch.directory import Directory
from governor.batch.job import ENDED, FAILURES, PENDING, BatchJob, State
from governor.core import text
from governor.jobs.history import exit_fields
from governor.kernel import users

View = dict[str, Any]

TAIL_BYTES = 8192
FAILED_LATELY_S = 86400.0


class Queue(NamedTuple):
    jobs: list[View]
    unlisted: int  # batch jobs that wait behind those
    progress: dict[str, int]
    failures: dict[str, dict[str, int]]  # the figures of each name that has ended with some lately


def _decode(word: bytes) -> str:
    return word.decode(errors="backslashreplace")


def _describe(job: BatchJob) -> View:
    argv = _decode(job.command).split("\0")
    return {
        "id": job.id,
        "pid": None,
        "uid": os.geteuid(),
        "user": users.name(os.geteuid()),
        "name": job.options.name,
        "program": argv[0].rpartition("/")[2],
        "argv": argv,
        "folder": _decode(job.directory),
        "started": round(job.submitted, 2),
        "build": None,
        "heavy": False,
        "batch": job.id,
        "waited": round(max(time.time() - job.submitted, 0.0), 3),
        "ran": 0.0,
        "frozen": 0.0,
        "cpu": 0.0,
        "peak_memory": 0,
        "slurm_id": None,
    }


def _is_own_batch_job(view: View) -> bool:
    return bool(view.get("batch")) and view["uid"] == os.geteuid()


def by_label(listed: list[View]) -> dict[str, View]:
    """Pick this user's batch jobs from the daemon's queue."""
    return {view["batch"]: view for view in listed if _is_own_batch_job(view)}


def progress(
    jobs: store.Store, numbers: list[int], without: Collection[int] = ()
) -> dict[str, int]:
    """Count these jobs or, with none, those of the queue since it was last empty."""
    counts, wanted = jobs.counts(numbers, without), set(numbers)
    offered = [job for job in jobs.in_state(State.OFFERED) if not wanted or job.number in wanted]
    offered = [job for job in offered if job.number not in without]
    return _figures(counts, sum(jobs.attempt(job).has_started() for job in offered))


def _figures(counts: Counter[State], started: int) -> dict[str, int]:
    pending = sum(counts[state] for state in PENDING)
    running = min(started, pending)
    return {
        "done": counts[State.FINISHED],
        "failed": sum(counts[state] for state in FAILURES),
        "skipped": counts[State.SKIPPED],
        "removed": counts[State.REMOVED],
        "running": running,
        "waiting": pending - running,
    }


def summary(figures: dict[str, int]) -> str:
    always = ("done", "failed", "waiting")
    return ", ".join(f"{n} {name}" for name, n in figures.items() if n or name in always)


def _reason(job: BatchJob, needs: list[int], obstacle: str, places: int | None) -> str:
    if job.state is State.HELD:
        return "held by its owner, until `governor ctl thaw`"
    if needs:
        more = f" and {len(needs) - 3} more" if len(needs) > 3 else ""
        return "it comes after " + ", ".join(f"b{number}" for number in needs[:3]) + more
    if job.not_before:
        return time.strftime("not before %b %d %H:%M", time.localtime(job.not_before))
    if places and not obstacle:
        return f"--at-once allows {places} such jobs"
    return obstacle or "it waits for the jobs ahead of it"


def _group(first: View, figures: dict[str, int], mean_run: float | None, load: float) -> View:
    """Describe the jobs of one name, given the first of them."""
    line = summary(figures)
    if not figures["running"]:
        line += f"; {first['reason']}"
    elif mean_run:
        left = mean_run * (figures["waiting"] / figures["running"] + 0.5)
        line += f"; about {text.duration(left)} left"
    return first | {
        "id": first["name"],
        "build": None,
        "group": figures,
        "reason": line,
        "load": load,
    }


def queue(directory: Directory, listed: list[View], limit: int = -1) -> Queue:
    """Add batch jobs to the daemon's queue: all that it has, and `limit` of those behind them.

    With a limit, the jobs of one name are one entry, whose `group` has their figures.
    """
    with store.opened(directory) as jobs:
        offered = {job.label: job for job in jobs.in_state(State.OFFERED)}
        started = {label for label, job in offered.items() if jobs.attempt(job).has_started()}
        running = Counter(offered[label].lane.name for label in started)
        counts = jobs.groups.counts(time.time() - FAILED_LATELY_S)
        named = {name: _figures(each, running[name]) for name, each in counts.items()}
        failures = {
            n: each for n, each in named.items() if not (each["running"] or each["waiting"])
        }
        is_group = {n: n and limit >= 0 and counts[n].total() > 1 for n in named.keys() - failures}
        groups = {name: jobs.groups.mean_run(name) for name in is_group if is_group[name]}
        behind = jobs.waiting(limit, first_only=list(groups))
        unmet, figures, places = jobs.unmet(), progress(jobs, []), jobs.groups.places()
    taken = Counter(job.lane.name for job in offered.values())
    full = {name: most for name, most in places.items() if taken[name] >= most}
    views = _splice(listed, offered)
    obstacle = directory.obstacle()
    for job in (*offered.values(), *behind):
        if job.label in started:
            state, reason = "running", ""
        else:
            state = "held" if job.state is State.HELD else "queued"
            reason = _reason(job, unmet.get(job.submission, []), obstacle, full.get(job.lane.name))
        rest = {"state": state, "reason": reason, "cgroup": None, "load": 0.0}
        views.append(_describe(job) | rest | {"held_by_admin": False})
    entries, shown = [], 0
    for view in views:
        name = view.get("name")
        if name not in groups:
            entries.append(view)
            shown += isinstance(view["id"], str)
        elif group := named.pop(name, None):
            load = sum(each["load"] for each in views if each.get("name") == name)
            entries.append(_group(view, group, groups[name], load))
            shown += group["running"] + group["waiting"]
    unlisted = figures["running"] + figures["waiting"] - shown if len(behind) == limit else 0
    return Queue(entries, max(unlisted, 0), figures, failures)


def _splice(listed: list[View], offered: dict[str, BatchJob]) -> list[View]:
    """Give this user's batch jobs in the daemon's queue their own ids. They leave `offered`."""
    views = []
    for view in listed:
        if not _is_own_batch_job(view):
            views.append(view)
        elif job := offered.pop(view["batch"], None):
            own = _describe(job)
            own["waited"] = round(max(own["waited"] - view["ran"] - view["frozen"], 0.0), 3)
            kept = ("id", "batch", "name", "argv", "started", "waited")
            views.append(view | {key: own[key] for key in kept})
    return views


def history(directory: Directory, entries: list[View]) -> list[View]:
    """Put the store's ended jobs in place of what the daemon remembers of them."""
    views = [entry for entry in entries if not _is_own_batch_job(entry)]
    with store.opened(directory) as jobs:
        ended = jobs.in_state(*ENDED)
    for job in ended:
        if result := job.result:
            began = result.began or result.ended
            own = {
                "pid": result.pid,
                "outcome": result.state.value,
                "reason": result.reason,
                "ended": round(result.ended, 2),
                "waited": round(max(began - job.submitted, 0.0), 3),
                "ran": round(max(result.ended - began - result.frozen, 0.0), 3),
                "frozen": result.frozen,
                "cpu": result.cpu,
                "peak_memory": result.peak_memory,
                "slurm_id": result.slurm_id,
            }
            views.append(_describe(job) | own | exit_fields(result.status))
    return sorted(views, key=lambda view: view["ended"])


def latest_output(directory: Directory, number: int, count: int) -> list[str]:
    """Return a job's last lines. A progress bar that redraws its line shows its last state."""
    try:
        with directory.output(number).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
            tail = _decode(file.read(TAIL_BYTES))
    except OSError:
        return []
    lines = tail.removesuffix("\n").split("\n")[-count:]
    return [line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines]
