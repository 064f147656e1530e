"""Keeping track of which jobs are blocked by others, and which are skipped because of them.

The jobs of a submission share its dependencies. Each change touches only what depends on it, so the
cost does not grow with the queue. Everything here runs inside the caller's transaction.
"""

import heapq
import time
from collections.abc import Iterable

import msgspec

from governor.batch.store.database import AMONG, Database
from governor.batch.store.job import Result, State

JUDGE = """
    UPDATE dependencies SET verdict = coalesce((
        SELECT CASE
            WHEN state IN ('queued', 'held', 'offered') THEN 'open'
            WHEN state = 'finished' OR any_end THEN 'met'
        END FROM jobs WHERE id = needs
    ), 'failed')
"""


def _pass_on(database: Database, numbers: list[int]) -> list[int]:
    """Note the new state of these jobs, and return the submissions that come after them."""
    database.run(f"{JUDGE} WHERE needs {AMONG}", numbers)
    after = f"SELECT DISTINCT submission FROM dependencies WHERE needs {AMONG}"
    return database.column(after, numbers)


def follow(database: Database, numbers: list[int]) -> None:
    """Act on the end of these jobs, or on their return to the queue."""
    _update(database, _pass_on(database, numbers))


def review(database: Database, submissions: list[int]) -> None:
    """Work out afresh what the jobs of these submissions wait for."""
    database.run(f"{JUDGE} WHERE submission {AMONG}", submissions)
    _update(database, submissions)


def _update(database: Database, submissions: Iterable[int]) -> None:
    # Oldest first, since a submission mostly depends on earlier ones, and is then visited once.
    due, last = sorted(submissions), None
    while due:
        if (submission := heapq.heappop(due)) != last:
            last = submission
            changed = _update_jobs(database, submission)
            for dependent in _pass_on(database, changed) if changed else []:
                heapq.heappush(due, dependent)


def _update_jobs(database: Database, submission: int) -> list[int]:
    """Block, skip or queue a submission's jobs. Returns those that were skipped or brought back.

    A held job stays held, so that a retry of the job before it does not release it.
    """
    first = "SELECT min(needs) FROM dependencies WHERE submission = ? AND verdict = ?"
    failed, awaited = (database.value(first, submission, each) for each in ("failed", "open"))
    not_before = database.value("SELECT not_before FROM submissions WHERE id = ?", submission)
    old = State.QUEUED if failed else State.SKIPPED
    own = "SELECT id FROM jobs INDEXED BY jobs_by_submission WHERE submission = ? AND state = ?"
    if (changed := database.column(own, submission, old.value)) and failed:
        result = Result(State.SKIPPED, time.time(), f"b{failed} did not succeed")
        database.run(
            f"UPDATE jobs SET state = 'skipped', ended = ?, result = ? WHERE id {AMONG}",
            *(result.ended, msgspec.json.encode(result), changed),
        )
    elif changed:
        queue = f"UPDATE jobs SET state = 'queued', ended = NULL, result = NULL WHERE id {AMONG}"
        database.run(queue, changed)
    is_blocked = bool(failed or awaited or not_before)
    database.run(
        "UPDATE jobs SET blocked = ?1 WHERE submission = ?2 AND blocked != ?1",
        *(is_blocked, submission),
    )
    return changed
