"""Carrying out the verdicts of `runaways.py`."""

import asyncio
import math
import signal
from collections.abc import Awaitable

from governor.core import text
from governor.core.job import KERNEL_KILLED, OOMD_KILLED, OUT_OF_MEMORY, Job, Rival
from governor.jobs.scheduler import Scheduler
from governor.jobs.spool import log
from governor.linux import proc, timer
from governor.linux.endings import OVER_WITHIN_S, Ending
from governor.memory import oom_kills
from governor.memory.suspects import Part
from governor.memory.targets import Target, name_of
from governor.memory.verdicts import Verb, Verdict
from governor.report.notices import Notices
from governor.workspaces import relatives


def warning(name: str, cause: str) -> str:
    return f"{name} may be killed for lack of memory. {cause} You are using it, so it runs on."


class Enforcer:
    def __init__(self, scheduler: Scheduler, notices: Notices) -> None:
        self.registry = registry = scheduler.registry
        self.runaways, self.suspects = scheduler.runaways, scheduler.suspects
        self.holders_beside = scheduler.holders_beside
        self.notices = notices
        self.targets: dict[Job, Target] = {}  # of the jobs that are aimed at, or frozen as payers
        self.endings: set[asyncio.Task[None]] = set()
        self.told_to_end: dict[Job, Ending] = {}
        self.grew: dict[Job, proc.Process] = {}  # a job starts afresh when this command has ended
        registry.on_end.insert(0, self._ended)  # the estimates and the history need to know why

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
                self._tell(
                    job,
                    f"{self._with_holders(job, cause)} It goes on when other jobs have made room.",
                )
            case Verb.ACCUSE:
                self._accuse(job, self._with_holders(job, cause), verdict.delay)
            case Verb.END:
                self._end(job, self._with_holders(job, cause), is_whole=False)
            case Verb.END_ALL:
                self._end(job, cause, is_whole=True)
            case Verb.KILL if job in self.told_to_end:
                self.told_to_end[job].send(signal.SIGKILL)

    def review(self) -> None:
        """Call this after each sample."""
        for job in self.targets.keys() - self.runaways.aimed - self.runaways.stopped:
            self._let_go(job)
        for job, command in list(self.grew.items()):
            if not proc.find(command.pid, command.start) and proc.find(job.pid, job.start):
                del self.grew[job]
                self.registry.note_in_use(job, False)
                if job not in self.told_to_end:
                    self.runaways.start_afresh(job)

    def _ended(self, job: Job) -> None:
        self.grew.pop(job, None)
        self._let_go(job)
        if job.ended_as and job.cgroup and job in self.told_to_end:  # it may have forked meanwhile
            self.told_to_end[job].found += self.registry.processes_of(job)

    # Aiming

    def _target(self, job: Job, part: Part) -> Target | None:
        """Return None if the job has no process left, or has just been hit."""
        if (target := self.targets.get(job)) and target.part is not part:
            if not target.is_still(part):
                self._let_go(job)
            elif not self._finish_if_hit(job):
                target.part = part
        if job not in self.targets and job not in self.told_to_end and part.roots:
            counter = self.suspects.oom_counter(job)
            self.targets[job] = Target(job, part, counter, self.notices, lambda: self._let_go(job))
        return self.targets.get(job)

    def _aim(self, job: Job, cause: str) -> None:
        before, part = self.targets.get(job), self.suspects.part_of(job)
        is_new = not (before and before.part is part and before.cause)
        if not self._finish_if_hit(job) and (target := self._target(job, part)):
            target.cause = cause
            if is_new:
                self.registry.aim_at(job, part.processes)

    def _finish_if_hit(self, job: Job) -> bool:
        target = self.targets.get(job)
        if target and target.cause and target.was_hit():
            self._finish(job, f"{self._with_holders(job, target.cause)} {KERNEL_KILLED}")
        elif target and job.cgroup and oom_kills.has_oomd_killed(job.cgroup):
            self._finish(job, f"It had grown to {text.size(job.peak_memory)}. {OOMD_KILLED}")
        else:
            return False
        return True

    def _let_go(self, job: Job) -> None:
        if not self._finish_if_hit(job) and (target := self.targets.pop(job, None)):
            target.close()
            self.suspects.forget(job)
            self.registry.lower_aim(job)

    # Telling

    def _with_holders(self, job: Job, cause: str) -> str:
        holders = self.holders_beside(job, of_all=True)
        return f"{cause} Memory is also held by {Rival.listed(holders)}." if holders else cause

    def _warn(self, job: Job, cause: str) -> None:
        part = self.suspects.part_of(job)
        for root in part.roots[:1]:
            if part.is_in_use:
                cause = self._with_holders(job, cause)
                self.notices.to_owner(root, job.uid, warning(name_of(job, root), cause))
            self.grew[job] = root
            self.registry.note_in_use(job)

    def _accuse(self, job: Job, cause: str, delay: float) -> None:
        self.registry.set_cause(job, cause)
        then = f"`governor rm {job.pid}` ends it."
        if delay < math.inf:
            then = f"Otherwise it may be ended in {text.duration(delay)}."
        self._tell(job, f"{cause} It goes on if memory comes free. {then}")

    def _tell(self, job: Job, why: str) -> None:
        if target := self._target(job, self.suspects.part_of(job)):
            self.grew[job] = target.root
            target.tell(f"is frozen. {why}")

    # Ending

    def _end(self, job: Job, cause: str, is_whole: bool) -> None:
        self.registry.stop_for_memory(job, cause)
        self.suspects.forget(job)
        part = self.suspects.part_of(job)
        if is_whole and (main := proc.find(job.pid, job.start)):
            part = part._replace(roots=[main])
        if self._target(job, part):
            self._finish(job, cause, may_wait=job in self.registry.paused)
        elif job not in self.told_to_end:
            self.runaways.start_afresh(job)

    def _finish(self, job: Job, cause: str, may_wait: bool = False) -> None:
        """Say why a job's target is ended, and end what there is of it.

        With `may_wait`, it stays frozen until that has been said.
        """
        target = self.targets.pop(job)
        log.warning("%s", text.printable(f"{target.name} is ended: out of memory. {cause}"))
        target.tell(f"is ended: out of memory. {cause}", is_last=True)
        writing = target.close()
        said = writing if may_wait else None
        is_whole = any(root.pid == job.pid for root in target.part.roots)
        ending = self.told_to_end[job] = Ending(job.uid, relatives.with_descendants)
        ending.found += target.part.processes
        self.registry.note_oom_kill(job, cause, OUT_OF_MEMORY if is_whole else "")
        if job in self.registry:
            self.runaways.note_ending(job)
            ending.found += self.registry.processes_of(job) if is_whole else []
        if not said:  # it may be about to take the last memory
            ending.send(signal.SIGTERM)
        task = asyncio.create_task(self._terminate(job, ending, is_whole, said))
        self.endings.add(task)
        task.add_done_callback(self.endings.discard)

    async def _terminate(
        self, job: Job, ending: Ending, is_whole: bool, said: Awaitable[None] | None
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
