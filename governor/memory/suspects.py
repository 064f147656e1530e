"""Which part of a job has grown, and what may be done to it. This is read only when needed."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cachetools import TTLCache

from governor.core import roles
from governor.core.job import Job, State
from governor.core.roles import Role
from governor.jobs.job_usage import JobUsage
from governor.jobs.registry import Registry
from governor.linux import proc
from governor.memory import oom_groups
from governor.memory.verdicts import Suspect
from governor.policy.model import MACHINE, pools_of
from governor.workspaces import relatives
from governor.workspaces.facts import Facts, opts_out

KEPT_S = 0.1
READING_SHARE = 0.05  # of a CPU, for each job
POLICY_KEPT_S = 30.0


class Part(NamedTuple):
    """The part of a job that has grown."""

    roots: list[proc.Process]  # the one that has grown most comes first
    processes: list[proc.Process]  # those, and what they have started inside the job
    is_in_use: bool
    facts: Suspect
    due: float  # when it must be read again

    def around(self, some: list[proc.Process]) -> "Part":
        """Leave out the commands that have none of these processes."""
        root_of = {root.pid: root.pid for root in self.roots}
        for process in self.processes:  # parents come first
            root_of.setdefault(process.pid, root_of.get(process.parent, process.pid))
        kept = {root_of[each.pid] for each in some}
        return self._replace(
            roots=[each for each in self.roots if each.pid in kept],
            processes=[each for each in self.processes if root_of[each.pid] in kept],
        )


class Suspects:
    def __init__(self, registry: Registry, usage: JobUsage) -> None:
        self.registry = registry
        self.usage = usage
        self.parts: WeakKeyDictionary[Job, Part] = WeakKeyDictionary()
        self.policies: TTLCache[str, Future[bool]] = TTLCache(math.inf, POLICY_KEPT_S)  # by unit
        self.asker = ThreadPoolExecutor(1)  # of its own, since a user can stall their manager

    def part_of(self, job: Job) -> Part:
        if job not in self.parts or time.monotonic() >= self.parts[job].due:
            self.parts[job] = self._read(job)
        return self.parts[job]

    def forget(self, job: Job) -> None:
        self.parts.pop(job, None)

    def _read(self, job: Job) -> Part:
        began, now = time.thread_time(), time.monotonic()
        everything, gains = self._gains(job)
        if not (roots := relatives.growers(everything, gains)):
            return Part([], [], False, Suspect(is_ours=False), -math.inf)
        inside = {each.pid for each in everything}
        processes = [each for each in relatives.with_descendants(roots) if each.pid in inside]
        grower = max(processes, key=lambda each: gains.get(each.pid, 0))
        role, is_protected = self._role_of(grower, job), self.is_protected(grower)
        processes = [each for each in processes if not self.is_protected(each)] or [grower]
        facts = Suspect(
            age=max(proc.age(roots[0].start) - job.time_in(State.FROZEN, now), 0),
            is_ours=(role.gives_way or role is roles.OWN) and not job.terms.exempt,
            is_protected=is_protected,
            may_stop=self.registry.freezer.may_stop(job),
            dies_with_others=self._pools_with_shared_fate(job, grower, processes),
        )
        pause = max(KEPT_S, (time.thread_time() - began) / READING_SHARE)
        return Part(roots, processes, role in roles.IN_USE, facts, now + pause)

    def is_protected(self, process: proc.Process) -> bool:
        command, job = (
            self.usage.commands.by_pid.get(process.pid),
            self.registry.jobs.get(process.pid),
        )
        return any(each.place.protected for each in (command, job) if each)

    def _role_of(self, grower: proc.Process, job: Job) -> Role:
        """Inside a job that someone has named, `LOAD=off` does not count.

        A worker may have a window of its own, so it is also asked about by itself.
        """
        if command := self.usage.commands.by_pid.get(grower.pid):
            command.facts.hurry()
            role = roles.classify(command.facts)
            if grower.pid == command.pid or not role.gives_way:
                return role
        opted_out = job.heavy and bool(opts_out(grower.pid))
        return roles.classify(Facts(grower, opted_out, lambda pid, name: False))

    def _gains(self, job: Job) -> tuple[list[proc.Process], dict[int, int]]:
        """Return the processes that count towards a job's present growth, and each one's part."""
        meter, command = self.usage.last[job].meter, self.usage.commands.by_pid.get(job.pid)
        growth = meter.trend.present_growth()
        processes = {each.pid: each for each in self.registry.processes_of(job)}
        gains = meter.gains(growth.seconds)
        if command and meter.left_behind:  # it has grown by those itself
            gains[job.pid] = gains.get(job.pid, 0) + max(growth.size - sum(gains.values()), 0)
            for each in command.idle_inner():
                processes = each.processes | processes
        return list(processes.values()), gains

    def _pools_with_shared_fate(
        self, job: Job, grower: proc.Process, processes: list[proc.Process]
    ) -> frozenset[str]:
        """Return the pools in which the kernel's kill of these processes would end others too."""
        hierarchy, pids = self.usage.placements.memory, {each.pid for each in processes}
        if hierarchy.controller or not (directory := hierarchy.directory_of(grower.pid)):
            return frozenset()  # cgroup v1 kills one process at a time
        unit = oom_groups.unit_around(directory)
        if unit and self._is_stopped_by_a_kill(unit) and oom_groups.has_others(unit, pids):
            return frozenset(pools_of(job))
        for group in filter(oom_groups.is_killed_whole, hierarchy.upwards(directory)):
            if oom_groups.has_others(str(group), pids):  # a limit further down kills only there
                return frozenset([MACHINE, *filter(group.is_relative_to, job.pools)])
        return frozenset()

    def _is_stopped_by_a_kill(self, unit: str) -> bool:
        """Until systemd has answered, assume its default, which is to stop the unit."""
        if (answer := self.policies.get(unit)) is None:
            answer = self.policies[unit] = self.asker.submit(oom_groups.is_stopped_by_a_kill, unit)
        return answer.result() if answer.done() else True
