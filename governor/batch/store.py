"""The user's batch jobs, in SQLite. This is the only module that changes their state."""

import os
import sqlite3
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Any

import msgspec

from governor.batch.attempt import Attempt
from governor.batch.context import Context
from governor.batch.directory import Directory
from governor.batch.job import ENDED, PENDING, UNSUCCESSFUL, BatchJob, Options, Result, State
from governor.core.errors import Problem

VERSION = 1
BUSY_S = 60.0  # how long to wait for another process's transaction

SCHEMA = """
CREATE TABLE submissions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    directory BLOB NOT NULL,
    options BLOB NOT NULL,
    context BLOB NOT NULL
);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    submission INTEGER NOT NULL,
    position INTEGER NOT NULL,
    state TEXT NOT NULL,
    token TEXT,
    submitted REAL NOT NULL,
    ended REAL,
    result BLOB,
    command BLOB NOT NULL
);
CREATE TABLE dependencies (
    submission INTEGER NOT NULL,
    needs INTEGER NOT NULL,
    PRIMARY KEY (submission, needs)
);
CREATE INDEX jobs_in_order ON jobs (state, position);
CREATE INDEX jobs_by_submission ON jobs (submission, state)
"""
AMONG = "IN (SELECT value FROM json_each(?))"  # takes a list of any length
UNMET = """
    SELECT dependencies.submission, needs, state FROM dependencies JOIN jobs ON jobs.id = needs
    WHERE state != 'finished'
"""


class StoreProblem(Problem):
    pass


class NewerStore(Problem):
    pass


@contextmanager
def opened(directory: Directory, create: bool = False) -> Iterator["Store"]:
    """Open the store, and bring it up to date. A user who has none gets an empty one."""
    try:
        if create:
            directory.create()
            if not directory.exists():
                raise Problem(f"{directory.path} belongs to another user; set HOME to your own")
        path = directory.database if directory.exists() else ":memory:"
        with closing(sqlite3.connect(path, BUSY_S, isolation_level=None)) as connection:
            store = Store(connection, directory)
            with suppress(sqlite3.OperationalError):  # on a full disk it can still be read
                store.settle()
            yield store
    except BrokenPipeError:
        raise
    except (sqlite3.Error, OSError) as error:
        raise StoreProblem(
            f"cannot use the batch queue in {directory.path}: {error}; "
            "check the disk's free space and permissions"
        ) from None


