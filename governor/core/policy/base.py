"""What both policies share: who waits, who runs, the longest wait, and the rules' quotas."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from sortedcontainers import SortedKeyList

from governor.core.job import Event, Job, State
from governor.core.policy.model import Action, Sample
from governor.core.settings import Limits

Rank = tuple[int, ...]


def by_rank() -> "SortedKeyList[Job, Rank]":
    return SortedKeyList(key=attrgetter("rank"))


class Quota:
    """The jobs of one `at_once` rule. Only those with a seat are offered to the policy."""

    def __init__(self) -> None:
        self.seated: set[Job] = set()
        self.standing = by_rank()


class Policy(ABC):
    """The caller keeps the policy told of every job, and carries out what `decide` yields.

    A job is withdrawn before any change that bears on its order, and entered again after it.
    `decide` expects each action to have been carried out before it is resumed.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.running: dict[int, Job] = {}
        self.moved: SortedKeyList[Job, Rank] = SortedKeyList(key=lambda j: (j.place or 0, j.pid))
        self.due: SortedKeyList[Job, tuple[float, Rank]] = SortedKeyList(key=self._deadline)
        self.lined_up: set[Job] = set()
        self.quotas: defaultdict[int, Quota] = defaultdict(Quota)

    def _deadline(self, job: Job) -> tuple[float, Rank]:
        longest = self.limits.max_time if job.terms.max_time is None else job.terms.max_time
        return job.waiting_since + longest, job.rank

    def enter(self, job: Job, now: float) -> None:
        waits = job.state in (State.QUEUED, State.FROZEN) and not job.suspended
        if job.state is State.RUNNING:
            self.running[job.pid] = job
        elif waits:
            self.due.add(job)
        if job.terms.at_once is not None:
            quota = self.quotas[job.terms.at_once_rule]
            if job.has_run:
                quota.seated.add(job)
            elif waits:
                quota.standing.add(job)
                return
        if waits:
            self._line_up(job, now)

    def withdraw(self, job: Job) -> None:
        self.running.pop(job.pid, None)
        self.due.discard(job)
        if job.terms.at_once is not None:
            quota = self.quotas[job.terms.at_once_rule]
            quota.seated.discard(job)
            quota.standing.discard(job)
        if job in self.lined_up:
            self.lined_up.remove(job)
            if job.place is None:
                self._leave_line(job)
            else:
                self.moved.remove(job)

    def forget(self, job: Job, now: float) -> None:
        """The job has ended."""
        self.withdraw(job)

    def _line_up(self, job: Job, now: float) -> None:
        self.lined_up.add(job)
        if job.place is None:
            self._join_line(job, now)
        else:
            self.moved.add(job)

    def decide(self, now: float) -> Iterator[Action]:
        for quota in self.quotas.values():
            while quota.standing and len(quota.seated) < (quota.standing[0].terms.at_once or 0):
                job = quota.standing.pop(0)
                quota.seated.add(job)
                self._line_up(job, now)
        return self._decide(now)

    def _overdue(self, now: float) -> Iterator[Action]:
        if self.due and self._deadline(self.due[0])[0] <= now:
            yield Action(self.due[0], Event.ADMIT, "it has waited the longest time", pin=True)

    def order(self) -> list[Job]:
        """The waiting jobs, as they would start if nothing changed."""
        standing = (job for quota in self.quotas.values() for job in quota.standing)
        return [*self.moved, *self._line(), *standing]

    def reason(self, job: Job, now: float) -> str:
        """Why a job in `order` waits."""
        if job not in self.lined_up:
            return f"a rule allows {job.terms.at_once} such jobs at once"
        return "the limit is 0" if self.limits.load == 0 else self._reason(job, now)

    def protect(self, job: Job, now: float) -> None:  # noqa: B027  (only if it preempts)
        """Let a running job have a whole turn."""

    def demand(self, job: Job) -> float:
        """Return a number of CPUs."""
        return float(job.state is State.RUNNING)

    @abstractmethod
    def load(self, now: float) -> float: ...

    @abstractmethod
    def observe(self, sample: Sample) -> None: ...

    @abstractmethod
    def next_sample(self, now: float) -> float | None:
        """When the policy next wants to observe and decide, if nothing happens before then."""

    @abstractmethod
    def is_stale(self, now: float) -> bool:
        """Whether a decision now should have a new sample first."""

    @abstractmethod
    def _decide(self, now: float) -> Iterator[Action]: ...

    @abstractmethod
    def _join_line(self, job: Job, now: float) -> None: ...

    @abstractmethod
    def _leave_line(self, job: Job) -> None: ...

    @abstractmethod
    def _line(self) -> Iterator[Job]: ...

    @abstractmethod
    def _reason(self, job: Job, now: float) -> str: ...
