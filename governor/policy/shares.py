"""The order of the queue: users take `turns`, then a user's terminals share, then first come first.

Of the terminals, the one with the fewest CPUs goes next. Among equals, it is the one that has used
the least CPU time lately. A favoured terminal's CPUs and time count for less among its user's.
"""

import heapq
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

from governor.core.job import Job
from governor.core.workspace import weight_of
from governor.policy.ledger import Part
from governor.policy.line import Line
from governor.policy.turns import Contender, Turns

FADE_S = 60.0  # CPU time that was used this long ago counts for about a third
LEAST_TURN_S = 0.01  # of CPU time, so that a job which ends before it is read has still had a turn


@dataclass(eq=False)
class Account:
    """A user or a terminal."""

    uid: int
    jobs: int = 0
    cpus: float = 0.0  # that its running jobs count for, each over its weight
    favour: float = 1.0  # the weight of a terminal's workspace
    # The logarithm of its faded CPU time. Later use is scaled up, so nothing has to be faded down.
    used: float = -math.inf
    terminals: "Line[Account]" = field(default_factory=Line)  # a user's that have jobs waiting
    waiting: Line[Job] = field(default_factory=Line)  # a terminal's waiting jobs
    brief: set[Job] = field(default_factory=set)  # those of them that are not known to run long

    @property
    def share(self) -> float:
        return self.share_of(self.cpus)

    @property
    def first(self) -> Job:
        """The next job of a user who has some waiting."""
        return self.terminals.items[0].waiting.items[0]

    def share_of(self, cpus: float) -> float:
        """Rounding down leaves it to the CPU time used, where there are too few CPUs to share."""
        return cpus if self.favour == 1 else cpus // self.favour

    def in_order(self, skipped: Container["Account"]) -> Iterator[Job]:
        yield from _merge(self.terminals, skipped)
        for job in self.waiting:
            if self in skipped:
                return
            yield job


def _merge(line: Line[Account], skipped: Container[Account]) -> Iterator[Job]:
    """Yield accounts' jobs as if each got a CPU. Only as many accounts are read as are needed."""
    heap: list[tuple[tuple[float, ...], float, Account, Iterator[Job]]] = []
    accounts = iter(line)
    upcoming = next(accounts, None)
    while heap or upcoming:
        if upcoming and (not heap or line.keys[upcoming] < heap[0][0]):
            key, cpus, account = line.keys[upcoming], upcoming.cpus, upcoming
            jobs = account.in_order(skipped)
            upcoming = next(accounts, None)
        else:
            key, cpus, account, jobs = heapq.heappop(heap)
        if job := next(jobs, None):
            yield job
            cpus += 1 / job.terms.weight
            heapq.heappush(heap, ((account.share_of(cpus), *key[1:]), cpus, account, jobs))


@dataclass(slots=True)
class Member:
    """A job's part in its accounts."""

    accounts: tuple[Account, Account]  # its user's and its terminal's
    terminal: int
    charged: float  # the CPU time that it had used when it was last charged
    share: float = 0.0


