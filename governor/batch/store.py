"""The user's batch jobs. With `dependencies.py`, this is all that changes their state."""

import os
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import msgspec

from governor.batch import database, dependencies, schema
from governor.batch.attempt import Attempt
from governor.batch.context import Context
from governor.batch.database import AMONG, Database
from governor.batch.directory import Directory
from governor.batch.job import ENDED, PENDING, BatchJob, Lane, Options, Result, State
from governor.batch.post import own_key
from governor.core.errors import Problem

DAMAGED = "its record in the store is damaged; submit it again"
UNREADABLE = (TypeError, ValueError, msgspec.DecodeError)
READY = "state = 'queued' AND blocked = 0"
# Steps through the index from each lane to the next, without reading the jobs in between.
LANES = """
    WITH RECURSIVE lanes (found) AS (
        SELECT min(lane) FROM jobs WHERE state = 'queued' AND blocked = ?1
        UNION ALL
        SELECT (SELECT min(lane) FROM jobs WHERE state = 'queued' AND blocked = ?1 AND lane > found)
        FROM lanes WHERE found IS NOT NULL
    )
    SELECT found, jobs.id FROM lanes JOIN jobs ON jobs.id = (
        SELECT id FROM jobs INDEXED BY jobs_by_lane
        WHERE state = 'queued' AND blocked = ?1 AND lane = found ORDER BY position LIMIT 1
    ) ORDER BY position
"""


@contextmanager
def opened(directory: Directory, create: bool = False) -> Iterator["Store"]:
    """Open the store, and bring it up to date. A user who has none gets an empty one."""
    with database.connected(directory, create) as connection:
        schema.bring_up_to_date(connection, directory)
        store = Store(connection, directory)
        with suppress(sqlite3.OperationalError):  # on a full disk it can still be read
            store.settle()
        yield store


def _job(row: Any, read_options: Callable[[bytes], Options]) -> BatchJob:
    """Make a job of a row. Of a damaged row, only the number and the state are kept."""
    state, options, result, lane, number, submission, token, submitted, command, *rest = row
    with suppress(*UNREADABLE):
        ending = None if state in PENDING else msgspec.json.decode(result, type=Result)
        known = State(state), read_options(options), ending, Lane.decode(lane)
        if isinstance(command, bytes) and isinstance(rest[0], bytes):
            return BatchJob(*known, number, submission, token, float(submitted), command, *rest)
    known_state = State(state) if state in (*PENDING, *ENDED) else State.FAILED
    ending = None if state in PENDING else Result(known_state, 0.0, DAMAGED)
    identity = Lane.decode(""), number, submission, token
    return BatchJob(known_state, Options(), ending, *identity, 0.0, b"?", b"", is_damaged=True)


