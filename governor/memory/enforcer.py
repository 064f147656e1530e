"""Carrying out the verdicts of `runaways.py`."""

import asyncio
import math
import signal
import time
from collections.abc import Awaitable, Callable

from governor.core import text
from governor.core.job import KERNEL_KILLED, OOMD_KILLED, OUT_OF_MEMORY, Job, Rival
from governor.jobs import recovery
from governor.jobs.job_usage import JobUsage
from governor.jobs.registry import Registry
from governor.jobs.spool import log
from governor.linux import proc, timer
from governor.linux.endings import OVER_WITHIN_S, Ending
from governor.memory import oom_kills
from governor.memory.estimates import Estimates
from governor.memory.holders import Holders
from governor.memory.runaways import Runaways
from governor.memory.suspects import Part, Suspects
from governor.memory.targets import Target, name_of
from governor.memory.verdicts import Verb, Verdict
from governor.policy.activity import Activity
from governor.policy.model import Sample
from governor.report.notices import Notices
from governor.workspaces import relatives


def warning(name: str, cause: str) -> str:
    return f"{name} may be killed for lack of memory. {cause} You are using it, so it runs on."


class Enforcer:
    def __init__(
        self, registry: Registry, usage: JobUsage, estimates: Estimates, notices: Notices
    ) -> None:
        self.registry, self.usage, self.notices = registry, usage, notices
        self.suspects, self.holders = Suspects(registry, usage), Holders(usage)
        self.runaways = Runaways(lambda job: self.suspects.part_of(job).facts, estimates)
        usage.room = self.runaways.room_for
        self.measure_again: Callable[[Job], None] = lambda job: None  # after an exact reading
        self.measuring: dict[Job, asyncio.Task[None]] = {}
        self.targets: dict[Job, Target] = {}  # of the jobs that are aimed at, or frozen as payers
        self.told_to_end: dict[Job, tuple[Ending, asyncio.Task[None]]] = {}
        self.grew: dict[Job, proc.Process] = {}  # a job starts afresh when this command has ended

    def carry_out(self, verdict: Verdict) -> None:
        job, cause = verdict.job, verdict.cause
        match verdict.verb:
            case Verb.AIM:
                self._aim(job, cause)
            case Verb.WARN:
                self._warn(job, cause)
            case Verb.STOP:
                self.registry.stop_for_memory(job, cause)
            case Verb.RESUME:
                self.registry.admit(job, "there may be memory for it now")
            case Verb.SPARE:
                self.registry.spare(job, "the jobs that it waits for are starved of memory")
            case Verb.TELL:
                self._tell(job, cause, "It goes on when other jobs have made room.")
            case Verb.ACCUSE:
                self._accuse(job, cause, verdict.delay)
            case Verb.END | Verb.END_ALL:
                self._end(job, cause, is_whole=verdict.verb is Verb.END_ALL)
            case Verb.KILL if job in self.told_to_end:
                self.told_to_end[job][0].send(signal.SIGKILL)

    def review(self, sample: Sample, activity: Activity) -> None:
        for verdict in self.runaways.decide(sample, activity):
            if verdict.verb is not Verb.MEASURE:
                self.carry_out(verdict)
            elif verdict.job not in self.measuring:
                self.measuring[verdict.job] = asyncio.create_task(self._measure_exactly(verdict))
        for job in self.targets.keys() - self.runaways.aimed - self.runaways.stopped:
            self._let_go(job)
        for job, command in list(self.grew.items()):
            if not proc.find(command.pid, command.start) and proc.find(job.pid, job.start):
                del self.grew[job]
                self.registry.note_in_use(job, False)
                if job not in self.told_to_end:
                    self.runaways.start_afresh(job)

    async def _measure_exactly(self, verdict: Verdict) -> None:
        try:
            await self.usage.read_exactly(verdict.jobs)
        finally:
            del self.measuring[verdict.job]
        self.measure_again(verdict.job)

    def conclude(self, job: Job) -> None:
        """Take the last figures of a job that has ended, and find out whether memory ended it."""
        self.grew.pop(job, None)
        self._let_go(job)
        if job.ended_as and job.cgroup and job in self.told_to_end:  # it may have forked meanwhile
            self.told_to_end[job][0].found += self.registry.processes_of(job)
        with recovery.logging_errors(job.pid):
            job.oom_killed |= self.usage.forget(job, time.monotonic())

    # Aiming

    def _target(self, job: Job, part: Part) -> Target | None:
        """Return None if the job has no process left, or has just been hit."""
        if not self._finish_if_hit(job) and (target := self.targets.get(job)):
            if target.part is part or target.is_still(part):
                target.part = part
            else:
                self._drop(job)
        if job not in self.targets and job not in self.told_to_end and part.roots:
            counter = self.usage.last[job].cgroups.oom_counter
            self.targets[job] = Target(job, part, counter, self.notices, lambda: self._let_go(job))
        return self.targets.get(job)

    def _aim(self, job: Job, cause: str) -> None:
        before, part = self.targets.get(job), self.suspects.part_of(job)
        is_new = not (before and before.part is part and before.cause)
        if target := self._target(job, part):
            target.cause = cause
            if is_new:
                self.registry.aim_at(job, part.processes)

    def _finish_if_hit(self, job: Job) -> bool:
        target = self.targets.get(job)
        if target and target.cause and target.was_hit():
            self._finish(job, lambda: f"{self._with_holders(job, target.cause)} {KERNEL_KILLED}")
        elif target and job.cgroup and oom_kills.has_oomd_killed(job.cgroup):
            self._finish(
                job, lambda: f"It had grown to {text.size(job.peak_memory)}. {OOMD_KILLED}"
            )
        else:
            return False
        return True

    def _let_go(self, job: Job) -> None:
        if not self._finish_if_hit(job) and job in self.targets:
            self._drop(job)

    def _drop(self, job: Job) -> None:
        self.targets.pop(job).close()
        self.suspects.forget(job)
        self.registry.lower_aim(job)

    # Telling

    def holders_beside(self, job: Job, of_all: bool = False) -> list[Rival]:
        return self.holders.beside(job, self.runaways.sample.headroom, of_all)

    def leftovers_beside(self, job: Job) -> int:
        return self.holders.left_over(job, self.runaways.sample.headroom)

    def _with_holders(self, job: Job, cause: str) -> str:
        if holders := self.holders_beside(job, of_all=True):
            cause += f" Memory is also held by {Rival.listed(holders)}."
        if size := self.leftovers_beside(job):
            cause += f" {text.leftovers(size)}."
        return cause

    def _warn(self, job: Job, cause: str) -> None:
        part = self.suspects.part_of(job)
        for root in part.roots[:1]:
            if part.is_in_use:
                cause = self._with_holders(job, cause)
                self.notices.to_owner(root, job.uid, warning(name_of(job, root), cause))
            self.grew[job] = root
            self.registry.note_in_use(job)

    def _accuse(self, job: Job, cause: str, delay: float) -> None:
        then = f"`governor rm {job.pid}` ends it."
        if delay < math.inf:
            then = f"Otherwise it may be ended in {text.duration(delay)}."
        self.note_cause(job, self._tell(job, cause, f"It goes on if memory comes free. {then}"))

    def note_cause(self, job: Job, cause: str) -> None:
        job.cause = cause
        self.registry.note_change(job)

    def _tell(self, job: Job, cause: str, prospect: str) -> str:
        """Return the cause as it was told."""
        cause = self._with_holders(job, cause)
        if target := self._target(job, self.suspects.part_of(job)):
            self.grew[job] = target.root
            target.tell(f"is frozen. {cause} {prospect}")
        return cause

    # Ending

    def _end(self, job: Job, cause: str, is_whole: bool) -> None:
        self.registry.stop_for_memory(job, cause)
        self.suspects.forget(job)
        part = self.suspects.part_of(job)
        if is_whole and (main := proc.find(job.pid, job.start)):
            part = part._replace(roots=[main])
        if self._target(job, part):
            may_wait = job in self.registry.paused
            self._finish(
                job, lambda: cause if is_whole else self._with_holders(job, cause), may_wait
            )
        elif job not in self.told_to_end:
            self.runaways.start_afresh(job)

    def _finish(self, job: Job, cause: Callable[[], str], may_wait: bool = False) -> None:
        """End what there is of a job's target, and say why. Finding the `cause` takes time.

        With `may_wait`, it stays frozen until that has been said.
        """
        target = self.targets.pop(job)
        # A target that is itself protected is ended all the same, so nothing in it is spared.
        is_protected = job.place.protected or target.part.facts.is_protected
        is_spared = (lambda _: False) if is_protected else self.suspects.is_protected
        ending = Ending(job.uid, relatives.with_descendants, is_spared)
        is_whole = any(root.pid == job.pid for root in target.part.roots)
        ending.found += target.part.processes
        if job in self.registry:
            self.runaways.note_ending(job)
            ending.found += self.registry.processes_of(job) if is_whole else []
        if not may_wait:  # it may be about to take the last memory
            ending.send(signal.SIGTERM)
        job.oom_killed, job.cause = True, cause()
        self.registry.note_ending(job, OUT_OF_MEMORY if is_whole else job.ended_as)
        log.warning("%s is ended: out of memory. %s", target.name, job.cause)
        target.tell(f"is ended: out of memory. {job.cause}", is_last=True)
        said = target.close()
        rest = self._terminate(job, ending, is_whole, said if may_wait else None)
        self.told_to_end[job] = ending, asyncio.create_task(rest)

    async def _terminate(
        self, job: Job, ending: Ending, is_whole: bool, said: Awaitable[object] | None
    ) -> None:
        try:
            if said:
                await said
                ending.send(signal.SIGTERM)
            if job in self.registry:
                self.registry.admit(job, "it is being ended", pin=is_whole)
            await timer.until(ending.is_over, OVER_WITHIN_S)
        finally:  # also when the daemon ends
            ending.send(signal.SIGKILL)
            del self.told_to_end[job]
            self.suspects.forget(job)
            if job in self.registry:
                self.registry.lower_aim(job)
                self.runaways.start_afresh(job)
