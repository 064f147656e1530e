"""The places that a rule's `at_once` allows. A job has its place from its start to its end.

A job lends its place to one job inside it at a time. Otherwise it could wait for that job for ever.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import islice

from governor.core.job import Job
from governor.policy.ledger import Obstacle, Resource
from governor.policy.line import Line
from governor.policy.model import is_waiting


class Quota:
    """The jobs that share some places."""

    def __init__(self) -> None:
        self.started: set[Job] = set()
        self.waiting: Line[Job] = Line()
        self.allowed: set[Job] = set()  # those waiting that would have a free or a lent place


class Places(Resource):
    """Thousands of jobs may wait for a place, so the queue sets them aside until they get one.

    `on_change` is told of each waiting job that gets a place, or loses it to an earlier job. A job
    waits for a place only while it `could_start`.
    """

    def __init__(
        self, on_change: Callable[[Job], None], could_start: Callable[[Job], bool]
    ) -> None:
        self.on_change = on_change
        self.could_start = could_start
        self.quotas: defaultdict[tuple[int, int | None], Quota] = defaultdict(Quota)
        self.quota_of: dict[Job, Quota] = {}

    def allows(self, job: Job) -> bool:
        return job not in self.quota_of or job.has_run or job in self.quota_of[job].allowed

    def obstacle(self, job: Job, now: float) -> Obstacle | None:
        if self.allows(job):
            return None
        whose = " for each user" if job.terms.per_user else ""
        reason = f"a rule allows {job.terms.at_once} such jobs at once{whose}"
        return Obstacle(self, reason, in_the_way=tuple(islice(self.quota_of[job].started, 3)))

    def update(self, job: Job, now: float) -> None:
        self.remove(job, now)
        if job.terms.at_once is not None:
            user = job.uid if job.terms.per_user else None
            quota = self.quota_of[job] = self.quotas[job.terms.at_once_rule, user]
            if job.has_run:
                quota.started.add(job)
            elif is_waiting(job) and self.could_start(job):
                quota.waiting.put(job, job.order)
            self._hand_out(quota)

    def remove(self, job: Job, now: float) -> None:
        if quota := self.quota_of.pop(job, None):
            quota.started.discard(job)
            quota.waiting.discard(job)
            self._hand_out(quota)

    def _hand_out(self, quota: Quota) -> None:
        first, before = quota.waiting.first(), quota.allowed
        places = (first and first.terms.at_once) or 0
        holders = [job for job in quota.started if quota.started.isdisjoint(job.inner)]
        inside = (quota.waiting.keys.keys() & job.inner for job in holders)
        borrowers = {min(jobs, key=lambda job: job.order) for jobs in inside if jobs}
        others = (job for job in quota.waiting if job not in borrowers)
        quota.allowed = borrowers.union(islice(others, max(places - len(holders), 0)))
        for job in before ^ quota.allowed:
            self.on_change(job)
