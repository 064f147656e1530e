"""Telling the daemon how many jobs are yet to be offered, and obeying an admin's word on them."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from governor.api import api
from governor.batch.store import database
from governor.batch.store.directory import Directory
from governor.batch.store.job import Result, State
from governor.batch.store.store import Store
from governor.core.errors import Problem
from governor.shim import locate


class Backlog:
    def __init__(self, directory: Directory) -> None:
        self.name = locate.digest(bytes(directory.path)).decode()
        self.is_held = False
        self.told: Path | None = None  # the spool of the daemon that has our last report

    def report(self, jobs: Store, spool: Path) -> dict[str, api.Hindrance | None]:
        """Return what hinders the offered jobs, by label. Raises Problem if none may be offered."""
        self.told = spool
        orders = self._send(spool, jobs.backlog())
        if orders.remove_before is not None:
            removed = self._remove(jobs, orders.remove_before)
            orders = self._send(spool, jobs.backlog(), removed)
        if self.is_held:
            raise Problem("an admin holds your batch jobs, until `governor ctl thaw`")
        return orders.waiting

    def withdraw(self) -> None:
        """Report that nothing is left to offer."""
        if self.told:
            self._send(self.told, 0)
        self.told = None

    def _send(self, spool: Path, count: int, removed: int | None = None) -> api.Orders:
        report = api.Backlog(self.name, count, self.is_held, removed)
        with suppress(Problem):  # if the daemon has gone, no job starts anyway
            answer = api.ask(api.Request("backlog", backlog=report), [spool])
            orders = msgspec.convert(answer, api.Orders)
            self.is_held = orders.is_held
            return orders
        return api.Orders()

    def _remove(self, jobs: Store, before: float) -> int:
        with database.using_reserve(jobs.directory), jobs.transaction():
            waiting = jobs.in_state(State.QUEUED, State.HELD)
            chosen = [job for job in waiting if job.submitted <= before]
            jobs.end(chosen, Result(State.REMOVED, time.time(), "an admin removed it"))
        return len(chosen)
