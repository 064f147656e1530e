"""Keeping track of which jobs are blocked by others, and which are skipped because of them.

The jobs of a submission share its `dependencies`, and with `--after-each` each has `pairs` of its
own too. A change touches only what depends on it, so the cost does not grow with the queue.
Everything here runs inside the caller's transaction.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial

import msgspec

from governor.batch.store.database import AMONG, Database
from governor.batch.store.groups import IS_CURRENT
from governor.batch.store.job import PENDING, BatchJob, Result, State

JUDGE = """
    UPDATE dependencies SET verdict = coalesce((
        SELECT CASE
            WHEN state IN ('queued', 'held', 'offered') THEN 'open'
            WHEN state = 'finished' OR any_end THEN 'met'
        END FROM jobs WHERE id = needs
    ), 'failed')
"""
UNMET_PAIRS = "FROM pairs JOIN jobs AS need ON need.id = needs WHERE need.state != 'finished'"
FAILED_PAIR = f"SELECT min(needs) {UNMET_PAIRS} AND job = jobs.id AND need.ended IS NOT NULL"

Due = dict[int, set[int] | None]  # the jobs to look at in each submission; None for all


def follow(database: Database, numbers: list[int]) -> None:
    """Act on the end of these jobs, or on their return to the queue."""
    _update(database, _pass_on(database, numbers, {}))


def review(database: Database, submissions: list[int]) -> None:
    """Work out afresh what the jobs of these submissions wait for."""
    database.run(f"{JUDGE} WHERE submission {AMONG}", submissions)
    _update(database, dict.fromkeys(submissions))


def take_back(database: Database, numbers: list[int]) -> None:
    """Skip those of these jobs that come after a failure. They were held or offered just now."""
    blocked = f"SELECT submission, id FROM jobs WHERE id {AMONG} AND +blocked"
    _update(database, _add({}, database.run(blocked, numbers)))


def _add(due: Due, jobs: list[tuple[int, int]]) -> Due:
    for submission, number in jobs:
        if (some := due.setdefault(submission, set())) is not None:
            some.add(number)
    return due


def _first(database: Database, submission: int, verdict: str) -> int | None:
    first = "SELECT min(needs) FROM dependencies WHERE submission = ? AND verdict = ?"
    found: int | None = database.value(first, submission, verdict)
    return found


def _standing(database: Database, submission: int) -> list[bool]:
    return [bool(_first(database, submission, verdict)) for verdict in ("failed", "open")]


def _pass_on(database: Database, numbers: list[int], due: Due) -> Due:
    """Note the new state of these jobs, and add to `due` the jobs to which that matters."""
    after = f"SELECT DISTINCT submission FROM dependencies WHERE needs {AMONG}"
    before = {each: _standing(database, each) for each in database.column(after, numbers)}
    database.run(f"{JUDGE} WHERE needs {AMONG}", numbers)
    due |= {each: None for each in before if _standing(database, each) != before[each]}
    paired = f"SELECT submission, id FROM pairs JOIN jobs ON id = job WHERE needs {AMONG}"
    return _add(due, database.run(paired, numbers))


def _update(database: Database, due: Due) -> None:
    # Oldest first, since a submission mostly depends on earlier ones, and is then visited once.
    while due:
        for submission in sorted(due):
            if changed := _update_jobs(database, submission, due.pop(submission)):
                _pass_on(database, changed, due)


def _update_jobs(database: Database, submission: int, only: set[int] | None) -> list[int]:
    """Block, skip or queue a submission's jobs. Returns those that were skipped or brought back.

    A held job stays held, so that a retry of the job before it does not release it.
    """
    failed, awaited = (_first(database, submission, each) for each in ("failed", "open"))
    not_before = database.value("SELECT not_before FROM submissions WHERE id = ?", submission)
    scope = "submission = ?" if only is None else f"id {AMONG}"
    chosen = submission if only is None else list(only)
    changed = database.run(
        f"SELECT id, coalesce(?, ({FAILED_PAIR})) AS cause FROM jobs WHERE {scope}"
        " AND +state = CASE WHEN cause IS NULL THEN 'skipped' ELSE 'queued' END"
        f" AND NOT halted AND {IS_CURRENT}",
        *(failed, chosen),
    )
    by_cause: defaultdict[int | None, list[int]] = defaultdict(list)
    for number, cause in changed:
        by_cause[cause].append(number)
    queue = f"UPDATE jobs SET state = 'queued', ended = NULL, result = NULL WHERE id {AMONG}"
    database.run(queue, by_cause.pop(None, []))
    for cause, numbers in by_cause.items():
        skip(database, numbers, f"b{cause} did not succeed")
    is_blocked = f"(?1 OR EXISTS (SELECT 1 {UNMET_PAIRS} AND job = jobs.id))"
    database.run(
        f"UPDATE jobs SET blocked = {is_blocked} WHERE blocked != {is_blocked} AND {scope}",
        *(bool(failed or awaited or not_before), chosen),
    )
    return [number for number, _ in changed]


def skip(database: Database, numbers: list[int], reason: str, is_halted: bool = False) -> None:
    result = Result(State.SKIPPED, time.time(), reason)
    database.run(
        f"UPDATE jobs SET state = 'skipped', ended = ?, result = ?, halted = ? WHERE id {AMONG}",
        *(result.ended, msgspec.json.encode(result), is_halted, numbers),
    )


def take_up_replacements(database: Database, numbers: list[int]) -> None:
    """Let jobs that are retried come after the replacements of the jobs that they came after."""
    later = list(with_dependents(database, numbers))  # they must not wait for one of these
    newer = (
        "(SELECT newer FROM replaced"
        " WHERE replaced.job = needs AND newer NOT IN (SELECT value FROM json_each(?1)))"
    )
    submissions = f"submission IN (SELECT submission FROM jobs WHERE id {AMONG})"
    for table, theirs in (("dependencies", submissions), ("pairs", f"job {AMONG}")):
        outdated = f"WHERE {newer} AND {theirs}"
        while database.value(f"SELECT 1 FROM {table} {outdated} LIMIT 1", later, numbers):
            database.run(
                f"UPDATE OR REPLACE {table} SET needs = {newer} {outdated}", later, numbers
            )


# Questions


def unmet(database: Database, jobs: Sequence[BatchJob]) -> dict[int, list[int]]:
    """Return, for each of these jobs, some that it comes after and that have yet to succeed.

    If it has any of its own, those of its submission are left out.
    """
    shared = "SELECT needs FROM dependencies WHERE submission = ? AND verdict != 'met' ORDER BY 1"
    lists = {each: database.column(shared, each) for each in {job.submission for job in jobs}}
    own: defaultdict[int, list[int]] = defaultdict(list)
    paired = f"SELECT job, needs {UNMET_PAIRS} AND job {AMONG} ORDER BY 1, 2"
    for number, needs in database.run(paired, [job.number for job in jobs]):
        own[number].append(needs)
    return {job.number: own.get(job.number) or lists[job.submission] for job in jobs}


def stranded(database: Database) -> list[int]:
    """Return the jobs that `--max-fails` has skipped, or a job that has since been replaced."""
    old = "needs IN (SELECT job FROM replaced)"
    return database.column(
        f"SELECT id FROM jobs WHERE state = 'skipped' AND {IS_CURRENT} AND (halted"
        f" OR submission IN (SELECT submission FROM dependencies WHERE {old})"
        f" OR id IN (SELECT job FROM pairs WHERE {old}))"
    )


def _closure(numbers: Collection[int], step: Callable[[list[int]], list[int]]) -> set[int]:
    found = new = set(numbers)
    while new := set(step(list(new))) - found:
        found |= new
    return found


def _after(database: Database, numbers: list[int]) -> list[int]:
    return database.column(
        "SELECT id FROM jobs WHERE submission IN (SELECT submission FROM dependencies"
        f" WHERE needs {AMONG}) UNION SELECT job FROM pairs WHERE needs {AMONG}",
        *(numbers, numbers),
    )


def with_dependents(database: Database, numbers: Collection[int]) -> set[int]:
    """Return these jobs, and those that come after them at any distance."""
    return _closure(numbers, partial(_after, database))


def _needed_by(database: Database, numbers: list[int]) -> list[int]:
    return database.column(
        "SELECT needs FROM dependencies"
        f" WHERE submission IN (SELECT submission FROM jobs WHERE id {AMONG})"
        f" UNION SELECT needs FROM pairs WHERE job {AMONG}",
        *(numbers, numbers),
    )


def with_awaited(database: Database, numbers: Collection[int]) -> set[int]:
    """Return these jobs, and those that they wait for at any distance, unless they are held."""
    waiting = f"SELECT id FROM jobs WHERE id {AMONG} AND +state IN ('queued', 'offered')"
    return _closure(numbers, lambda new: database.column(waiting, _needed_by(database, new)))


def unneeded(database: Database, numbers: list[int]) -> list[int]:
    """Pick the jobs that have ended, and that only others of those come after."""
    found = f"SELECT id FROM jobs WHERE id {AMONG} AND +state NOT {AMONG}"
    ended = set(database.column(found, numbers, PENDING))
    remaining = set(_after(database, list(ended))) - ended
    return sorted(ended - _closure(remaining, partial(_needed_by, database)))
