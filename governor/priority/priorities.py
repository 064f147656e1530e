"""Lowering the CPU priority of the groups that jobs run in, and restoring it."""

import asyncio
import math
import time
from itertools import islice

from cachetools import TTLCache

from governor.core.job import Job
from governor.core.settings import Settings
from governor.jobs.guardian_link import GuardianLink
from governor.jobs.job_processes import JobProcesses
from governor.jobs.placement import Placements
from governor.jobs.registry import Observer
from governor.jobs.spool import Spool
from governor.linux.timer import Timer
from governor.policy.activity import BUSY_ABOVE
from governor.policy.adaptive import Adaptive
from governor.policy.base import Policy
from governor.priority import cpu_groups, niceness
from governor.priority.cpu_groups import Group
from governor.priority.survey import Survey, Surveyor
from governor.priority.yielding import Yielding

REVIEW_S = cpu_groups.RETRY_S + 0.005
# A lone job that uses less CPU time than this in a second is not worth lowering. It may be a step
# of `configure`, or a quiet server.
BUSY_S = 0.15
IDLE_S = 2.0  # after which a group is restored, if none of its jobs is busy or waits
SURVEY_S = 0.5
ALONE_SURVEY_S = 2.0  # with no other work, a bystander loses little by being lowered
SURVEY_SHARE = 0.01  # of one CPU, however many processes there are
PULSE_S = 0.5
NICE = 10
MAX_AHEAD = 128  # waiting jobs whose groups are looked at


