"""The store's tables. A new store is made in the first format, and migrated like an old one."""

import os
import re

import msgspec

from governor.batch.store import dependencies
from governor.batch.store.database import Database, StoreProblem
from governor.batch.store.directory import Directory
from governor.batch.store.groups import HAS_NOT_SUCCEEDED
from governor.batch.store.job import NO_POST, Lane, Options

VERSION = 5

FIRST = (
    """CREATE TABLE submissions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        directory BLOB NOT NULL,
        options BLOB NOT NULL,
        context BLOB NOT NULL
    )""",
    """CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        submission INTEGER NOT NULL,
        position INTEGER NOT NULL,
        state TEXT NOT NULL,
        token TEXT,
        submitted REAL NOT NULL,
        ended REAL,
        result BLOB,
        command BLOB NOT NULL
    )""",
    """CREATE TABLE dependencies (
        submission INTEGER NOT NULL,
        needs INTEGER NOT NULL,
        PRIMARY KEY (submission, needs)
    )""",
    "CREATE INDEX jobs_in_order ON jobs (state, position)",
    "CREATE INDEX jobs_by_submission ON jobs (submission, state)",
)
SECOND = (
    # `dependencies.py` keeps `blocked` and `verdict` up to date.
    "ALTER TABLE jobs ADD COLUMN blocked INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE dependencies ADD COLUMN verdict TEXT NOT NULL DEFAULT 'open'",
    "ALTER TABLE dependencies ADD COLUMN any_end INTEGER NOT NULL DEFAULT 0",  # a failure will do
    "ALTER TABLE submissions ADD COLUMN not_before REAL",  # null once that time has come
    "ALTER TABLE jobs ADD COLUMN lane TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE jobs ADD COLUMN name TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE jobs ADD COLUMN item TEXT",  # its value in an array
    "ALTER TABLE jobs ADD COLUMN failed_tries INTEGER NOT NULL DEFAULT 0",
    "CREATE TABLE places (name TEXT PRIMARY KEY, at_once INTEGER NOT NULL)",
    "DROP INDEX jobs_in_order",
    "CREATE INDEX jobs_in_order ON jobs (state, blocked, position)",
    "CREATE INDEX jobs_by_lane ON jobs (state, blocked, lane, position)",
    "CREATE INDEX jobs_by_name ON jobs (name, state)",
    "CREATE INDEX dependencies_by_job ON dependencies (needs)",
    "CREATE INDEX dependencies_by_verdict ON dependencies (submission, verdict, needs)",
    "CREATE INDEX submissions_by_time ON submissions (not_before) WHERE not_before IS NOT NULL",
    # The runner reports this number all the time, and counting would take too long.
    "CREATE TABLE backlog AS SELECT count(*) AS queued FROM jobs WHERE state = 'queued'",
    """CREATE TRIGGER job_added AFTER INSERT ON jobs
        BEGIN UPDATE backlog SET queued = queued + (new.state = 'queued'); END""",
    """CREATE TRIGGER job_changed AFTER UPDATE OF state ON jobs BEGIN
        UPDATE backlog SET queued = queued + (new.state = 'queued') - (old.state = 'queued');
    END""",
)
FOURTH = (
    "ALTER TABLE jobs ADD COLUMN earlier BLOB",  # what its earlier tries have used
    "CREATE INDEX jobs_by_end ON jobs (ended) WHERE ended IS NOT NULL",
)
FIFTH = (
    "UPDATE jobs SET item = CAST('=' || item AS BLOB) WHERE item IS NOT NULL",
    "ALTER TABLE jobs ADD COLUMN time_limit REAL",
    "ALTER TABLE jobs ADD COLUMN halted INTEGER NOT NULL DEFAULT 0",  # skipped by --max-fails
    "CREATE TABLE pairs (job INTEGER, needs INTEGER, PRIMARY KEY (job, needs)) WITHOUT ROWID",
    "CREATE INDEX pairs_by_need ON pairs (needs)",
    "CREATE TABLE replaced (job INTEGER PRIMARY KEY, newer INTEGER NOT NULL)",
    "CREATE INDEX replaced_by_newer ON replaced (newer)",
    f"CREATE INDEX jobs_to_replace ON jobs (name, command, item) WHERE {HAS_NOT_SUCCEEDED}",
    """CREATE TRIGGER job_deleted AFTER DELETE ON jobs BEGIN
        DELETE FROM pairs WHERE job = old.id;
        DELETE FROM replaced WHERE job = old.id OR newer = old.id;
    END""",
    """CREATE TRIGGER job_removed AFTER UPDATE OF state ON jobs WHEN new.state = 'removed'
        BEGIN DELETE FROM replaced WHERE newer = new.id; END""",
)


class NewerStore(StoreProblem):
    pass


def bring_up_to_date(database: Database, directory: Directory) -> None:
    if database.value("PRAGMA user_version") < VERSION:
        with database.transaction():
            version = database.value("PRAGMA user_version")
            if version < 1:
                _create(database, directory)
            if version < 2:
                _migrate_to_second(database, directory)
            if version < VERSION:  # the third only added options
                for statement in (*FOURTH, *FIFTH) if version < 4 else FIFTH:
                    database.run(statement)
                database.run(f"PRAGMA user_version = {VERSION}")
            if version < 2:
                dependent = "SELECT DISTINCT submission FROM dependencies"
                dependencies.review(database, database.column(dependent))
    if database.value("PRAGMA user_version") > VERSION:
        raise NewerStore(f"{directory.database} is from a newer release; upgrade the governor")


def _create(database: Database, directory: Directory) -> None:
    for statement in FIRST:
        database.run(statement)
    # If a damaged store has been moved away, its jobs' logs are still there, and keep their ids.
    logs = os.listdir(directory.outputs) if directory.exists() else []
    last = max((int(log[1:]) for log in logs if re.fullmatch("b[0-9]{1,15}", log)), default=0)
    database.run("INSERT INTO sqlite_sequence VALUES ('jobs', ?)", last)


def _migrate_to_second(database: Database, directory: Directory) -> None:
    for statement in SECOND:
        database.run(statement)
    for submission, stored in database.run("SELECT id, options FROM submissions"):
        try:
            options = msgspec.json.decode(stored, type=Options)
        except (TypeError, ValueError, msgspec.DecodeError):  # its jobs fail when their turn comes
            continue
        first = "SELECT CAST(command AS BLOB) FROM jobs WHERE submission = ? LIMIT 1"
        lane = Lane.of(NO_POST, options, database.value(first, submission) or b"")
        database.run(
            "UPDATE jobs SET lane = ?, name = ? WHERE submission = ?",
            *(lane.encode(), lane.name, submission),
        )
    if directory.exists() and directory.first_pipe.exists():
        directory.expect_work(NO_POST)
        directory.first_pipe.unlink()
        (directory.path / "lock").unlink(missing_ok=True)
