"""Users' batch jobs that have yet to reach the daemon, as their runners report them.

A runner reports before each job that it offers, and once a second. The answer carries an admin's
orders, since only the runner may change its user's store.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable
from typing import Any, NamedTuple

from governor.api.api import Backlog, Operation, Orders
from governor.linux import proc, timer, users

OBEY_S = 10.0
MAX_RUNNERS_PER_USER = 64


class Report(NamedTuple):
    backlog: Backlog
    start: int  # of the runner's process
    heard: float


class Backlogs:
    def __init__(self) -> None:
        self._reports: dict[int, dict[int, Report]] = {}  # by uid, and by the runner's pid
        self._held: dict[int, bool] = {}
        self._removals: dict[tuple[int, str], float] = {}  # the time of each, by uid and store
        self._removed: Counter[int] = Counter()

    def hear(self, uid: int, pid: int, backlog: Backlog) -> Orders:
        reports = self._reports.setdefault(uid, {})
        reports.pop(pid, None)  # the latest comes last
        if runner := proc.find(pid):
            reports[pid] = Report(backlog, runner.start, time.monotonic())
        if len(reports) > MAX_RUNNERS_PER_USER:
            del reports[next(iter(reports))]
        if backlog.is_held:
            self._held.setdefault(uid, True)
        if self._held.get(uid) and not self._size(uid):
            self._held[uid] = False
        if backlog.removed is not None and (uid, backlog.store) in self._removals:
            del self._removals[uid, backlog.store]
            self._removed[uid] += backlog.removed
        return Orders({}, self._held.get(uid, False), self._removals.get((uid, backlog.store)))

    def _stores(self, uid: int) -> dict[str, Report]:
        """Return the latest report on each of a user's stores that still has a runner."""
        reports = self._reports.get(uid, {})
        for pid in [pid for pid, report in reports.items() if not proc.find(pid, report.start)]:
            del reports[pid]
        return {report.backlog.store: report for report in reports.values()}

    def _size(self, uid: int) -> int:
        return sum(report.backlog.jobs for report in self._stores(uid).values())

    def users(self) -> set[int]:
        return {uid for uid in self._reports if self._size(uid) or self._held.get(uid)}

    def listed(self) -> list[dict[str, Any]]:
        return [
            {
                "uid": uid,
                "user": users.name(uid),
                "jobs": self._size(uid),
                "held": self._held.get(uid, False),
            }
            for uid in sorted(self.users())
        ]

    def order(self, operation: Operation, uids: set[int]) -> Awaitable[tuple[int, list[str]]]:
        """Remove, hold or release backlogs now. Await the number of jobs, and any problems."""
        released = sum(self._size(uid) for uid in uids if self._held.get(uid))
        for uid in uids:
            if operation == "rm":
                self._removals |= {(uid, store): time.time() for store in self._stores(uid)}
            else:
                self._held[uid] = operation == "freeze"
        if operation == "thaw":
            return asyncio.sleep(0, (released, []))
        return self._confirm(operation, uids, time.monotonic())

    async def _confirm(
        self, operation: Operation, uids: set[int], since: float
    ) -> tuple[int, list[str]]:
        def has_obeyed(uid: int) -> bool:
            is_due = any(owner == uid for owner, _ in self._removals)
            return not is_due and all(each.heard > since for each in self._stores(uid).values())

        await timer.until(lambda: all(map(has_obeyed, uids)), OBEY_S)
        problems = [
            f"the batch runner of {users.name(uid)} does not answer; it will obey when it does"
            for uid in uids
            if not has_obeyed(uid)
        ]
        if operation == "rm":
            return sum(self._removed.pop(uid, 0) for uid in uids), problems
        return sum(map(self._size, uids)), problems
