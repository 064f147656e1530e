"""Noting what keeps each job waiting, and telling whoever waits for it."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import islice
from weakref import WeakKeyDictionary

from cachetools import TTLCache

from governor.core import roles, text
from governor.core.job import Delay, Job, Rival, State
from governor.jobs.registry import Registry
from governor.jobs.scheduler import Scheduler
from governor.linux import job_control, proc, streams
from governor.report.notices import Notices
from governor.workspaces.shells import Shell, Shells

LONG_WAIT_S = 4.0
TELL_EVERY_S = 30.0  # a big build always has a job that has waited for long
# These two bound the cost of a round, however many jobs wait.
NOTED_PER_ROUND = 200
TRACED_PER_ROUND = 8  # for each shell


class Delays:
    """Keeps in `Job.delay` the obstacle that a job has met most often."""

    def __init__(self, registry: Registry, scheduler: Scheduler) -> None:
        self.registry = registry
        self.scheduler = scheduler
        self.rotation: deque[Job] = deque()
        self.met: WeakKeyDictionary[Job, Counter[str]] = WeakKeyDictionary()

    def round(self) -> None:
        policy, now = self.scheduler.policy, time.monotonic()
        if not self.rotation:
            self.rotation.extend(policy.waiting)
        for job in self.registry.paused:
            if job.out_of_room:
                self._note(job, "memory", "memory had run out", ())
        for _ in range(min(NOTED_PER_ROUND, len(self.rotation))):
            job = self.rotation.popleft()
            if job not in policy.waiting:
                continue
            if obstacle := policy.holdup(job, now):
                resource = type(obstacle.resource).__name__.lower()
                self._note(job, resource, obstacle.reason, obstacle.in_the_way)
            elif job.delay is None:
                job.delay = Delay("order", policy.reason(job, now))

    def _note(self, job: Job, resource: str, reason: str, in_the_way: Sequence[Job]) -> None:
        met = self.met.setdefault(job, Counter())
        met[resource] += 1
        if met[resource] < max(met.values()):
            return
        rivals = [
            Rival.seen_by(job, each.uid, each.program, each.directory, each.memory, each.build)
            for each in in_the_way
            if each is not job
        ]
        job.delay, enforcer = Delay(resource, reason, rivals), self.scheduler.enforcer
        if resource == "memory":
            job.delay.in_the_way = enforcer.holders_beside(job)
            job.delay.leftovers = enforcer.leftovers_beside(job)


def _command_to_tell(job: Job, shell: Shell) -> proc.Process | None:
    if b"LOAD=verbose" not in proc.environment(job.pid) or not (process := proc.find(job.pid)):
        return None
    command = job_control.agents_command(process, int(shell.id))
    # A shim has yet to take its compiler's name.
    is_compiler = command == process and job.role is roles.BUILD_STEP
    return command if command and not is_compiler and streams.is_stream(command, 2) else None


class WaitNotices:
    """Tells each governed shell of its long waits or, with `LOAD=verbose`, an agent's command."""

    def __init__(self, shells: Shells, notices: Notices, reason: Callable[[Job], str]) -> None:
        self.shells = shells
        self.notices = notices
        self.reason = reason
        # The shells and commands that were told lately, and the jobs that were looked at.
        self.told: TTLCache[object, float] = TTLCache(math.inf, TELL_EVERY_S)

    def round(self) -> None:
        now = time.monotonic()
        for shell in self.shells.open.values():
            due = (
                job
                for job in shell.waiting
                if now - job.since >= LONG_WAIT_S and not job.suspended and job not in self.told
            )
            for job in list(islice(due, TRACED_PER_ROUND)):
                self.told[job] = now
                self._tell(shell, job, now)

    def _tell(self, shell: Shell, job: Job, now: float) -> None:
        command = _command_to_tell(job, shell)
        who = (command.pid, command.start) if command else shell
        if who in self.told:
            return
        self.told[who] = now
        how = "been frozen for" if job.state is State.FROZEN else "waited"
        line = f"{job.program} (job {job.pid}) has {how} {text.duration(now - job.since)}"
        line += f": {self.reason(job)}"
        if job.delay and job.delay.resource == "memory" and job.delay.in_the_way:
            line += f"; memory is held by {Rival.listed(job.delay.in_the_way)}"
        if job.delay and job.delay.leftovers:
            line += f"; {text.leftovers(job.delay.leftovers)}"
        if command:
            advice = "it is not hung, so allow more time; see `governor explain`"
            self.notices.to_stderr(command, job.uid, f"{line}; {advice}")
        elif shell.tell:
            more = len(shell.waiting) - 1
            shell.tell(f"{line}; {more} more waiting, see `governor queue`" if more else line)