class Store:
    def __init__(self, connection: Database, directory: Directory) -> None:
        self._database = connection
        self._run, self._value = connection.run, connection.value
        self.directory = directory

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._database.transaction():
            yield

    # Questions

    def _select(self, condition: str, *values: object) -> list[BatchJob]:
        rows = self._run(
            "SELECT state, options, result, lane, jobs.id, submission, token, submitted, command,"
            " directory, item, failed_tries, not_before"
            f" FROM jobs LEFT JOIN submissions ON submissions.id = submission WHERE {condition}",
            *values,
        )
        options = cache(msgspec.json.Decoder(Options).decode)
        return [_job(row, options) for row in rows]

    def named(self, numbers: Collection[int]) -> list[BatchJob]:
        jobs = self._select(f"jobs.id {AMONG} ORDER BY jobs.id", list(numbers))
        for number in sorted(set(numbers) - {job.number for job in jobs}):
            raise Problem(f"there is no job b{number}; `governor queue` and `history` list them")
        return jobs

    def in_state(self, *states: State, limit: int = -1) -> list[BatchJob]:
        first = f"SELECT id FROM jobs WHERE state {AMONG} ORDER BY position LIMIT ?"
        return self._select(f"jobs.id IN ({first}) ORDER BY position", states, limit)

    def ended_before(self, when: float) -> list[BatchJob]:
        return self._select("ended < ?", when)

    def ready(self, limit: int) -> list[BatchJob]:
        """Return the next jobs that wait for nothing but their turn."""
        return self._select(f"{READY} ORDER BY position LIMIT ?", limit)

    def lanes(self, blocked: bool = False) -> list[tuple[Lane, int]]:
        """Return each lane of the queued jobs with the number of its first job, in their order."""
        return [(Lane.decode(lane), number) for lane, number in self._run(LANES, blocked)]

    def backlog(self) -> int:
        return int(self._value("SELECT queued FROM backlog") or 0)

    def has_work(self) -> bool:
        """Whether a job runs, or will start with no further command."""
        return bool(
            self._value(
                f"SELECT EXISTS (SELECT 1 FROM jobs WHERE state = 'offered' OR {READY})"
                " OR EXISTS (SELECT 1 FROM submissions CROSS JOIN jobs"
                " INDEXED BY jobs_by_submission ON submission = submissions.id"
                " WHERE not_before IS NOT NULL AND state = 'queued')"
            )
        )

    def unmet(self) -> dict[int, list[int]]:
        """Return the jobs that each submission comes after, and that have yet to succeed."""
        unmet: dict[int, list[int]] = {}
        rows = "SELECT submission, needs FROM dependencies WHERE verdict != 'met' ORDER BY 1, 2"
        for submission, needs in self._run(rows):
            unmet.setdefault(submission, []).append(needs)
        return unmet

    def with_dependents(self, numbers: Collection[int]) -> set[int]:
        """Return these jobs, and those that come after them at any distance."""
        return set(
            self._database.column(
                "WITH RECURSIVE found (number) AS (SELECT value FROM json_each(?) UNION"
                " SELECT jobs.id FROM found CROSS JOIN dependencies ON needs = number"
                " CROSS JOIN jobs USING (submission)) SELECT number FROM found",
                list(numbers),
            )
        )

    def counts(
        self, numbers: Collection[int] = (), without: Collection[int] = ()
    ) -> Counter[State]:
        """Count these jobs by state. With none, count all since the oldest pending one came."""
        if numbers:
            condition, values = f"id {AMONG}", list[object]([list(numbers)])
        else:
            since = self._value(f"SELECT min(submitted) FROM jobs WHERE state {AMONG}", PENDING)
            since = since or self._value("SELECT max(submitted) FROM jobs")
            condition, values = "(ended IS NULL OR ended >= ?)", [since]
        counts: Counter[State] = Counter()
        for state, count in self._run(
            f"SELECT state, count(*) FROM jobs WHERE {condition} AND id NOT {AMONG} GROUP BY 1",
            *(*values, list(without)),
        ):
            counts[State(state) if state in (*PENDING, *ENDED) else State.FAILED] += count
        return counts

    def context(self, job: BatchJob) -> Context | None:
        """Return what a job inherits, or None if its record is damaged."""
        stored = self._value("SELECT context FROM submissions WHERE id = ?", job.submission)
        with suppress(*UNREADABLE):
            return None if job.is_damaged else msgspec.json.decode(stored, type=Context)
        return None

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
        lane = Lane.of(own_key(), options, commands[0][0])
        with self.transaction():
            self.named(after)
            self.directory.expect_work(lane.post)
            self._run(
                "INSERT INTO submissions (directory, options, context) VALUES (?, ?, ?)",
                *(directory, encode(options), encode(context)),
            )
            submission = self._value("SELECT last_insert_rowid()")
            self._database.run_for_each(
                "INSERT INTO dependencies (submission, needs) VALUES (?, ?)",
                ((submission, number) for number in set(after)),
            )
            last = self._value("SELECT max(seq) FROM sqlite_sequence WHERE name = 'jobs'") or 0
            numbers = range(last + 1, last + 1 + len(commands))
            shared = submission, time.time(), lane.encode(), lane.name
            self._database.run_for_each(
                "INSERT INTO jobs (id, position, command, submission, submitted, lane, name, state)"
                " VALUES (?1, ?1, ?2, ?3, ?4, ?5, ?6, 'queued')",
                (
                    (number, b"\0".join(argv), *shared)
                    for number, argv in zip(numbers, commands, strict=True)
                ),
            )
            if after:
                dependencies.review(self._database, [submission])
        database.keep_reserve(self.directory)
        return numbers

    def offer(self, choose: Callable[[], BatchJob | None]) -> tuple[BatchJob, Context, int] | None:
        """Give the chosen job an attempt. Returns the job, its context and the attempt's lock."""
        lock = None
        try:
            with self.transaction():
                while job := choose():
                    if (context := self.context(job)) is None:
                        self.end([job], Result(State.FAILED, time.time(), DAMAGED))
                        continue
                    job = msgspec.structs.replace(job, token=os.urandom(4).hex())
                    lock = self.attempt(job).create()
                    self._run(
                        "UPDATE jobs SET state = 'offered', token = ? WHERE id = ?",
                        *(job.token, job.number),
                    )
                    return job, context, lock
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

    def fail_stateless(self) -> None:
        """End the jobs whose state is damaged, or others could wait for them for ever."""
        with self.transaction():
            stateless = self._select(f"state NOT {AMONG}", (*PENDING, *ENDED))
            self.end(stateless, Result(State.FAILED, time.time(), DAMAGED))

    def forget(self, jobs: list[BatchJob]) -> list[int]:
        """Delete ended jobs and their output, except those that a remaining job comes after.

        Returns the numbers of those that it has deleted.
        """
        deleted = []
        with self.transaction():
            # Newest first, since a job can only come after an older one.
            for job in sorted(jobs, key=lambda job: -job.number):
                self._run(
                    "DELETE FROM jobs WHERE id = ?1 AND state NOT IN ('queued', 'held', 'offered')"
                    " AND NOT EXISTS (SELECT 1 FROM dependencies WHERE needs = ?1)",
                    job.number,
                )
                if not self._value("SELECT changes()"):
                    continue
                deleted.append(job.number)
                self.directory.output(job.number).unlink(missing_ok=True)
                if not self._value(
                    "SELECT 1 FROM jobs WHERE submission = ? LIMIT 1", job.submission
                ):
                    self._run("DELETE FROM submissions WHERE id = ?", job.submission)
                    self._run("DELETE FROM dependencies WHERE submission = ?", job.submission)
        return deleted[::-1]

    # Changes inside the caller's transaction

    def set_state(self, jobs: list[BatchJob], state: State) -> None:
        """Queue or hold jobs that have no attempt."""
        for post in {job.lane.post for job in jobs}:
            self.directory.expect_work(post)
        self._run(
            "UPDATE jobs SET state = ?, token = NULL, ended = NULL, result = NULL"
            f" WHERE id {AMONG}",
            *(state.value, [job.number for job in jobs]),
        )

    def release(self, jobs: list[BatchJob]) -> None:
        """Queue held jobs. Those that come after a failure are skipped now."""
        self.set_state(jobs, State.QUEUED)
        dependencies.review(self._database, list({job.submission for job in jobs}))

    def withdraw(self, job: BatchJob) -> bool:
        """Take a job back from the daemon, if it has not started. Returns whether it now waits."""
        if job.state is not State.OFFERED:
            return job.state in PENDING
        if withdrawn := self.attempt(job).withdraw():
            self.set_state([job], State.QUEUED)
        return withdrawn

    def end(self, jobs: Iterable[BatchJob], result: Result) -> None:
        numbers = [job.number for job in jobs]
        self._run(
            f"UPDATE jobs SET state = ?, token = NULL, ended = ?, result = ? WHERE id {AMONG}",
            *(result.state.value, result.ended, msgspec.json.encode(result), numbers),
        )
        dependencies.follow(self._database, numbers)

    def retry(self, jobs: list[BatchJob], here: Context) -> None:
        """Queue ended jobs again. They take on the sandbox and the cgroup limits of `here`."""
        post = own_key()
        jobs = [msgspec.structs.replace(job, lane=job.lane._replace(post=post)) for job in jobs]
        self._database.run_for_each(
            "UPDATE jobs SET submitted = ?, lane = ?, failed_tries = 0 WHERE id = ?",
            ((time.time(), job.lane.encode(), job.number) for job in jobs),
        )
        for job in {job.submission: job for job in jobs}.values():
            if context := self.context(job):
                context.limits, context.restrictions = here.limits, here.restrictions
                self._run(
                    "UPDATE submissions SET context = ? WHERE id = ?",
                    *(msgspec.json.encode(context), job.submission),
                )
        self.set_state(jobs, State.QUEUED)
        dependencies.follow(self._database, [job.number for job in jobs])
        dependencies.review(self._database, list({job.submission for job in jobs}))

    def reorder(self, jobs: list[BatchJob]) -> None:
        """Put jobs in this order, in the positions that they have between them."""
        numbers = [job.number for job in jobs]
        old = dict(self._run(f"SELECT id, position FROM jobs WHERE id {AMONG}", numbers))
        new = zip(sorted(old.values()), numbers, strict=True)
        self._database.run_for_each(
            "UPDATE jobs SET position = ? WHERE id = ?",
            ((position, number) for position, number in new if old[number] != position),
        )