class Store:
    def __init__(self, connection: sqlite3.Connection, directory: Directory) -> None:
        self._connection = connection
        self.directory = directory
        # Not a write-ahead log: SQLite does not support one on NFS.
        self._run("PRAGMA journal_mode = TRUNCATE")
        self._run("PRAGMA synchronous = FULL")
        if not self._value("PRAGMA user_version"):
            with self.transaction():
                if not self._value("PRAGMA user_version"):
                    for statement in (*SCHEMA.split(";"), f"PRAGMA user_version = {VERSION}"):
                        self._run(statement)
        if self._value("PRAGMA user_version") > VERSION:
            raise NewerStore(f"{directory.database} is from a newer release; upgrade the governor")

    def _run(self, statement: str, *values: object) -> sqlite3.Cursor:
        lists = (list, tuple)
        bound = [msgspec.json.encode(v).decode() if isinstance(v, lists) else v for v in values]
        return self._connection.execute(statement, bound)

    def _value(self, statement: str, *values: object) -> Any:
        return self._run(statement, *values).fetchall()[0][0]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._run("BEGIN IMMEDIATE")
        with self._connection:  # commits, or rolls back
            yield

    # Questions

    def _select(self, condition: str, *values: object) -> list[BatchJob]:
        rows = self._run(
            "SELECT state, options, result, jobs.id, submission, token, submitted, command,"
            " directory FROM jobs JOIN submissions ON submissions.id = submission"
            f" WHERE {condition}",
            *values,
        )
        options = cache(msgspec.json.Decoder(Options).decode)
        results = msgspec.json.Decoder(Result)
        return [
            BatchJob(State(state), options(given), result and results.decode(result), *rest)
            for state, given, result, *rest in rows
        ]

    def named(self, numbers: Collection[int]) -> list[BatchJob]:
        jobs = self._select(f"jobs.id {AMONG} ORDER BY jobs.id", list(numbers))
        for number in sorted(set(numbers) - {job.number for job in jobs}):
            raise Problem(f"there is no job b{number}; `governor queue` and `history` list them")
        return jobs

    def in_state(self, *states: State, limit: int = -1) -> list[BatchJob]:
        return self._select(f"state {AMONG} ORDER BY position LIMIT ?", states, limit)

    def ended_before(self, when: float) -> list[BatchJob]:
        return self._select("ended < ?", when)

    def ready(self, limit: int) -> list[BatchJob]:
        """Return the next jobs that wait for nothing but their turn."""
        free = f"submission NOT IN (SELECT submission FROM ({UNMET}))"
        return self._select(f"state = 'queued' AND {free} ORDER BY position LIMIT ?", limit)

    def unmet(self) -> dict[int, list[int]]:
        """Return the jobs that each submission comes after, and that have yet to succeed."""
        unmet: dict[int, list[int]] = {}
        for submission, needs, _ in self._run(UNMET):
            unmet.setdefault(submission, []).append(needs)
        return unmet

    def counts(self, numbers: Collection[int] = ()) -> Counter[State]:
        """Count these jobs by state. With none, count all since the oldest pending one came."""
        if numbers:
            condition, values = f"id {AMONG}", list[object]([list(numbers)])
        else:
            since = self._value(f"SELECT min(submitted) FROM jobs WHERE state {AMONG}", PENDING)
            since = since or self._value("SELECT max(submitted) FROM jobs")
            condition, values = "ended IS NULL OR ended >= ?", [since]
        rows = self._run(f"SELECT state, count(*) FROM jobs WHERE {condition} GROUP BY 1", *values)
        return Counter({State(state): count for state, count in rows})

    def context(self, job: BatchJob) -> Context:
        stored = self._value("SELECT context FROM submissions WHERE id = ?", job.submission)
        return msgspec.json.decode(stored, type=Context)

    def attempt(self, job: BatchJob) -> Attempt:
        return Attempt(self.directory, job.label)

    # Changes that are transactions of their own

    def submit(
        self,
        commands: list[list[bytes]],
        directory: bytes,
        options: Options,
        context: Context,
        after: Collection[int],
    ) -> range:
        """Queue all of the commands or none, and return their numbers."""
        encode = msgspec.json.encode
        with self.transaction():
            self.named(after)
            self.directory.expect_work()
            submission = self._run(
                "INSERT INTO submissions (directory, options, context) VALUES (?, ?, ?)",
                *(directory, encode(options), encode(context)),
            ).lastrowid
            for number in set(after):
                self._run("INSERT INTO dependencies VALUES (?, ?)", submission, number)
            last = self._value("SELECT max(seq) FROM sqlite_sequence WHERE name = 'jobs'") or 0
            numbers, now = range(last + 1, last + 1 + len(commands)), time.time()
            self._connection.executemany(
                "INSERT INTO jobs (id, submission, position, state, submitted, command)"
                " VALUES (?, ?, ?, 'queued', ?, ?)",
                (
                    (number, submission, number, now, b"\0".join(argv))
                    for number, argv in zip(numbers, commands, strict=True)
                ),
            )
            if after:
                self.review_dependents()
        return numbers

    def offer_next(self) -> tuple[BatchJob, int] | None:
        """Give the next job an attempt. Returns the job, and the attempt's lock."""
        lock = None
        try:
            with self.transaction():
                for ready in self.ready(1):
                    job = msgspec.structs.replace(ready, token=os.urandom(4).hex())
                    lock = self.attempt(job).create()
                    self._run(
                        "UPDATE jobs SET state = 'offered', token = ? WHERE id = ?",
                        *(job.token, job.number),
                    )
                    return job, lock
        except BaseException:
            if lock is not None:
                os.close(lock)
            raise
        return None

    def settle(self) -> None:
        """Record the attempts that are over. A job that never started is queued again."""
        if not any(self.attempt(job).is_over() for job in self.in_state(State.OFFERED)):
            return
        with self.transaction():
            for job in self.in_state(State.OFFERED):
                attempt = self.attempt(job)
                # A process whose supervisor has just died may start between the two looks.
                if attempt.is_over() and not self.withdraw(job) and attempt.is_over():
                    self.end([job], attempt.result())
        self._delete_old_attempts()

    def _delete_old_attempts(self) -> None:
        """Only after the commit, or a crash could leave a job that ran looking as if it had not."""
        with self.transaction():
            current = {job.label for job in self.in_state(State.OFFERED)}
            for label in set(os.listdir(self.directory.attempts)) - current:
                Attempt(self.directory, label).delete()

    def forget(self, jobs: list[BatchJob]) -> int:
        """Delete ended jobs and their output, except those that a remaining job comes after."""
        count = 0
        with self.transaction():
            # Newest first, since a job can only come after an older one.
            for job in sorted(jobs, key=lambda job: -job.number):
                if not self._run(
                    f"DELETE FROM jobs WHERE id = ? AND state {AMONG}"
                    " AND id NOT IN (SELECT needs FROM dependencies)",
                    *(job.number, ENDED),
                ).rowcount:
                    continue
                count += 1
                self.directory.output(job.number).unlink(missing_ok=True)
                left = "SELECT EXISTS (SELECT 1 FROM jobs WHERE submission = ?)"
                if not self._value(left, job.submission):
                    self._run("DELETE FROM submissions WHERE id = ?", job.submission)
                    self._run("DELETE FROM dependencies WHERE submission = ?", job.submission)
        return count

    # Changes inside the caller's transaction

    def set_state(self, jobs: list[BatchJob], state: State) -> None:
        """Queue or hold jobs that have no attempt."""
        if jobs:
            self.directory.expect_work()
        self._run(
            "UPDATE jobs SET state = ?, token = NULL, ended = NULL, result = NULL"
            f" WHERE id {AMONG}",
            *(state.value, [job.number for job in jobs]),
        )

    def withdraw(self, job: BatchJob) -> bool:
        """Take a job back from the daemon, if it has not started. Returns whether it now waits."""
        if job.state is not State.OFFERED:
            return job.state in PENDING
        if withdrawn := self.attempt(job).withdraw():
            self.set_state([job], State.QUEUED)
        return withdrawn

    def end(self, jobs: Iterable[BatchJob], result: Result) -> None:
        self._run(
            f"UPDATE jobs SET state = ?, token = NULL, ended = ?, result = ? WHERE id {AMONG}",
            *(result.state.value, result.ended, msgspec.json.encode(result)),
            [job.number for job in jobs],
        )
        if result.state is not State.FINISHED:
            self.review_dependents()

    def retry(self, jobs: list[BatchJob], context: Context) -> None:
        """Queue ended jobs again. They take on the cgroup limits of `context`."""
        self.set_state(jobs, State.QUEUED)
        numbers = [job.number for job in jobs]
        self._run(f"UPDATE jobs SET submitted = ? WHERE id {AMONG}", time.time(), numbers)
        for job in {job.submission: job for job in jobs}.values():
            changed = msgspec.structs.replace(self.context(job), limits=context.limits)
            self._run(
                "UPDATE submissions SET context = ? WHERE id = ?",
                *(msgspec.json.encode(changed), job.submission),
            )
        self.review_dependents()

    def reorder(self, jobs: list[BatchJob]) -> None:
        """Put jobs in this order, in the positions that they have between them."""
        numbers = [job.number for job in jobs]
        old = dict(self._run(f"SELECT id, position FROM jobs WHERE id {AMONG}", numbers))
        new = zip(sorted(old.values()), numbers, strict=True)
        self._connection.executemany(
            "UPDATE jobs SET position = ? WHERE id = ?",
            ((position, number) for position, number in new if old[number] != position),
        )

    def review_dependents(self) -> None:
        """Skip the jobs that come after an unsuccessful one, and queue those that no longer do.

        A held job stays held, so that a retry of the other does not release it.
        """
        # One pass is enough, since a submission depends only on earlier ones.
        dependents = self._run("SELECT DISTINCT submission FROM dependencies ORDER BY 1").fetchall()
        for (submission,) in dependents:
            blocker = self._value(
                f"SELECT min(needs) FROM ({UNMET}) WHERE submission = ? AND state {AMONG}",
                *(submission, UNSUCCESSFUL),
            )
            if blocker is None:
                self._run(
                    "UPDATE jobs SET state = 'queued', ended = NULL, result = NULL"
                    " WHERE submission = ? AND state = 'skipped'",
                    submission,
                )
                continue
            result = Result(State.SKIPPED, time.time(), f"b{blocker} did not succeed")
            self._run(
                "UPDATE jobs SET state = 'skipped', ended = ?, result = ?"
                " WHERE submission = ? AND state = 'queued'",
                *(result.ended, msgspec.json.encode(result), submission),
            )
