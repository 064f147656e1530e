"""The jobs of a batch store and of the daemon in one list, for `queue`, `history` and `top`."""

import math
import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from msgspec import UNSET, structs

from governor.batch.store import store
from governor.batch.store.directory import Directory
from governor.batch.store.job import ENDED, FAILURES, PENDING, BatchJob, Result, State, readable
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


def _view(kind: type[V], job: BatchJob, has_started: bool, **fields: Any) -> V:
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
        values=readable(job.values),
        tries=job.failed_tries + has_started,
        time_limit=job.time_limit,
        replaced_by=f"b{job.replaced_by}" if job.replaced_by else None,
        **fields,
    )


def _seconds(difference: float) -> float:
    return round(max(difference, 0.0), 3)


def _pending(job: BatchJob, has_started: bool, known: Pending) -> Pending:
    """Describe a job that the daemon has. It knows nothing of the time in the store."""
    ran, frozen = (
        _seconds(job.earlier.ran + known.ran),
        _seconds(job.earlier.frozen + known.frozen),
    )
    own = _view(View, job, has_started, waited=_seconds(time.time() - job.submitted - ran - frozen))
    stored = (
        "id",
        "batch",
        "name",
        "argv",
        "started",
        "waited",
        "values",
        "tries",
        "time_limit",
        "replaced_by",
    )
    fields = {field: getattr(own, field) for field in stored}
    return structs.replace(known, ran=ran, frozen=frozen, **fields)


def _ended(job: BatchJob, result: Result) -> Ended:
    """Its figures are those of all its tries."""
    spent, is_signal = job.earlier.plus(result), (result.status or 0) < 0
    return _view(
        Ended,
        job,
        result.began is not None,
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


class Lineup:
    """The jobs that a runner has taken up, and what else tells the state of a pending job."""

    def __init__(self, jobs: store.Store) -> None:
        self.jobs, self.obstacle = jobs, jobs.directory.obstacle()
        self.offered = {job.label: job for job in jobs.in_state(State.OFFERED)}
        self.started = {k for k, job in self.offered.items() if jobs.attempt(job).has_started()}
        taken = Counter(job.lane.name for job in self.offered.values())
        self.full = {
            name: most for name, most in jobs.groups.places().items() if taken[name] >= most
        }

    def merged(self, known: list[Pending]) -> tuple[list[Pending], list[BatchJob]]:
        """Return the daemon's jobs with what the store adds, and the offered ones that it lacks."""
        views, rest = [], dict(self.offered)
        for view in known:
            if not view.is_own_batch_job:
                views.append(view)
            elif job := rest.pop(view.batch or "", None):
                views.append(_pending(job, job.label in self.started, view))
        return views, list(rest.values())

    def in_order(self, jobs: Iterable[BatchJob]) -> list[BatchJob]:
        return sorted(jobs, key=lambda job: (job.label not in self.started, job.position))

    def describe(self, jobs: list[BatchJob]) -> Iterator[Pending]:
        """Describe jobs that the daemon does not have."""
        unmet = self.jobs.unmet(jobs)
        for job in jobs:
            if has_started := job.label in self.started:
                state, reason = "running", ""
            else:
                state = "held" if job.state is State.HELD else "queued"
                reason = _reason(
                    job, unmet[job.number], self.obstacle, self.full.get(job.lane.name)
                )
            waited = _seconds(time.time() - job.submitted - job.earlier.ran - job.earlier.frozen)
            yield _view(Pending, job, has_started, state=state, reason=reason, waited=waited)


def named(
    directory: Directory, words: Sequence[str], known: list[Pending], with_ended: bool
) -> list[Pending | Ended]:
    """Describe the jobs with these ids or names. The daemon's jobs are `known`."""
    with store.opened(directory) as jobs:
        numbers, lineup = set(jobs.groups.choose(words).numbers), Lineup(jobs)
        is_sifted = not with_ended and len(numbers) > len(words)  # a name may have many ended jobs
        chosen = jobs.named(
            numbers.intersection(jobs.numbers_in(*PENDING)) if is_sifted else numbers
        )
        ids = {job.id for job in chosen if not job.result}
        views = [view for view in lineup.merged(known)[0] if view.id in ids]
        ids -= {view.id for view in views}
        views += lineup.describe(lineup.in_order(job for job in chosen if job.id in ids))
    return [*(_ended(job, job.result) for job in chosen if job.result and with_ended), *views]


def queue(directory: Directory, known: list[Pending], limit: int = -1) -> Queue:
    """List the daemon's jobs, which are `known`, and `limit` of the batch jobs behind them.

    With a limit, the jobs of one name are one entry.
    """
    with store.opened(directory) as jobs:
        started = (lineup := Lineup(jobs)).started
        running = Counter(lineup.offered[label].lane.name for label in started)
        counts = jobs.groups.counts(time.time() - FAILED_LATELY_S)
        named = {name: _figures(each, running[name]) for name, each in counts.items()}
        failures = {
            n: each
            for n, each in named.items()
            if each["failed"] and not (each["running"] or each["waiting"])
        }
        is_group = {n: n and limit >= 0 and counts[n].total() > 1 for n in named.keys() - failures}
        groups = {name: jobs.groups.mean_run(name) for name in is_group if is_group[name]}
        behind, figures = jobs.waiting(limit, first_only=list(groups)), progress(jobs, [])
        views, unknown = lineup.merged(known)
        rest = lineup.in_order([*unknown, *behind])
        waiting = (job for job in rest if job.label not in started and job.lane.name not in groups)
        left_out = {job.number for job in islice(waiting, limit, None)} if limit >= 0 else set()
        views += lineup.describe([job for job in rest if job.number not in left_out])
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
            found = [
                job for job in jobs.named(jobs.groups.choose(words, True).numbers) if job.result
            ]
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
