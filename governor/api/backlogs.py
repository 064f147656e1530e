"""Users' batch jobs whose turn is not yet near, and an admin's word on them.

Only a runner may change its user's store, so it gets that word as orders.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable
from typing import Any

from governor.api.api import Operation
from governor.api.runner_messages import Orders, Report
from governor.api.runners import Runner, Runners
from governor.linux import timer, users

OBEY_S = 10.0


class Backlogs:
    def __init__(self, runners: Runners) -> None:
        self._runners = runners
        self._held: dict[int, bool] = {}
        self._removals: dict[Runner, float] = {}  # the time of each, until it has been obeyed
        self._removed: Counter[int] = Counter()
        runners.is_barred = lambda each: each in self._removals or self._held.get(each.uid, False)
        runners.complete = self._complete

    def hear(self, runner: Runner, report: Report) -> None:
        uid = runner.uid
        if report.is_held:
            self._held.setdefault(uid, True)
        if self._held.get(uid) and not any(r.entries or r.report.queued for r in self._of(uid)):
            self._held[uid] = False
        if report.removed is not None and runner in self._removals:
            del self._removals[runner]
            self._removed[uid] += report.removed

    def forget(self, runner: Runner) -> None:
        self._removals.pop(runner, None)

    def _complete(self, runner: Runner, orders: Orders) -> None:
        orders.is_held = self._held.get(runner.uid, False)

    def _of(self, uid: int) -> list[Runner]:
        return [runner for runner in self._runners.open if runner.uid == uid]

    def _size(self, uid: int) -> int:
        runners = sorted(self._of(uid), key=lambda runner: runner.heard)
        stores = {runner.store: runner.report.queued for runner in runners}
        described = sum(each.is_in_backlog for r in runners for each in r.entries.values())
        return sum(stores.values()) + described + sum(r.report.undescribed for r in runners)

    def users(self) -> set[int]:
        uids = {runner.uid for runner in self._runners.open}
        return {uid for uid in uids if self._size(uid) or self._held.get(uid)}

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
            for runner in self._of(uid):
                orders = self._runners.orders_for(runner)
                if operation == "rm":
                    orders.remove_before = self._removals[runner] = time.time()
            if operation != "rm":
                self._held[uid] = operation == "freeze"
        if operation == "thaw":
            return asyncio.sleep(0, (released, []))
        return self._confirm(operation, uids)

    async def _confirm(self, operation: Operation, uids: set[int]) -> tuple[int, list[str]]:
        def has_obeyed(uid: int) -> bool:
            is_held = self._held.get(uid, False)
            return all(
                runner not in self._removals and runner.report.is_held == is_held
                for runner in self._of(uid)
            )

        await timer.until(lambda: all(map(has_obeyed, uids)), OBEY_S)
        problems = [
            f"the batch runner of {users.name(uid)} does not answer; it will obey when it does"
            for uid in uids
            if not has_obeyed(uid)
        ]
        if operation == "rm":
            return sum(self._removed.pop(uid, 0) for uid in uids), problems
        return sum(map(self._size, uids)), problems
