"""The jobs that share a name: finding them by it, and how far they have got."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from governor.batch.store.database import AMONG, Database
from governor.batch.store.job import FAILURES, PENDING, State
from governor.core.errors import Problem

RUNS_AVERAGED = 50
IS_CURRENT = "jobs.id NOT IN (SELECT job FROM replaced)"
# SQLite uses the index of such jobs only for a query that has these very words.
HAS_NOT_SUCCEEDED = "ended IS NOT NULL AND state != 'finished'"
MEAN_RUN = """
    SELECT avg(ended - json_extract(result, '$.began')) FROM (
        SELECT ended, CAST(result AS TEXT) AS result FROM jobs INDEXED BY jobs_by_name
        WHERE name = ? AND state = 'finished' ORDER BY id DESC LIMIT ?
    ) WHERE json_valid(result)
"""


class Choice(NamedTuple):
    """The jobs that a command was given. It passes over those of a name that do not suit it."""

    by_id: set[int]
    by_name: set[int]

    @property
    def numbers(self) -> list[int]:
        return sorted(self.by_id | self.by_name)


def stored_name(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class Groups:
    """The name "" stands for the jobs that have none."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def members(self, name: str, with_replaced: bool = False) -> list[int]:
        found = f"SELECT id FROM jobs WHERE name = ? AND (? OR {IS_CURRENT})"
        return self._database.column(found, name, with_replaced) if name else []

    def choose(self, words: Iterable[str], with_replaced: bool = False) -> Choice:
        """Look up ids and names. An id wins over a name."""
        choice = Choice(set(), set())
        for word in map(stored_name, words):
            number = int(word[1:]) if re.fullmatch(r"b[0-9]{1,18}", word) else None
            if number and self._database.value("SELECT 1 FROM jobs WHERE id = ?", number):
                choice.by_id.add(number)
            elif members := self.members(word, with_replaced):
                choice.by_name.update(members)
            elif number is None:
                raise Problem(f"{word!r} is not the id of a batch job, such as b12, or a name", 2)
            else:
                raise Problem(f"there is no job {word}; `governor queue` and `history` list them")
        return choice

    def replace(
        self, name: str, directory: bytes, newer: Mapping[tuple[bytes, bytes | None], int]
    ) -> None:
        """Let new jobs, by their commands and values, stand for like ones that have not succeeded.

        One that has yet to end is never replaced: its owner wants the command run twice. If the
        new job is removed or deleted, the old one counts again.
        """
        old = f"FROM jobs INDEXED BY jobs_to_replace WHERE {HAS_NOT_SUCCEEDED} AND name = ?"
        if self._database.value(f"SELECT 1 {old} LIMIT 1", name):
            self._database.run_for_each(
                f"INSERT OR IGNORE INTO replaced SELECT id, ? {old} AND command = ? AND item IS ?"
                " AND (SELECT directory FROM submissions WHERE id = submission) = ?",
                ((number, name, *key, directory) for key, number in newer.items()),
            )

    def places(self) -> dict[str, int]:
        """Return how many jobs may run at once, for the names that have such a limit."""
        return dict(self._database.run("SELECT name, at_once FROM places"))

    def taken(self, name: str) -> int:
        """Count the jobs of a name that run, or are about to."""
        taken: int = self._database.value(
            "SELECT count(*) FROM jobs WHERE name = ? AND state = 'offered'", name
        )
        return taken

    def set_places(self, name: str, at_once: int) -> None:
        self._database.run("DELETE FROM places WHERE name = ?", name)
        if at_once:
            self._database.run("INSERT INTO places VALUES (?, ?)", name, at_once)

    def counts(self, failed_since: float) -> dict[str, Counter[State]]:
        """Count the jobs of each name that has some pending, or some that failed lately."""
        rows = self._database.run(
            "SELECT name, state, count(*) FROM jobs WHERE name IN (SELECT name FROM jobs"
            f" WHERE state {AMONG} OR (state {AMONG} AND ended >= ?)) AND state {AMONG}"
            f" AND {IS_CURRENT} GROUP BY 1, 2",
            *(PENDING, FAILURES, failed_since, list(State)),
        )
        counts: dict[str, Counter[State]] = {}
        for name, state, count in rows:
            counts.setdefault(name, Counter())[State(state)] = count
        return counts

    def mean_run(self, name: str) -> float | None:
        """Return the seconds that the latest successful jobs of a name took."""
        seconds: float | None = self._database.value(MEAN_RUN, name, RUNS_AVERAGED)
        return seconds
