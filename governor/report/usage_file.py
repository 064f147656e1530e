"""Who has used what, for a year. This SQLite file has a row for each period, user and program.

The periods are hours for the last week, and days before that. In each, a user's lesser programs
are added up as one, so the size is bounded however many jobs and programs there are.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from governor.linux import users
from governor.report import history

if TYPE_CHECKING:
    import sqlite3

VERSION = 1
HOUR_S, DAY_S = 3600, 86400
HOURLY_DAYS, KEPT_DAYS = 8, 366
MOST_PROGRAMS = 30  # of one user in one period
OTHER = "(others)"
TABLE = """
    CREATE TABLE IF NOT EXISTS usage (
        period INTEGER, uid INTEGER, program TEXT, jobs, cpu, memory, gpu, waited,
        PRIMARY KEY (period, uid, program)
    ) WITHOUT ROWID
"""
SUMS = "sum(jobs), sum(cpu), sum(memory), sum(gpu), sum(waited)"
ADD = """
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (period, uid, program) DO UPDATE
    SET jobs = jobs + excluded.jobs, cpu = cpu + excluded.cpu, memory = memory + excluded.memory,
        gpu = gpu + excluded.gpu, waited = waited + excluded.waited
"""
LESSER = f"""
    SELECT period, uid, program, jobs, cpu, memory, gpu, waited FROM (
        SELECT *, row_number() OVER (
            PARTITION BY period, uid ORDER BY cpu + gpu + memory / {2**30} DESC
        ) AS place FROM usage WHERE period BETWEEN ? AND ? AND program != '{OTHER}'
    ) WHERE place > {MOST_PROGRAMS}
"""


class Amounts(NamedTuple):
    jobs: int = 0
    cpu: float = 0.0  # seconds
    memory: float = 0.0  # bytes times seconds
    gpu: float = 0.0  # seconds of whole GPUs
    waited: float = 0.0  # seconds

    def plus(self, other: "Amounts") -> "Amounts":
        return Amounts._make(a + b for a, b in zip(self, other, strict=True))

    def in_hours(self) -> dict[str, float]:
        seconds = self.cpu, self.memory / 2**30, self.gpu, self.waited
        keys = "cpu_hours", "memory_gib_hours", "gpu_hours", "waited_hours"
        return {"jobs": self.jobs} | {
            k: round(s / HOUR_S, 6) for k, s in zip(keys, seconds, strict=True)
        }


def path_for(spool: Path) -> Path:
    copy = history.copy_of(spool)
    return copy.with_name(copy.name.replace("history", "usage", 1))


@contextmanager
def _opened(path: Path) -> Iterator["sqlite3.Connection"]:
    """Raises OSError for any trouble. A damaged file is put aside, so that counting can go on."""
    import sqlite3  # a daemon that never has a job need not

    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not path.exists():  # closing it would drop another thread's locks
        path.touch(0o600)
    try:
        with closing(sqlite3.connect(path)) as database, database:
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise OSError(f"{path} is from a newer release")
            if not version:
                database.executescript(f"{TABLE}; PRAGMA user_version = {VERSION}")
            yield database
    except sqlite3.Error as error:
        if type(error) is sqlite3.DatabaseError:
            os.replace(path, f"{path}.damaged")
        raise OSError(f"cannot use {path}: {error}") from None


def _first_hourly(now: float) -> int:
    return (int(now // DAY_S) - HOURLY_DAYS) * DAY_S


def _merge_lesser(database: "sqlite3.Connection", first: int, last: int) -> None:
    rows = database.execute(LESSER, (first, last)).fetchall()
    delete = "DELETE FROM usage WHERE period = ? AND uid = ? AND program = ?"
    database.executemany(delete, (row[:3] for row in rows))
    database.executemany(ADD, ((*row[:2], OTHER, *row[3:]) for row in rows))


def add(path: Path, used: Mapping[tuple[int, str], Amounts], now: float) -> None:
    """Add to the present hour what was used, by user and program."""
    hour, first = int(now // HOUR_S) * HOUR_S, _first_hourly(now)
    with _opened(path) as database:
        database.executemany(ADD, ((hour, *key, *amounts) for key, amounts in used.items()))
        _merge_lesser(database, hour, hour)
        database.execute("DELETE FROM usage WHERE period < ?", (first - KEPT_DAYS * DAY_S,))
        # Each write merges all the old hours. So none is much older than the write before this.
        before = database.execute("SELECT max(period) FROM usage WHERE period < ?", (hour,))
        since = _first_hourly(before.fetchone()[0] or 0)
        old = f"FROM usage WHERE period >= {since} AND period < {first} AND period % {DAY_S}"
        days = f"SELECT period - period % {DAY_S}, uid, program, {SUMS} {old} GROUP BY 1, 2, 3"
        if rows := database.execute(days).fetchall():
            database.execute(f"DELETE {old}")
            database.executemany(ADD, rows)
            _merge_lesser(database, since, first)


def report(path: Path, since: float, viewer: int | None, now: float) -> dict[str, Any]:
    """Return the totals. `viewer` sees only their own programs, and is None for an admin."""
    length = HOUR_S if since >= _first_hourly(now) else DAY_S
    since = max(since, now - KEPT_DAYS * DAY_S) // length * length
    with _opened(path) as database:
        sums = f"SELECT uid, program, {SUMS} FROM usage WHERE period >= ? GROUP BY 1, 2"
        rows = [(row[0], row[1], Amounts(*row[2:])) for row in database.execute(sums, (since,))]
    totals: dict[int, Amounts] = {}
    for uid, _, amounts in rows:
        totals[uid] = totals.get(uid, Amounts()).plus(amounts)
    return {
        "since": since,
        "users": [
            {"uid": uid, "user": users.name(uid), **amounts.in_hours()}
            for uid, amounts in sorted(totals.items(), key=lambda each: -each[1].cpu)
        ],
        "programs": [
            {"uid": uid, "user": users.name(uid), "program": program, **amounts.in_hours()}
            for uid, program, amounts in sorted(rows, key=lambda row: -row[2].cpu)
            if viewer in (None, uid)
        ],
    }