class Priorities(Observer):
    def __init__(
        self, spool: Spool, guardian: GuardianLink, placements: Placements, processes: JobProcesses
    ) -> None:
        self.spool = spool
        self.guardian = guardian
        self.placements = placements
        self.processes = processes
        self.enabled = False
        self.default_nice = 0  # for a job that nothing else lowers
        self.group_of: dict[Job, Group | None] = {}
        self.members: dict[Group, set[Job]] = {}
        self.lowered = set(spool.lowered())  # an earlier daemon's are ours to restore
        self.refused: set[Group] = set()  # not ours to change, or set by someone else
        self.private: set[Group] = set()  # batch jobs' own sessions, which have no bystanders
        self.yielding = Yielding(placements.cpus)
        self.surveyor = Surveyor()
        self.survey = Survey()
        self.surveying: asyncio.Task[None] | None = None
        self.surveyed_at = self.pulsed_at = self.reviewed_at = 0.0
        self.busy_at: TTLCache[Group, float] = TTLCache(math.inf, IDLE_S)
        self.policy: Adaptive | None = None
        self.timer = Timer(self._review)
        self.timer.within(REVIEW_S)

    def configure(self, settings: Settings) -> None:
        self.enabled = settings.lowers_jobs
        self.default_nice = NICE if settings.low_priority else 0

    def changed(self, job: Job) -> None:
        if job not in self.group_of:
            group = self.group_of[job] = self.placements.cpu_group(job.pid)
            if group:
                self.members.setdefault(group, set()).add(job)
                if job.batch and group.session == job.pid:
                    self.private.add(group)
            if job.terms.nice is not None:
                self._make_nice(job, job.terms.nice)
            elif not (self.enabled and group) or group in self.survey.bystanders | self.refused:
                self._make_nice(job, self.default_nice)

    def _make_nice(self, job: Job, nice: int) -> None:
        """Only root can undo this. So by default it is for jobs that nothing else lowers."""
        if nice and not (job.nice or job.heavy):  # a heavy job is given back as it was
            job.nice = nice
            if job.launched:  # a shim does it for itself
                niceness.apply(job, self.processes.of(job))

    def ended(self, job: Job) -> None:
        if group := self.group_of.pop(job, None):
            self.members[group].remove(job)
            if not self.members[group]:
                del self.members[group]
                self.refused.discard(group)
                self.private.discard(group)

    def follow(self, policy: Policy) -> None:
        """Call this after each sample. Under `classic` there is nothing to follow."""
        self.policy = policy if isinstance(policy, Adaptive) else None
        if self.policy and (self.policy.activity.awake or self.lowered):
            self.timer.by(self.reviewed_at + REVIEW_S)

    def close(self) -> list[Group]:
        """Stop, and return the groups that are still lowered."""
        self.policy, self.enabled = None, False
        self.timer.cancel()
        return list(self.lowered)

    def _review(self) -> None:
        now = self.reviewed_at = time.monotonic()
        awake = self.policy.activity.awake if self.policy else set()
        # Batch jobs in their own sessions have no bystanders, so only other work can matter.
        if awake and not (self._is_alone() and self.members.keys() <= self.private):
            groups = {group for job in awake if (group := self.group_of.get(job))}
            self._survey_if_due(groups - self.private, now)
        if awake or self.lowered:  # a sample normally comes sooner
            self.timer.within(PULSE_S)
        wanted = self._wanted(self.policy, now) if self.policy and self.enabled else set()
        at_work = {self.group_of.get(job) for job in awake}
        try:
            for group in sorted(self.lowered - wanted, key=lambda group: group not in at_work):
                cpu_groups.restore(group)
                self._record(self.lowered - {group})
            for group in sorted(wanted - self.lowered, key=lambda group: group not in at_work):
                self._lower(group)
        except BlockingIOError:  # too soon after the last change
            self.timer.within(REVIEW_S)
        if self.lowered and now - self.pulsed_at >= PULSE_S:  # a hung daemon would starve them
            self.pulsed_at = now
            # `systemctl daemon-reload` resets the tree's weight; it is then lowered again.
            self.lowered = {g for g in self.lowered if not (g.tree and cpu_groups.is_normal(g))}
            self.guardian.set_lowered(self.lowered)

    def _wanted(self, policy: Adaptive, now: float) -> set[Group]:
        survey = self.survey
        barred = survey.bystanders | self.refused
        normal_jobs, starved_since = 0.0, math.inf
        for job in policy.activity.awake:
            group, demand = self.group_of.get(job), policy.running[job]
            if group is None or group in barred:
                normal_jobs += policy.demand(job)
                self._make_nice(job, NICE if job.terms.nice is None else 0)
                continue
            if len(self.members[group]) > 1 or demand.usage.cpu - demand.window[1] > BUSY_S:
                self.busy_at[group] = now
            if group in self.lowered:
                starved_since = min(starved_since, demand.fed[0])
        # A build that waits is lowered ahead of its turn, since changes are rationed.
        if policy.activity.awake:
            for job in islice(policy.waiting, MAX_AHEAD):
                if (group := self.group_of.get(job)) and len(self.members[group]) > 1:
                    self.busy_at[group] = now
        busy = self.members.keys() & self.busy_at
        other_work = policy.cpus.others.cpus + survey.background + normal_jobs
        self.yielding.observe(other_work, starved_since, now)
        if not self.yielding.yields:
            return set()
        # Jobs do not give way to load that was there first. A survey leaves out new processes, such
        # as shims that are starting, but it can be seconds old. So the last sample must agree.
        if self.yielding.is_crowded(min(survey.runnable + normal_jobs, other_work)):
            return (busy & self.lowered) - barred
        return (busy & {*survey.groups, *self.private}) - barred

    def _lower(self, group: Group) -> None:
        """Record the change first, so that it is undone even if we are killed."""
        if not (cpu_groups.is_normal(group) and self._record(self.lowered | {group})):
            self.refused.add(group)
            self._record(self.lowered - {group})
            return
        is_lowered = False
        try:
            is_lowered = cpu_groups.lower(group)
            if not is_lowered:
                self.refused.add(group)
        finally:
            if not is_lowered:
                self._record(self.lowered - {group})

    def _record(self, lowered: set[Group]) -> bool:
        self.lowered = lowered
        self.guardian.set_lowered(lowered)
        try:
            self.spool.save_lowered(lowered)
        except OSError:
            return False
        return True

    def _is_alone(self) -> bool:
        others = self.policy.cpus.others.cpus if self.policy else 0
        return others + self.survey.background < BUSY_ABOVE

    def _survey_if_due(self, at_work: set[Group], now: float) -> None:
        pause, share = ALONE_SURVEY_S if self._is_alone() else SURVEY_S, SURVEY_SHARE
        if not at_work.issubset(self.survey.groups):  # those are not lowered until they are seen
            pause, share = REVIEW_S, 10 * SURVEY_SHARE
        is_due = now >= self.surveyed_at + max(pause, self.survey.cost / share)
        if is_due and self.surveying is None:
            self.surveyed_at, self.surveying = now, asyncio.create_task(self._take_survey(now))

    async def _take_survey(self, now: float) -> None:
        jobs = {job.pid for job in self.group_of}
        groups = set(self.members) if self.enabled else set()
        try:
            take = self.surveyor.take
            self.survey = await asyncio.to_thread(take, jobs, groups, now, self._is_alone())
        finally:
            self.surveying = None
        if self.timer.is_set:
            self.timer.within(0)
