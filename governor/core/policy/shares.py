"""The order of the queue: users share equally, then a user's terminals, then first come first.

At each level the account with the fewest CPUs goes next. Among equals, it is the one that has used
the least CPU time lately.
"""

import heapq
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from governor.core.job import Job
from governor.core.policy.base import Line

FADE_S = 60.0  # CPU time that was used this long ago counts for about a third


@dataclass(eq=False)
class Account:
    """A user or a terminal."""

    jobs: int = 0
    share: float = 0.0  # the whole CPUs that its running jobs want, over their weights
    # The logarithm of its faded CPU time. Later use is scaled up, so nothing has to be faded down.
    used: float = -math.inf
    terminals: "Line[Account]" = field(default_factory=Line)  # a user's, that have jobs waiting
    waiting: Line[Job] = field(default_factory=Line)  # a terminal's
    brief: set[Job] = field(default_factory=set)  # those waiting that are not known to run long

    def in_order(self, skipped: Container["Account"]) -> Iterator[Job]:
        yield from _merge(self.terminals, skipped)
        for job in self.waiting:
            if self in skipped:
                return
            yield job


def _merge(line: Line[Account], skipped: Container[Account]) -> Iterator[Job]:
    """Yield accounts' jobs as if each got a CPU. Only as many accounts are read as are needed."""
    heap: list[tuple[tuple[float, ...], Iterator[Job]]] = []
    accounts = iter(line)
    upcoming = next(accounts, None)
    while heap or upcoming:
        if upcoming and (not heap or line.keys[upcoming] < heap[0][0]):
            key, jobs = line.keys[upcoming], upcoming.in_order(skipped)
            upcoming = next(accounts, None)
        else:
            key, jobs = heapq.heappop(heap)
        if job := next(jobs, None):
            yield job
            heapq.heappush(heap, ((key[0] + 1 / job.terms.weight, *key[1:]), jobs))


class Shares:
    def __init__(self) -> None:
        self.users: Line[Account] = Line()  # those that have jobs waiting
        self.accounts: dict[tuple[int, ...], Account] = {}
        self.share_of: dict[Job, float] = {}
        self.terminal_of: dict[Job, int] = {}

    def of(self, job: Job) -> tuple[Account, Account]:
        """Return the accounts of a job's user and terminal."""
        return self.accounts[job.uid,], self.accounts[job.uid, self.terminal_of[job]]

    def add(self, job: Job) -> None:
        if job not in self.share_of:
            self.share_of[job], self.terminal_of[job] = 0.0, job.terminal
            self._count(1, (job.uid,), (job.uid, job.terminal))
        elif (old := self.terminal_of[job]) != job.terminal:  # it waits, and its owner has moved it
            self.leave_line(job)
            self.terminal_of[job] = job.terminal
            self._count(1, (job.uid, job.terminal))
            self._count(-1, (job.uid, old))

    def remove(self, job: Job) -> None:
        del self.share_of[job]
        self._count(-1, (job.uid,), (job.uid, self.terminal_of.pop(job)))

    def _count(self, change: int, *names: tuple[int, ...]) -> None:
        for name in names:
            if name not in self.accounts:
                self.accounts[name] = Account()
            self.accounts[name].jobs += change
            if not self.accounts[name].jobs:
                del self.accounts[name]

    def join_line(self, job: Job, may_be_brief: bool) -> None:
        _, terminal = self.of(job)
        terminal.waiting.put(job, job.rank)
        if may_be_brief:
            terminal.brief.add(job)
        self._reorder(job)

    def leave_line(self, job: Job) -> None:
        _, terminal = self.of(job)
        terminal.waiting.discard(job)
        terminal.brief.discard(job)
        self._reorder(job)

    def charge(self, job: Job, cpus: float, seconds: float, now: float) -> None:
        """Note the CPUs that a job wants now, and the CPU time that it has used since last time."""
        share = round(round(cpus) / job.terms.weight, 6)
        if share == self.share_of[job] and seconds <= 0:
            return
        for account in self.of(job):
            account.share = round(account.share + share - self.share_of[job], 6)
            if seconds > 0:
                new = math.log(seconds / job.terms.weight) + now / FADE_S
                account.used = max(account.used, new) + math.log1p(
                    math.exp(-abs(account.used - new))
                )
        self.share_of[job] = share
        self._reorder(job)

    def _reorder(self, job: Job) -> None:
        user, terminal = self.of(job)
        if first := next(iter(terminal.waiting), None):
            user.terminals.put(terminal, (terminal.share, terminal.used, *first.rank))
        else:
            user.terminals.discard(terminal)
        if best := next(iter(user.terminals), None):
            self.users.put(user, (user.share, user.used, *user.terminals.keys[best][2:]))
        else:
            self.users.discard(user)

    def in_order(self, skipped: Container[Account] = ()) -> Iterator[Job]:
        """Yield the waiting jobs, except those of terminals that the caller adds to `skipped`."""
        return _merge(self.users, skipped)

    def standing(self, job: Job) -> tuple[float, ...]:
        """The higher this is, the more a running job's user and terminal have."""
        user, terminal = self.of(job)
        return user.share, terminal.share, terminal.used, *job.rank

    def is_owed(self, waiting: Job, by: Job) -> bool:
        """Whether shares would be fairer if `waiting` ran in place of the running job `by`."""
        for creditor, debtor in zip(self.of(waiting), self.of(by), strict=True):
            if creditor is not debtor:
                after = round(debtor.share - self.share_of[by], 6)
                return (creditor.share, creditor.used) < (after, debtor.used)
        return False
