"""Which user is next for a resource, such as the CPUs or the GPUs.

What a user holds while another waits adds to their *debt*, and the least debt goes first. So big
and long jobs cost what they take, and the use of an idle machine costs nothing. But a debt is never
collected by keeping a user below their share, if their next job fits within that.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from governor.core.job import Job, State

FADE_S = 3 * 86400.0  # far longer than a job, or a big one would be forgiven before it was paid for


class Contender(NamedTuple):
    """A user who has jobs waiting."""

    first: Job
    jobs: Iterator[Job]
    tie: tuple[float, ...]  # decides between equals


class Turns:
    """Amounts are kept over their jobs' weights."""

    def __init__(self, size: Callable[[Job], float]) -> None:
        """`size` gives the amount that a waiting job will take."""
        self.size = size
        self.held: dict[Job, float] = {}
        self.levels: dict[int, float] = {}  # what each user holds
        self.debts: dict[int, float] = {}
        self.lengths: dict[int, float] = {}  # the seconds of each user's last job
        self.waiting: set[int] = set()
        self.counted_at = -math.inf

    def _catch_up(self, now: float) -> None:
        if now <= self.counted_at:
            return
        seconds, self.counted_at, debts = now - self.counted_at, now, self.debts
        for uid, level in self.levels.items() if self.waiting else ():
            if self.waiting != {uid}:
                debts[uid] = debts.get(uid, 0.0) + level * seconds
        if debts:  # only differences count, and a newcomer begins level with the least
            least = min(debts.get(uid, 0.0) for uid in self.waiting) if len(self.waiting) > 1 else 0
            fading = math.exp(-seconds / FADE_S)
            self.debts = {uid: (d - least) * fading for uid, d in debts.items() if d > least}

    def set_waiting(self, uids: set[int], now: float) -> None:
        """Name the users who wait for the resource itself, and not for a limit of their own."""
        self._catch_up(now)
        self.waiting = uids

    def hold(self, job: Job, amount: float, now: float) -> None:
        old, new = self.held.pop(job, 0.0), amount / job.terms.weight
        if new:
            self.held[job] = new
        if new != old:
            self._catch_up(now)
            if (level := round(self.levels.pop(job.uid, 0.0) + new - old, 6)) > 1e-5:
                self.levels[job.uid] = level
        if old and not new:
            self.lengths[job.uid] = job.time_in(State.RUNNING, now)

    def owes(self, uid: int) -> bool:
        """Whether a user has had more than one of the others who hold some now."""
        debt = self.debts.get(uid, 0.0)
        return any(self.debts.get(other, 0.0) < debt for other in self.levels if other != uid)

    def is_owed(self, uid: int) -> bool:
        debt = self.debts.get(uid, 0.0)
        return any(self.debts.get(other, 0.0) > debt for other in self.levels)

    def order(self, contenders: Mapping[int, Contender]) -> Iterator[Job]:
        """Yield their jobs as if each started, and were as long as its user's last."""
        left, levels, debts = (
            dict(contenders),
            defaultdict(float, self.levels),
            defaultdict(float, self.debts),
        )
        while len(left) > 1:
            firsts = [each.first for each in left.values()]
            total = 1 + sum(levels[job.uid] * job.terms.weight for job in firsts)
            share = total / sum(job.terms.weight for job in firsts) + 1e-6
            is_one_short = any(
                levels[j.uid] + self.size(j) / j.terms.weight <= share for j in firsts
            )
            uid = min(
                left,
                key=lambda uid: (
                    is_one_short and levels[uid] + 2e-6 >= share,
                    *(debts[uid], levels[uid], left[uid].tie),
                ),
            )
            if (job := next(left[uid].jobs, None)) is None:
                del left[uid]
                continue
            yield job
            levels[uid] += (amount := self.size(job) / job.terms.weight)
            debts[uid] += amount * self.lengths.get(uid, 1.0)
        for each in left.values():
            yield from each.jobs
