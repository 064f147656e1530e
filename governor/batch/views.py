"""The jobs of a batch store and of the daemon in one list, for `queue`, `history` and `top`."""

import math
import os
import time
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from msgspec import UNSET, structs

from governor.batch.store import store
from governor.batch.store.directory import Directory
from governor.batch.store.job import ENDED, FAILURES, PENDING, BatchJob, Result, State
from governor.core import text
from governor.core.gpu import GpuUse
from governor.linux import users
from governor.report.view import Ended, Group, Pending, View

V = TypeVar("V", bound=View)

TAIL_BYTES = 8192
FAILED_LATELY_S = 86400.0


class Queue(NamedTuple):
    jobs: list[Pending]
    unlisted: int  # batch jobs that wait behind those
    progress: dict[str, int]
    failures: dict[str, dict[str, int]]  # the figures of each name that has ended with some lately


def _decode(word: bytes) -> str:
    return word.decode(errors="backslashreplace")


def _view(kind: type[V], job: BatchJob, **fields: Any) -> V:
    return kind(
        id=job.id,
        uid=os.geteuid(),
        user=users.name(os.geteuid()),
        name=job.options.name,
        program=_decode(job.program),
        argv=_decode(job.command).split("\0"),
        folder=_decode(job.directory),
        started=round(job.submitted, 2),
        batch=job.id,
        **fields,
    )


def _seconds(difference: float) -> float:
    return round(max(difference, 0.0), 3)


def _pending(job: BatchJob, known: Pending) -> Pending:
    """Describe a job that the daemon has. It knows nothing of the time in the store."""
    ran, frozen = (
        _seconds(job.earlier.ran + known.ran),
        _seconds(job.earlier.frozen + known.frozen),
    )
    own = _view(View, job, waited=_seconds(time.time() - job.submitted - ran - frozen))
    stored = ("id", "batch", "name", "argv", "started", "waited")
    fields = {field: getattr(own, field) for field in stored}
    return structs.replace(known, ran=ran, frozen=frozen, **fields)


def _ended(job: BatchJob, result: Result) -> Ended:
    """Its figures are those of all its tries."""
    spent, is_signal = job.earlier.plus(result), (result.status or 0) < 0
    return _view(
        Ended,
        job,
        pid=result.pid,
        outcome=result.state.value,
        reason=result.reason,
        ended=round(result.ended, 2),
        waited=_seconds(result.ended - job.submitted - spent.ran - spent.frozen),
        ran=_seconds(spent.ran),
        frozen=_seconds(spent.frozen),
        cpu=_seconds(spent.cpu),
        peak_memory=spent.peak_memory,
        slurm_id=result.slurm_id,
        gpu=result.gpu,
        exit_status=None if is_signal else result.status,
        signal=-result.status if result.status and is_signal else None,
    )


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


def _group(members: list[Pending], figures: dict[str, int], mean_run: float | None) -> Group:
    """Describe the jobs of one name, given those of them that are listed."""
    first, line = members[0], summary(figures)
    if first.state != "running" or not figures["running"]:
        line += f"; {first.reason}"
    elif mean_run:
        left = mean_run * (figures["waiting"] / figures["running"] + 0.5)
        line += f"; about {text.duration(left)} left"
    load = sum(member.load for member in members)
    own: dict[str, Any] = {"id": first.name, "build": None, "reason": line, "load": load}
    if uses := [member.gpu for member in members if member.gpu is not UNSET]:
        indices = sorted({index for use in uses for index in use.indices})
        own["gpu"] = GpuUse(len(indices), indices)
    return Group(**structs.asdict(first) | own)


def queue(directory: Directory, known: list[Pending], limit: int = -1) -> Queue:
    """List the daemon's jobs, which are `known`, and `limit` of the batch jobs behind them.

    With a limit, the jobs of one name are one entry.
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
    views = []
    for view in known:
        if not view.is_own_batch_job:
            views.append(view)
        elif job := offered.pop(view.batch or "", None):
            views.append(_pending(job, view))
    obstacle = directory.obstacle()
    rest = sorted([*offered.values(), *behind], key=lambda j: (j.label not in started, j.position))
    waiting = (job for job in rest if job.label not in started and job.lane.name not in groups)
    left_out = {job.number for job in islice(waiting, limit, None)} if limit >= 0 else set()
    for job in (job for job in rest if job.number not in left_out):
        if job.label in started:
            state, reason = "running", ""
        else:
            state = "held" if job.state is State.HELD else "queued"
            reason = _reason(job, unmet.get(job.submission, []), obstacle, full.get(job.lane.name))
        waited = _seconds(time.time() - job.submitted - job.earlier.ran - job.earlier.frozen)
        views.append(_view(Pending, job, state=state, reason=reason, waited=waited))
    entries, shown = [], 0
    for view in views:
        if view.name not in groups:
            entries.append(view)
            shown += view.is_own_batch_job
        elif group := named.pop(view.name, None):
            members = [each for each in views if each.name == view.name]
            entries.append(_group(members, group, groups[view.name]))
            shown += group["running"] + group["waiting"]
    unlisted = (
        figures["running"] + figures["waiting"] - shown if left_out or len(behind) == limit else 0
    )
    return Queue(entries, max(unlisted, 0), figures, failures)


def history(
    directory: Directory,
    words: Sequence[str] = (),
    states: Sequence[State] = ENDED,
    limit: int | None = None,
    since: float = -math.inf,
) -> list[Ended]:
    """Return the store's ended jobs, or those with these ids or names, the oldest first."""
    with store.opened(directory) as jobs:
        if words:
            found = [job for job in jobs.named(jobs.groups.choose(words).numbers) if job.result]
            found.sort(key=lambda job: job.result.ended if job.result else 0)
        else:
            found = jobs.last_ended(states, -1 if limit is None else limit, since)
    return [_ended(job, job.result) for job in found if job.result]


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