class Shares(Part):
    def __init__(self, may_be_brief: Callable[[Job], bool]) -> None:
        self.may_be_brief = may_be_brief
        self.accounts: dict[tuple[int, ...], Account] = {}
        self.members: dict[Job, Member] = {}
        self.turns = Turns(lambda job: job.stated_cpus or 1.0)
        self._users: Line[Account] = Line()
        self._unsorted: dict[tuple[Account, Account], None] = {}  # changed since they were sorted

    def of(self, job: Job) -> tuple[Account, Account]:
        """Return the accounts of a job's user and terminal."""
        return self.members[job].accounts

    def update(self, job: Job, now: float) -> None:
        """Enter a new job in its accounts, or one that its owner has moved to another terminal."""
        if job not in self.members or self.members[job].terminal != job.terminal:
            accounts = self._count(job.uid, job.terminal, 1)
            if job in self.members:
                self.remove(job, now)
            self.members[job] = Member(accounts, job.terminal, job.cpu)
        accounts = self.of(job)
        if (favour := weight_of(job.workspaces)) != accounts[1].favour:
            accounts[1].favour, self._unsorted[accounts] = favour, None

    def remove(self, job: Job, now: float) -> None:
        self.discard(job)
        self.set_share(job, 0, now)
        self._count(job.uid, self.members.pop(job).terminal, -1)

    def _count(self, uid: int, terminal: int, change: int) -> tuple[Account, Account]:
        accounts = []
        for name in ((uid,), (uid, terminal)):
            accounts.append(account := self.accounts.pop(name, None) or Account(uid))
            account.jobs += change
            if account.jobs:
                self.accounts[name] = account
        return accounts[0], accounts[1]

    # What running jobs have

    def set_share(self, job: Job, cpus: float, now: float) -> None:
        self.turns.hold(job, cpus, now)
        member, share = self.members[job], round(cpus / job.terms.weight, 6)
        if share != member.share:
            for account in member.accounts:
                account.cpus = round(account.cpus + share - member.share, 6)
            member.share, self._unsorted[member.accounts] = share, None

    def charge(self, job: Job, cpu: float, now: float, at_least: float = 0.0) -> None:
        """Charge a job's accounts for its CPU time, which has now reached `cpu` seconds."""
        member = self.members[job]
        if (seconds := max(cpu - member.charged, at_least)) > 0:
            for account in member.accounts:
                new = math.log(seconds / job.terms.weight / account.favour) + now / FADE_S
                used = account.used
                account.used = max(used, new) + math.log1p(math.exp(-abs(used - new)))
            member.charged, self._unsorted[member.accounts] = cpu, None

    def standing(self, job: Job) -> tuple[float, ...]:
        """Return a key that is higher the more a running job's user and terminal have."""
        user, terminal = self.of(job)
        return user.share, terminal.share, terminal.used, *job.order

    def is_users_last(self, job: Job) -> bool:
        return self.of(job)[0].share <= self.members[job].share

    def is_owed(self, waiting: Job, by: Job) -> bool:
        """Whether shares would be fairer if `waiting` ran in place of the running job `by`."""
        for creditor, debtor in zip(self.of(waiting), self.of(by), strict=True):
            if creditor is not debtor:
                after = debtor.share_of(round(debtor.cpus - self.members[by].share, 6))
                return (creditor.share, creditor.used) < (after, debtor.used)
        return False

    # The order of waiting jobs

    def add(self, job: Job) -> None:
        _, terminal = accounts = self.of(job)
        terminal.waiting.put(job, job.order)
        if self.may_be_brief(job):
            terminal.brief.add(job)
        self._unsorted[accounts] = None

    def discard(self, job: Job) -> None:
        _, terminal = accounts = self.of(job)
        terminal.waiting.discard(job)
        terminal.brief.discard(job)
        self._unsorted[accounts] = None

    def users(self) -> Line[Account]:
        """Return the users that have jobs waiting, after sorting the accounts that have changed."""
        for user, terminal in self._unsorted:
            if first := terminal.waiting.first():
                user.terminals.put(terminal, (terminal.share, terminal.used, *first.order))
            else:
                user.terminals.discard(terminal)
            if best := user.terminals.first():
                self._users.put(user, (user.share, user.used, *user.terminals.keys[best][2:]))
            else:
                self._users.discard(user)
        self._unsorted.clear()
        return self._users

    def in_order(self, skipped: Container[Account]) -> Iterator[Job]:
        """Yield the waiting jobs, except those of terminals that the caller adds to `skipped`."""
        users = self.users()
        return self.turns.order(
            {
                user.uid: Contender(user.first, user.in_order(skipped), users.keys[user])
                for user in users
            }
        )

    def __iter__(self) -> Iterator[Job]:
        return self.in_order(())
