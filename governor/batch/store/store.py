"""The user's batch jobs. With `dependencies.py`, this is all that changes their state."""

import os
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import groupby, zip_longest
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from governor.batch.store import attempt, conditions, database, dependencies, schema
from governor.batch.store.attempt import Attempt
from governor.batch.store.context import Context
from governor.batch.store.database import AMONG, Database
from governor.batch.store.directory import Directory, sync
from governor.batch.store.groups import IS_CURRENT, Groups
from governor.batch.store.job import (
    ENDED,
    OWN_FAULT,
    PENDING,
    BatchJob,
    Lane,
    Options,
    Result,
    Spent,
    State,
    Submission,
    encode_values,
)
from governor.batch.store.post import own_key
from governor.core.errors import Problem

DAMAGED = "its record in the store is damaged; submit it again"
MORE_ROOM = 2  # times what a job had when it ran out of memory
NOTHING_SPENT = Spent()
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


class Offered(NamedTuple):
    job: BatchJob
    context: Context


@contextmanager
def opened(directory: Directory, create: bool = False, settles: bool = True) -> Iterator["Store"]:
    """Open the store, and bring it up to date. A user who has none gets an empty one."""
    with database.connected(directory, create) as connection:
        schema.bring_up_to_date(connection, directory)
        store = Store(connection, directory)
        with suppress(sqlite3.OperationalError, OSError):  # on a full disk it can still be read
            if settles:
                store.settle()
        yield store


def _job(row: Any, read_options: Callable[[bytes], Options]) -> BatchJob:
    """Make a job of a row. Of a damaged row, only the number and the state are kept."""
    state, options, result, lane, earlier, number, submission, token, position, *rest = row
    identity = number, submission, token, position if isinstance(position, int) else number
    submitted, command, *rest = rest
    with suppress(*UNREADABLE):
        ending = None if state in PENDING else msgspec.json.decode(result, type=Result)
        spent = msgspec.json.decode(earlier, type=Spent) if earlier else NOTHING_SPENT
        known = State(state), read_options(options), ending, Lane.decode(lane), spent
        if all(isinstance(each, bytes) for each in (command, rest[0], rest[1] or b"")):
            return BatchJob(*known, *identity, float(submitted), command, *rest)
    known_state = State(state) if state in (*PENDING, *ENDED) else State.FAILED
    ending = None if state in PENDING else Result(known_state, 0.0, DAMAGED)
    known = known_state, Options(), ending, Lane.decode(""), NOTHING_SPENT
    return BatchJob(*known, *identity, 0.0, b"?", b"", is_damaged=True)


def _group_of(job: BatchJob) -> tuple[str, object]:
    """Return the condition for the jobs of its name or, if it has none, of its `submit`."""
    return ("name = ?", job.lane.name) if job.lane.name else ("submission = ?", job.submission)


