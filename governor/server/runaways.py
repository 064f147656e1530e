"""Stopping the jobs that run out of memory, telling their owners, and ending runaways."""

import asyncio
import math
import signal
import time
from collections.abc import Callable

from governor.core import programs, text
from governor.core.job import KILL_AFTER_S, OUT_OF_MEMORY, Job
from governor.core.policy.runaways import Runaways, Verb, Verdict
from governor.jobs.registry import Registry
from governor.jobs.spool import log
from governor.kernel import commands, in_use, proc
from governor.kernel.job_memory import Sizes
from governor.server import naming
from governor.server.notices import Notices

ENDING_POLL_S = 0.01  # the job may go on to its next command, which must be watched too


def warning(name: str, cause: str) -> str:
    return f"{name} may be killed for lack of memory. {cause} You are using it, so it runs on."


class Enforcer:
    """Carries out the verdicts of `core/policy/runaways.py`."""

    def __init__(
        self,
        registry: Registry,
        runaways: Runaways,
        sizes: Sizes,
        notices: Notices,
        is_left_out: Callable[[proc.Process], bool],
    ) -> None:
        self.registry = registry
        self.runaways = runaways
        self.sizes = sizes
        self.notices = notices
        self.is_left_out = is_left_out
        self.endings: set[asyncio.Task[None]] = set()
        self.told_to_end: dict[Job, list[proc.Process]] = {}
        self.spared_for: dict[Job, proc.Process] = {}  # the one that grew, and must not be stopped

    def carry_out(self, verdict: Verdict) -> None:
        verb, job, cause = verdict
        match verb:
            case Verb.STOP:
                self._stop(job, cause)
            case Verb.RESUME:
                self.registry.admit(job, "memory has come free")
            case Verb.LAST_TRY:
                self.registry.admit(job, "it may need only a little more memory")
            case Verb.TELL:
                self._tell(job, f"{cause} It goes on when other jobs have made room.")
            case Verb.ACCUSE:
                self._accuse(job, cause)
            case Verb.END | Verb.END_ALL:
                self.registry.stop_for_memory(job, cause)
                ending = asyncio.create_task(self._end(job, cause, is_whole=verb is Verb.END_ALL))
                self.endings.add(ending)
                ending.add_done_callback(self.endings.discard)
            case Verb.KILL:
                self._kill(job)

    def _growers(self, job: Job, processes: list[proc.Process]) -> list[proc.Process]:
        return commands.growers(processes, lambda pid: self.sizes.growth(job, pid))

    def _name(self, job: Job, process: proc.Process) -> str:
        if process.pid == job.pid:
            return f"{job.program} (job {job.pid})"
        return f"{programs.name_of(naming.named_argv(process))} (in job {job.pid})"

    def _stop(self, job: Job, cause: str) -> None:
        processes = self.registry.processes_of(job)
        grower = max(processes, key=lambda each: self.sizes.growth(job, each.pid), default=None)
        if grower and in_use.is_in_use(grower, proc.ancestors(grower)):
            self.notices.to_owner(grower, job.uid, warning(self._name(job, grower), cause))
        elif not (grower and job.heavy and self.is_left_out(grower)):
            self.registry.stop_for_memory(job, cause)
            return
        self.spared_for[job] = grower
        self.registry.note_in_use(job)

    def review_spared(self) -> None:
        """Watch a job again once the process that it was spared for has ended."""
        for job, grower in list(self.spared_for.items()):
            if job not in self.registry:
                del self.spared_for[job]
            elif not proc.find(grower.pid, grower.start) and proc.find(job.pid, job.start):
                del self.spared_for[job]
                self.registry.note_in_use(job, False)
                self.runaways.start_afresh(job)

    def _accuse(self, job: Job, cause: str) -> None:
        self.registry.set_cause(job, cause)
        delay = self.runaways.delay
        then = f"`governor rm {job.pid}` ends it."
        if delay < math.inf:
            then = f"Otherwise it may be ended in {text.duration(delay)}."
        self._tell(job, f"{cause} It goes on if memory comes free. {then}")

    def _tell(self, job: Job, why: str) -> None:
        for process in self._growers(job, self.registry.processes_of(job))[:1]:
            self.notices.to_owner(process, job.uid, f"{self._name(job, process)} is frozen. {why}")

    async def _end(self, job: Job, cause: str, is_whole: bool) -> None:
        everything = self.registry.processes_of(job)
        main = [process for process in everything if process.pid == job.pid]
        roots = main if is_whole else self._growers(job, everything)
        is_whole = any(root.pid == job.pid for root in roots)
        for root in roots[:1]:
            line = f"{self._name(job, root)} is ended: out of memory. {cause}"
            log.warning("%s", text.printable(line))
            await self.notices.to_stderr(root, job.uid, line)
        if job not in self.registry:
            return
        doomed = commands.with_descendants(roots + everything if is_whole else roots)
        self.told_to_end[job] = [each for each in doomed if proc.may_signal(job.uid, each.pid)]
        self.registry.note_oom_kill(job)
        if is_whole:
            self.registry.note_ending(job, OUT_OF_MEMORY)
        self.registry.set_cause(job, cause)
        for process in self.told_to_end[job]:
            proc.send(process.pid, process.start, signal.SIGTERM)
        self.registry.admit(job, "it is being ended", pin=is_whole)
        try:
            deadline = time.monotonic() + KILL_AFTER_S
            while self._survivors(job) and time.monotonic() < deadline:
                await asyncio.sleep(ENDING_POLL_S)
        finally:  # also when the daemon ends
            self._kill(job)
            del self.told_to_end[job]
            if job in self.registry:
                self.runaways.start_afresh(job)

    def _survivors(self, job: Job) -> list[proc.Process]:
        return [each for each in self.told_to_end.get(job, []) if proc.find(each.pid, each.start)]

    def _kill(self, job: Job) -> None:
        alive = self._survivors(job)
        for process in commands.with_descendants(alive) if alive else ():
            if proc.may_signal(job.uid, process.pid):
                proc.send(process.pid, process.start, signal.SIGKILL)
