"""What both policies share: the longest wait, `ctl move`, and the rules' `at_once`."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

from sortedcontainers import SortedKeyList

from governor.core.job import Event, Job, State
from governor.core.policy.model import Action, Sample
from governor.core.settings import Limits

T = TypeVar("T")


class Line(Generic[T]):
    """Items in order of the key that each was last put with."""

    def __init__(self) -> None:
        self.keys: dict[T, Any] = {}
        self.items: SortedKeyList[T, Any] = SortedKeyList(key=self.keys.__getitem__)

    def put(self, item: T, key: Any) -> None:
        if self.keys.get(item) != key:
            self.discard(item)
            self.keys[item] = key
            self.items.add(item)

    def discard(self, item: T) -> None:
        if item in self.keys:
            self.items.remove(item)
            del self.keys[item]

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.keys)


class Quota:
    """The jobs of one `at_once` rule."""

    def __init__(self) -> None:
        self.started: set[Job] = set()
        self.waiting: Line[Job] = Line()
        self.allowed: set[Job] = set()  # the first of those waiting, as far as there is room


class Policy(ABC):
    """The caller reports every change to a job and every sample, and asks what to do."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.waiting: Line[Job] = Line()  # by the end of their longest wait
        self.ready: set[Job] = set()  # waiting, and not kept back by a quota
        self.moved: Line[Job] = Line()  # ready, and given a place by `ctl move`
        self.quotas: defaultdict[int, Quota] = defaultdict(Quota)
        self.quota_of: dict[Job, Quota] = {}

    def update(self, job: Job, now: float) -> None:
        """Take note of a new or changed job."""
        self._unlist(job)
        waits = job.state in (State.QUEUED, State.FROZEN) and not job.suspended
        if waits:
            # Batch jobs wait for hours as a matter of course, and must not then start in a heap.
            default = math.inf if job.batch and not job.has_run else self.limits.max_time
            longest = default if job.terms.max_time is None else job.terms.max_time
            self.waiting.put(job, (job.waiting_since + longest, job.rank))
        if waits and (job.has_run or job.terms.at_once is None):
            self._set_ready(job, True)
        if job.terms.at_once is not None:
            quota = self.quota_of[job] = self.quotas[job.terms.at_once_rule]
            if job.has_run:
                quota.started.add(job)
            elif waits:
                quota.waiting.put(job, job.rank)
            self._apply_quota(quota)

    def remove(self, job: Job, now: float) -> None:
        """Take note that a job has ended."""
        self._unlist(job)

    def _unlist(self, job: Job) -> None:
        self.waiting.discard(job)
        self._set_ready(job, False)
        if quota := self.quota_of.pop(job, None):
            quota.started.discard(job)
            quota.waiting.discard(job)
            quota.allowed.discard(job)
            self._apply_quota(quota)

    def _apply_quota(self, quota: Quota) -> None:
        most = next((job.terms.at_once or 0 for job in quota.waiting), 0)
        allowed = set(islice(quota.waiting, max(0, most - len(quota.started))))
        for job in allowed ^ quota.allowed:
            self._set_ready(job, job in allowed)
        quota.allowed = allowed

    def _set_ready(self, job: Job, ready: bool) -> None:
        if not ready and job in self.ready:
            self.ready.remove(job)
            self.moved.discard(job)
            self._leave_line(job)
        elif ready:
            self.ready.add(job)
            if job.place is None:
                self._join_line(job)
            else:
                self.moved.put(job, (job.place, job.pid))

    def _overdue(self, now: float) -> list[Action]:
        job = next(iter(self.waiting), None)
        if job is None or self.waiting.keys[job][0] > now:
            return []
        return [Action(job, Event.ADMIT, "it has waited the longest time", pin=True)]

    def order(self) -> list[Job]:
        """List the waiting jobs, as they would start if nothing changed."""
        rest = (job for quota in self.quotas.values() for job in quota.waiting)
        return [*self.moved, *self._line(), *(job for job in rest if job not in self.ready)]

    def reasons(self, jobs: list[Job], now: float) -> dict[Job, str]:
        """Say why each of these waiting jobs waits."""
        ready = [job for job in jobs if job in self.ready]
        reasons = {job: f"a rule allows {job.terms.at_once} such jobs at once" for job in jobs}
        if self.limits.load == 0:
            return reasons | dict.fromkeys(ready, "the limit is 0")
        return reasons | self._reasons(ready, now)

    def memory_use(self) -> tuple[int, int]:
        """Return the bytes that started jobs hold, and those kept free for them to grow into."""
        return 0, 0

    @abstractmethod
    def observe(self, sample: Sample) -> None: ...

    @abstractmethod
    def decide(self, now: float) -> list[Action]: ...

    @abstractmethod
    def load(self) -> float: ...

    @abstractmethod
    def demand(self, job: Job) -> float:
        """Return the CPUs that a job counts for."""

    @abstractmethod
    def next_sample(self, now: float) -> float | None:
        """Say when to observe and decide again, if nothing happens before then."""

    @abstractmethod
    def is_stale(self, now: float) -> bool:
        """Whether a decision now should have a new sample first."""

    @abstractmethod
    def _join_line(self, job: Job) -> None: ...

    @abstractmethod
    def _leave_line(self, job: Job) -> None: ...

    @abstractmethod
    def _line(self) -> Iterator[Job]: ...

    @abstractmethod
    def _reasons(self, jobs: list[Job], now: float) -> dict[Job, str]: ...