class Store:
    def __init__(self, connection: Database, directory: Directory) -> None:
        self._database = connection
        self._run, self._value = connection.run, connection.value
        self.transaction = connection.transaction
        self.directory = directory
        self.groups = Groups(connection)

    # Questions

    def _select(self, condition: str, *values: object) -> list[BatchJob]:
        rows = self._run(
            "SELECT state, options, result, lane, earlier, jobs.id, submission, token, position,"
            " submitted, command, directory, item, failed_tries, not_before, time_limit,"
            " (SELECT newer FROM replaced WHERE job = jobs.id)"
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

    def in_state(self, *states: State) -> list[BatchJob]:
        return self._select(f"state {AMONG} ORDER BY position", states)

    def current(self, *states: State) -> list[BatchJob]:
        """Return the jobs in these states that have not been replaced."""
        return self._select(f"state {AMONG} AND {IS_CURRENT} ORDER BY position", states)

    def first_ended(self, numbers: Collection[int]) -> BatchJob | None:
        ended = f"SELECT id FROM jobs WHERE id {AMONG} AND +ended IS NOT NULL ORDER BY +ended"
        return next(iter(self._select(f"jobs.id = ({ended} LIMIT 1)", list(numbers))), None)

    def numbers_in(self, *states: State) -> list[int]:
        return self._database.column(f"SELECT id FROM jobs WHERE state {AMONG}", states)

    def waiting(self, limit: int, first_only: list[str]) -> list[BatchJob]:
        """Return queued and held jobs in order. Of the names in `first_only`, one job each."""
        waits = "FROM jobs WHERE state IN ('queued', 'held') AND name"
        first = (
            f"SELECT id FROM (SELECT id, position {waits} NOT {AMONG} UNION ALL"
            f" SELECT id, min(position) {waits} {AMONG} GROUP BY name ORDER BY 2 LIMIT ?)"
        )
        return self._select(
            f"jobs.id IN ({first}) ORDER BY position", first_only, first_only, limit
        )

    def ended_before(self, when: float) -> list[BatchJob]:
        return self._select("ended < ?", when)

    def last_ended(self, states: Sequence[State], limit: int, since: float) -> list[BatchJob]:
        """Return the jobs that have ended last, the oldest first. A limit of -1 is none."""
        latest = (
            "SELECT id FROM jobs INDEXED BY jobs_by_end"
            f" WHERE ended >= ? AND +state {AMONG} ORDER BY ended DESC, id DESC LIMIT ?"
        )
        return self._select(f"jobs.id IN ({latest}) ORDER BY ended, jobs.id", since, states, limit)

    def ready(self, like: int, limit: int) -> list[BatchJob]:
        """Return the next jobs in one job's lane that wait for nothing but their turn."""
        first = (
            f"SELECT id FROM jobs INDEXED BY jobs_by_lane WHERE {READY}"
            " AND lane = (SELECT lane FROM jobs WHERE id = ?) ORDER BY position LIMIT ?"
        )
        return self._select(f"jobs.id IN ({first}) ORDER BY position", like, limit)

    def lanes(self, blocked: bool = False) -> list[tuple[Lane, int]]:
        """Return each lane of the queued jobs with the number of its first job, in their order."""
        return [(Lane.decode(lane), number) for lane, number in self._run(LANES, blocked)]

    def backlog(self) -> int:
        return int(self._value("SELECT queued FROM backlog") or 0)

    def has_pending(self, numbers: Collection[int], without: Collection[int]) -> bool:
        """Whether one of these jobs or, with none, any job has yet to end."""
        among = f"+state {AMONG} AND id {AMONG}" if numbers else f"state {AMONG} AND id NOT {AMONG}"
        found = f"SELECT 1 FROM jobs WHERE {among} AND id NOT {AMONG} LIMIT 1"
        return bool(self._value(found, PENDING, list(numbers), list(without)))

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

    def unmet(self, jobs: Sequence[BatchJob]) -> dict[int, list[int]]:
        return dependencies.unmet(self._database, jobs)

    def stranded(self) -> list[BatchJob]:
        return self.named(dependencies.stranded(self._database))

    def with_dependents(self, numbers: Collection[int]) -> set[int]:
        return dependencies.with_dependents(self._database, numbers)

    def awaited(self, numbers: Collection[int], without: Collection[int]) -> list[BatchJob]:
        """Return the unended ones of these jobs, or of all, and of those that they come after.

        Of a submission's queued jobs, one stands for the rest.
        """
        chosen = self._database.column(
            "SELECT id FROM jobs WHERE +state IN ('queued', 'offered')"  # so it searches by id
            f" AND id NOT {AMONG} AND {'id' if numbers else 'id NOT'} {AMONG}",
            *(list(without), list(numbers)),
        )
        return self._select(
            f"jobs.id IN (SELECT min(id) FROM jobs WHERE id {AMONG}"
            " GROUP BY submission, (state = 'offered') * id)",
            list(dependencies.with_awaited(self._database, chosen)),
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
        return attempt.of(self.directory, job.label)

    # Changes that are transactions of their own

    def submit(self, wanted: Submission, context: Context) -> range:
        """Queue all of the commands or none, and return their numbers."""
        encode, post, name = msgspec.json.encode, own_key(), wanted.options.name or ""
        lane, items = Lane.chooser(post, wanted.options), map(encode_values, wanted.values)
        commands = list(zip_longest(map(b"\0".join, wanted.commands), items))
        with self.transaction():
            needs = conditions.shared(self._database, wanted)
            pairs = conditions.pairs(self._database, wanted)
            self.directory.expect_work(post)
            self._run(
                "INSERT INTO submissions (directory, options, context, not_before)"
                " VALUES (?, ?, ?, ?)",
                *(wanted.directory, encode(wanted.options), encode(context), wanted.not_before),
            )
            submission = self._value("SELECT last_insert_rowid()")
            self._database.run_for_each(
                "INSERT INTO dependencies (submission, needs, any_end) VALUES (?, ?, ?)",
                ((submission, *each) for each in needs.items()),
            )
            last = self._value("SELECT max(seq) FROM sqlite_sequence WHERE name = 'jobs'") or 0
            numbers, now = range(last + 1, last + 1 + len(wanted.commands)), time.time()
            self.groups.replace(name, wanted.directory, dict(zip(commands, numbers, strict=True)))
            self._database.run_for_each(
                "INSERT INTO pairs VALUES (?, ?)", ((numbers[at], need) for at, need in pairs)
            )
            self._database.run_for_each(
                "INSERT INTO jobs (id, position, command, lane, item, submission, submitted, name,"
                " state) VALUES (?1, ?1, ?2, ?3, ?4, ?5, ?6, ?7, 'queued')",
                (
                    (number, command, lane(command), item, submission, now, name)
                    for number, (command, item) in zip(numbers, commands, strict=True)
                ),
            )
            if needs or pairs or wanted.not_before:
                dependencies.review(self._database, [submission])
            if wanted.at_once is not None:
                self.set_at_once(name, wanted.at_once)
        database.keep_reserve(self.directory)
        return numbers

    def release_due(self) -> None:
        """Unblock the jobs whose time has come."""
        due = "SELECT id FROM submissions WHERE not_before <= ?"
        if submissions := self._database.column(due, time.time()):
            with self.transaction():
                self._run(f"UPDATE submissions SET not_before = NULL WHERE id {AMONG}", submissions)
                dependencies.review(self._database, submissions)

    def offer(self, choose: Callable[[], list[BatchJob]]) -> tuple[list[Offered], int | None]:
        """Give an attempt to each job that `choose` returns. Also returns their journal's lock."""
        offered: list[Offered] = []
        contexts: dict[int, Context | None] = {}
        token, lock = attempt.new_token(), None
        try:
            with self.transaction():
                for job in choose():
                    if job.submission not in contexts and not job.is_damaged:
                        contexts[job.submission] = self.context(job)
                    if job.is_damaged or (context := contexts[job.submission]) is None:
                        self.end([job], Result(State.FAILED, time.time(), DAMAGED))
                    else:
                        job = msgspec.structs.replace(job, state=State.OFFERED, token=token)
                        offered.append(Offered(job, context))
                if offered:
                    lock = self.attempt(offered[0].job).journal.create()
                    sync(self.directory.attempts)  # or after a power cut the jobs would run again
                    self._run(
                        f"UPDATE jobs SET state = 'offered', token = ? WHERE id {AMONG}",
                        *(token, [each.job.number for each in offered]),
                    )
        except BaseException:
            if lock is not None:
                os.close(lock)
            raise
        return offered, lock

    def offered(self) -> dict[str, int]:
        """Return the number of each job that has an attempt, by that attempt's label."""
        return dict(
            self._run("SELECT printf('b%d.%s', id, token), id FROM jobs WHERE state = 'offered'")
        )

    def settle(self, unstarted: Container[str] = ()) -> None:
        """Record the attempts that are over. A job that never started is queued again."""
        labels = (label for label in self.offered() if label not in unstarted)
        attempts = (attempt.of(self.directory, label) for label in labels)
        if not (over := {each.number: each for each in attempts if each.is_over()}):
            return
        with self.transaction():
            results = []
            for job in self._select(f"+state = 'offered' AND jobs.id {AMONG}", list(over)):
                if (ended := over[job.number]).label != job.label:
                    continue
                if result := ended.read(Result):
                    results.append((job, result))
                # A supervisor whose runner has died may start it between the two looks.
                elif not self.withdraw(job) and ended.is_over():
                    results.append((job, ended.result()))
            self._record([each for each in results if not self._try_again(*each)])
        self.delete_old_attempts()

    def _try_again(self, job: BatchJob, result: Result) -> bool:
        if not job.is_tried_again_after(result):
            return False
        lane = job.lane
        if result.state is State.OUT_OF_MEMORY:
            more = MORE_ROOM * max(result.peak_memory, lane.memory or 0)
            lane = lane._replace(memory=min(more, job.options.max_memory or more) or None)
        self.set_state([job], State.QUEUED)
        self._run(
            "UPDATE jobs SET failed_tries = failed_tries + 1, lane = ?, earlier = ? WHERE id = ?",
            *(lane.encode(), msgspec.json.encode(job.earlier.plus(result)), job.number),
        )
        return True

    def delete_old_attempts(self) -> None:
        """Delete settled attempts. Before the commit, a crash would let their jobs run twice."""
        with self.transaction():
            tokens = self._database.column(
                "SELECT DISTINCT token FROM jobs WHERE state = 'offered'"
            )
            names = os.listdir(self.directory.attempts)
        for name in (name for name in names if name.rpartition(".")[2] not in tokens):
            if (path := self.directory.attempts / name).is_dir():
                import shutil  # it is slow to import, and only an earlier format has directories

                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def fail_stateless(self) -> None:
        """End the jobs whose state is damaged, or others could wait for them for ever."""
        with self.transaction():
            stateless = self._select(f"state NOT {AMONG}", (*PENDING, *ENDED))
            self.end(stateless, Result(State.FAILED, time.time(), DAMAGED))

    def forget(self, jobs: list[BatchJob]) -> list[int]:
        """Delete ended jobs and their output, except those that a remaining job comes after.

        Returns the numbers of those that it has deleted.
        """
        with self.transaction():
            deleted = dependencies.unneeded(self._database, [job.number for job in jobs])
            for number in deleted:  # first, since on a full disk the rest needs their space
                self.directory.output(number).unlink(missing_ok=True)
            self._run(f"DELETE FROM jobs WHERE id {AMONG}", deleted)
            for submission in {job.submission for job in jobs}:
                self._drop_if_empty(submission)
        return deleted

    # Changes inside the caller's transaction

    def _drop_if_empty(self, submission: int) -> None:
        if not self._value("SELECT 1 FROM jobs WHERE submission = ? LIMIT 1", submission):
            self._run("DELETE FROM submissions WHERE id = ?", submission)
            self._run("DELETE FROM dependencies WHERE submission = ?", submission)

    def set_at_once(self, name: str, at_once: int) -> None:
        """Limit the jobs of a name, or with 0 lift the limit. Those that have started go on."""
        self.groups.set_places(name, at_once)
        offered = [job for job in self.in_state(State.OFFERED) if job.lane.name == name]
        excess = len(offered) - at_once if at_once else 0
        for job in reversed(offered):
            if excess > 0 and self.withdraw(job):
                excess -= 1

    def set_state(self, jobs: list[BatchJob], state: State) -> None:
        """Queue or hold jobs that have no attempt."""
        for post in {job.lane.post for job in jobs}:
            self.directory.expect_work(post)
        self._run(
            "UPDATE jobs SET state = ?, token = NULL, ended = NULL, result = NULL"
            f" WHERE id {AMONG}",
            *(state.value, numbers := [job.number for job in jobs]),
        )
        dependencies.take_back(self._database, numbers)

    def withdraw(self, job: BatchJob) -> bool:
        """Take a job back from its runner, if it has not started. Returns whether it now waits."""
        if job.state is not State.OFFERED:
            return job.state in PENDING
        if withdrawn := self.attempt(job).withdraw():
            self.set_state([job], State.QUEUED)
        return withdrawn

    def end(self, jobs: Iterable[BatchJob], result: Result) -> None:
        self._record([(job, result) for job in jobs])

    def _record(self, results: list[tuple[BatchJob, Result]]) -> None:
        self._database.run_for_each(
            "UPDATE jobs SET state = ?, token = NULL, ended = ?, result = ? WHERE id = ?",
            ((r.state.value, r.ended, msgspec.json.encode(r), job.number) for job, r in results),
        )
        dependencies.follow(self._database, [job.number for job, _ in results])
        failed = (job for job, each in results if job.options.max_fails and each.state in OWN_FAULT)
        for job in {job.submission: job for job in failed}.values():
            self._count_failures(job)

    def _count_failures(self, job: BatchJob) -> None:
        """Skip the rest of a job's group, if too many have failed since it was submitted."""
        group, key = _group_of(job)
        failed = f"SELECT count(*) FROM jobs WHERE {group} AND state {AMONG} AND +ended >= ?"
        if self._value(failed, key, OWN_FAULT, job.submitted) < job.options.max_fails:
            return
        cleaning_up = (  # after the group itself
            "SELECT dependencies.submission FROM dependencies JOIN jobs AS need"
            " ON need.id = needs WHERE any_end AND need.name = ?2 AND need.name != ''"
        )
        group += f" AND submission NOT IN ({cleaning_up})"
        for offered in self._select(f"{group} AND state = 'offered'", key, job.lane.name):
            self.withdraw(offered)
        rest = self._database.column(
            f"SELECT id FROM jobs WHERE {group} AND state = 'queued'", key, job.lane.name
        )
        reason = f"--max-fails {job.options.max_fails} was reached"
        dependencies.skip(self._database, rest, reason, is_halted=True)
        dependencies.follow(self._database, rest)

    def halted_with(self, jobs: list[BatchJob]) -> list[BatchJob]:
        """Return the jobs that `--max-fails` has skipped in the groups of these."""
        halted = f"state = 'skipped' AND halted AND {IS_CURRENT}"
        groups = {_group_of(job) for job in jobs if job.state is not State.FINISHED}
        return [job for each, key in groups for job in self._select(f"{each} AND {halted}", key)]

    def set_time_limit(self, jobs: list[BatchJob], seconds: float) -> None:
        for job in (job for job in jobs if job.state is State.OFFERED):
            self.attempt(job).set_time_limit(seconds)
        numbers = [job.number for job in jobs]
        self._run(f"UPDATE jobs SET time_limit = ? WHERE id {AMONG}", seconds, numbers)

    def retry(self, jobs: list[BatchJob], here: Context, changes: Mapping[str, Any] = {}) -> None:
        """Queue ended jobs again, with changed options and the sandbox and cgroups of `here`."""
        post, now, submissions = own_key(), time.time(), []
        key, keeps_limit = attrgetter("submission"), "time_limit" not in changes
        for _, grouped in groupby(sorted(jobs, key=key), key):
            siblings = list(grouped)
            options = msgspec.structs.replace(siblings[0].options, **changes).checked()
            submissions.append(new := self._copy_submission(siblings[0], options, here))
            lane = Lane.chooser(post, options)
            self._database.run_for_each(
                "UPDATE jobs SET submission = ?, submitted = ?, lane = ?, failed_tries = 0,"
                " earlier = NULL, halted = 0, time_limit = ?,"
                " state = 'queued', ended = NULL, result = NULL WHERE id = ?",
                (
                    (
                        new,
                        now,
                        lane(job.command),
                        job.own_time_limit if keeps_limit else None,
                        job.number,
                    )
                    for job in siblings
                ),
            )
            self._drop_if_empty(siblings[0].submission)
            self.directory.expect_work(post)
        numbers = [job.number for job in jobs]
        self._run(f"DELETE FROM replaced WHERE job {AMONG}", numbers)
        dependencies.take_up_replacements(self._database, numbers)
        dependencies.follow(self._database, numbers)
        dependencies.review(self._database, submissions)

    def _copy_submission(self, job: BatchJob, options: Options, here: Context) -> int:
        """Make a submission like a job's own, whose other jobs are to stay as they are."""
        if context := self.context(job):
            context.limits, context.restrictions = here.limits, here.restrictions
        self._run(
            "INSERT INTO submissions (directory, options, context) VALUES (?, ?, ?)",
            *(job.directory, msgspec.json.encode(options), msgspec.json.encode(context)),
        )
        new: int = self._value("SELECT last_insert_rowid()")
        self._run(
            "INSERT INTO dependencies (submission, needs, any_end)"
            " SELECT ?, needs, any_end FROM dependencies WHERE submission = ?",
            *(new, job.submission),
        )
        return new

    def put_first(self, numbers: list[int]) -> None:
        """Put these jobs ahead of all others, in this order."""
        first = self._database.value("SELECT min(position) FROM jobs")
        self._database.run_for_each(
            "UPDATE jobs SET position = ? WHERE id = ?", enumerate(numbers, first - len(numbers))
        )

    def reorder(self, jobs: list[BatchJob]) -> None:
        """Put jobs in this order, in the positions that they have between them."""
        numbers = [job.number for job in jobs]
        old = dict(self._run(f"SELECT id, position FROM jobs WHERE id {AMONG}", numbers))
        new = zip(sorted(old.values()), numbers, strict=True)
        self._database.run_for_each(
            "UPDATE jobs SET position = ? WHERE id = ?",
            ((position, number) for position, number in new if old[number] != position),
        )
