"""The store's connection to SQLite: waiting for its lock, and saying what is wrong with it."""

import errno
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import msgspec

from governor.batch.store import lock_holders
from governor.batch.store.directory import Directory
from governor.core.errors import Problem

BUSY_S = 60.0  # how long to wait for another process's transaction
HURRY_AFTER_S = 0.5
LEAST_RESERVE = 2**17  # bytes
AMONG = "IN (SELECT value FROM json_each(?))"  # takes a list of any length


class StoreProblem(Problem):
    """The store cannot be used until someone does something."""


class PassingProblem(StoreProblem):
    """The store may work again by itself."""


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _explain(error: Exception, directory: Directory) -> StoreProblem:
    head, number = f"cannot use the batch queue in {directory.path}", getattr(error, "errno", None)
    if _code(error) == sqlite3.SQLITE_FULL or number in (errno.ENOSPC, errno.EDQUOT):
        return PassingProblem(f"{head}: the disk is full; `governor clean` deletes old output")
    if _code(error) == sqlite3.SQLITE_BUSY:
        holders = (f"{p.name} (pid {p.pid})" for p in lock_holders.holders(directory.database))
        return PassingProblem(f"{head}: {next(holders, 'a process')} keeps it locked; end that")
    if _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
        advice = "restore it, or move it away to start a new queue"
        return StoreProblem(f"{directory.database} is damaged ({error}); {advice}")
    # SQLite reports a full quota as an I/O error.
    kind = PassingProblem if _code(error) == sqlite3.SQLITE_IOERR else StoreProblem
    return kind(f"{head}: {error}; check the disk, your quota and the directory's permissions")


class Database:
    def __init__(self, connection: sqlite3.Connection, directory: Directory) -> None:
        self._connection = connection
        self._directory = directory
        connection.text_factory = lambda text: text.decode(errors="replace")
        # Not a write-ahead log: SQLite does not support one on NFS.
        self.run("PRAGMA journal_mode = TRUNCATE")
        self.run("PRAGMA synchronous = FULL")

    def run(self, statement: str, *values: object) -> list[Any]:
        """Return a statement's rows. A list among the values is for `AMONG`."""
        lists = (list, tuple)
        bound = [msgspec.json.encode(v).decode() if isinstance(v, lists) else v for v in values]
        deadline = time.monotonic() + BUSY_S
        while True:
            try:
                return self._connection.execute(statement, bound).fetchall()
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                lock_holders.hurry(self._directory.database)

    def run_for_each(self, statement: str, rows: Iterable[tuple[object, ...]]) -> None:
        self._connection.executemany(statement, rows)

    def value(self, statement: str, *values: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        return next((row[0] for row in self.run(statement, *values)), None)

    def column(self, statement: str, *values: object) -> list[Any]:
        return [row[0] for row in self.run(statement, *values)]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.run("BEGIN IMMEDIATE")
        try:
            yield
            self.run("COMMIT")
        finally:
            self._connection.rollback()


@contextmanager
def connected(directory: Directory, create: bool) -> Iterator[Database]:
    """Open the database. A user who has none gets an empty one."""
    try:
        if create:
            directory.create()
            if not directory.exists():
                raise Problem(f"{directory.path} belongs to another user; set HOME to your own")
        path = directory.database if directory.exists() else ":memory:"
        with (
            lock_holders.unstoppable(),
            closing(sqlite3.connect(path, HURRY_AFTER_S, isolation_level=None)) as connection,
        ):
            yield Database(connection, directory)
    except BrokenPipeError:
        raise
    except (sqlite3.Error, OSError) as error:
        raise _explain(error, directory) from None


def keep_reserve(directory: Directory) -> None:
    """Set disk space aside. Even deleting rows takes some, since the journal has their copies."""
    with (
        suppress(OSError),
        open(os.open(directory.reserve, os.O_WRONLY | os.O_CREAT, 0o600)) as file,
    ):
        wanted = LEAST_RESERVE + 2 * directory.database.stat().st_size
        had, disk = os.fstat(file.fileno()).st_size, os.fstatvfs(file.fileno())
        # It must never be what fills the disk.
        if had < wanted and disk.f_bavail * disk.f_frsize > 2 * (wanted - had):
            os.posix_fallocate(file.fileno(), 0, wanted)


@contextmanager
def using_reserve(directory: Directory) -> Iterator[None]:
    """Surround a command that has to work on a full disk."""
    if not directory.exists():
        yield
        return
    directory.reserve.unlink(missing_ok=True)
    try:
        yield
    finally:
        keep_reserve(directory)
