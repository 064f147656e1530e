"""Making a job of a process, whether it is a shim that asks or a program that was caught.

All that we know of it comes from the kernel, except a shim's arguments.
"""

import asyncio
import itertools
import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterable

from cachetools import TTLCache

from governor.core import roles, text
from governor.core.job import BATCH_TERMINAL, Job, Origin, State
from governor.core.settings import Settings
from governor.core.workspace import Kind
from governor.jobs import job_cgroups
from governor.jobs.placement import Placements
from governor.jobs.registry import Registry
from governor.jobs.scheduler import Scheduler
from governor.jobs.spool import Spool, complain
from governor.linux import job_control, launchers, proc
from governor.memory import estimates
from governor.shim import protocol
from governor.systemd.mover import Mover
from governor.workspaces import relatives, terminals
from governor.workspaces.table import Workspaces

MAX_JOBS_PER_USER = 10_000
ANCESTORS_KEPT_S = 1.0
ADOPTED_WITHIN_S = 1.0  # of its start, a batch job that lasts is a job, even on a very slow machine
FIRST_TICKET = 2**22 + 1  # stands in for a pid, and is above every real one
LATE_CPU_S = 0.25  # a program that is caught after this much work has started, and does not wait
MAX_PROGRAM = 300  # characters, from the end of its path
MAX_ARGUMENTS = 1000


def _for_display(argv: list[bytes]) -> list[str]:
    """Decode and shorten arguments. Escapes must not multiply what the daemon has to keep."""
    program, *words = (each.decode(errors="backslashreplace") for each in argv[: MAX_ARGUMENTS + 1])
    if len(argv) > MAX_ARGUMENTS + 1:
        words[-1] += "..."
    return text.shortened([program[-MAX_PROGRAM:], *words], protocol.MAX_MESSAGE)


class Intake:
    def __init__(
        self,
        spool: Spool,
        registry: Registry,
        scheduler: Scheduler,
        placements: Placements,
        mover: Mover,
        workspaces: Workspaces,
    ) -> None:
        self.workspaces = workspaces
        self._mover = mover
        self._placements = placements
        self._prefix = job_cgroups.prefix(spool.path).encode()
        self._registry = registry
        self._scheduler = scheduler
        self.settings = Settings()
        self._ancestors: TTLCache[int, list[proc.Process]] = TTLCache(math.inf, ANCESTORS_KEPT_S)
        self.moving: dict[int, asyncio.Task[None]] = {}  # by pid: not yet in its cgroup
        self.runners: set[int] = set()  # the pids of batch runners
        self.left_out: TTLCache[int, bool] = TTLCache(math.inf, ADOPTED_WITHIN_S)  # exempt ones
        self._ticket_numbers = itertools.count(FIRST_TICKET)

    def configure(self, settings: Settings) -> None:
        """Apply new settings, also to the jobs that there are."""
        old, self.settings = self.settings, settings
        if old.has_same_terms(settings):
            return
        for job in sorted(self._registry.jobs.values(), key=lambda job: job.order):
            if who := proc.credentials(job.pid):
                self.apply_rules(job, who)
                self._registry.note_change(job)
            if job.terms.exempt and job.state is not State.HELD:
                self._registry.admit(job, "a rule exempts it", pin=True)

    # Describing a process

    def is_over_quota(self, uid: int) -> bool:
        return self._registry.per_user[uid] >= MAX_JOBS_PER_USER

    def is_taken(self, pid: int) -> bool:
        return pid in self._registry.jobs or pid in self.moving

    def move_around(self, process: proc.Process) -> "asyncio.Task[None] | None":
        """Return the move of an ancestor that is becoming a job, if one is under way."""
        moves = (self.moving.get(ancestor.pid) for ancestor in self.ancestors(process))
        return next(filter(None, moves), None)

    def is_about_to_be_adopted(self, process: proc.Process) -> bool:
        """Whether a process is part of a batch job that its supervisor has yet to tell us of."""
        line = [process, *self.ancestors(process)] if self.runners else []
        # A job is the child of a supervisor, which is the child of a runner.
        pairs = zip(line, line[2:], strict=False)
        first = next((job for job, runner in pairs if runner.pid in self.runners), None)
        if first is None or first.pid in self.left_out or first.pid in self._registry.jobs:
            return False
        if proc.age(first.start) >= ADOPTED_WITHIN_S:
            return False
        # It may be an orphan of a job that we have.
        return not any(sibling in self._registry.jobs for sibling in proc.children(first.parent))

    def may_take(self, process: proc.Process, who: proc.Credentials) -> bool:
        """Whether a process that has not asked may be made a job."""
        ancestors = self.ancestors(process)
        is_ours = any(each.pid == os.getpid() for each in (process, *ancestors))  # as the guardian
        if process.is_kernel or process.pid == 1 or is_ours:
            return False
        if os.geteuid() not in (0, who.effective) or self.is_over_quota(who.effective):
            return False
        # On a Slurm node it has had its wait, on the machine that it overflowed from.
        in_slurm = any(ancestor.name == "slurmstepd" for ancestor in ancestors)
        return not (in_slurm and protocol.REMOTE_MARK + b"=1" in proc.environment(process.pid))

    def is_exempt(self, pid: int, name: str) -> bool:
        who = proc.credentials(pid) if self.settings.rules else None
        return who is not None and self.settings.terms(name, who.effective, who.groups).exempt

    def job_around(self, process: proc.Process) -> Job | None:
        """Return the job that a process is part of: by descent or, if orphaned, by cgroup."""
        if not self._registry.jobs:
            return None
        if outer := self._outer(self.ancestors(process)):
            return outer
        found = re.search(self._prefix + rb"(\d{1,9})-", proc.cgroups(process.pid))
        return self._registry.jobs.get(int(found[1])) if found else None

    def ancestors(self, process: proc.Process) -> list[proc.Process]:
        """Return them from a cache: a build's jobs share them, and reading them is slow."""
        if (found := self._ancestors.get(process.parent)) is None:
            found = self._ancestors[process.parent] = list(proc.ancestors(process))
        return found

    def _outer(self, ancestors: Iterable[proc.Process]) -> Job | None:
        for ancestor in ancestors:
            job = self._registry.jobs.get(ancestor.pid)
            if job and job.start == ancestor.start:
                return job
        return None

    def describe(
        self,
        process: proc.Process,
        who: proc.Credentials,
        request: protocol.Request,
        origin: Origin,
    ) -> Job:
        ancestors = self.ancestors(process)
        now, directory = time.monotonic(), proc.working_directory(process.pid)
        cgroups = self._placements.cgroups(process.pid)
        mark = request.shell[:32].decode(errors="replace")
        is_batch = origin is Origin.BATCH
        image = process.image if origin in (Origin.SHIM, Origin.BATCH) else None
        around = self._outer(ancestors)
        # A batch job has nothing to do with the job that happened to start its runner.
        outer = around if around and around.uid == who.effective and not is_batch else None
        if is_batch:
            place, session = self.workspaces.batch_place(who), BATCH_TERMINAL
        else:
            place = self.workspaces.place(process, who, ancestors)
            workspace = self.workspaces.by_id[place.workspace]
            # An agent gives each command a session of its own, which must not multiply its share.
            is_shared = place.agent or workspace.kind is Kind.SHELL
            session = workspace.leader if is_shared else process.session
        launcher, task = launchers.rank_of(process, ancestors)
        job = Job(
            pid=process.pid,
            start=process.start,
            uid=who.effective,
            argv=_for_display(request.argv),
            origin=origin,
            outer=outer.pid if outer else None,
            build=outer.build if outer else job_control.build(process, ancestors),
            seniority=outer.seniority if outer else (process.start, process.pid),
            session=outer.session if outer else session,
            typed_in=terminals.session_of(process, ancestors),
            since=now,
            directory=directory,
            command=self.key(who.effective, directory, request),
            shell="" if is_batch else mark,
            place=place,
            batch=mark if is_batch else None,
            pools=cgroups.memory_pools,
            cpu_pool=self._placements.cpu_pool(process.pid, cgroups.quota),
            pipeline=relatives.pipeline(process, ancestors[0]) if ancestors else 0,
            launcher=launcher,
            task=task,
            nice_before=max(process.nice, 0),
            shim_image=image,
            first_image=image,
            has_timeout=request.has_timeout,
        )
        self._note_needs(job, who, request)
        self.link(job, ancestors)
        return job

    def ticket(self, runner: proc.Process, who: proc.Credentials, request: protocol.Request) -> Job:
        """Describe a batch job that would start below this runner."""
        number, ticks = next(self._ticket_numbers), proc.ticks_now()
        cgroups = self._placements.cgroups(runner.pid)
        job = Job(
            pid=number,
            start=ticks,
            uid=who.effective,
            argv=_for_display(request.argv),
            origin=Origin.BATCH,
            build=number,
            seniority=(ticks, proc.newest_pid()),  # it ranks as a process that starts now would
            session=BATCH_TERMINAL,
            since=time.monotonic(),
            place=self.workspaces.batch_place(who),
            batch=request.shell[:32].decode(errors="replace"),
            pools=cgroups.memory_pools,
            cpu_pool=self._placements.cpu_pool(runner.pid, cgroups.quota),
            shim_image=0,
        )
        job.is_ticket, job.preemptible = True, False
        self._note_needs(job, who, request)
        self.link(job, ())
        return job

    def spawned(
        self,
        process: proc.Process,
        who: proc.Credentials,
        request: protocol.Request,
        supervisor: int,
        ticket: Job | None,
    ) -> Job:
        """Describe a batch job that runs already. It keeps the past of the ticket that it was."""
        job = self.describe(process, who, request, Origin.BATCH)
        job.shim_image = job.first_image = None
        job.supervisor = supervisor
        if ticket:
            job.spent = {State.QUEUED: ticket.spent.get(State.QUEUED, 0)}
            job.delay, job.pinned = ticket.delay, ticket.pinned
        return job

    def apply_rules(self, job: Job, who: proc.Credentials) -> None:
        job.terms = self.settings.terms(job.program, job.uid, who.groups)

    def key(self, uid: int, directory: str, request: protocol.Request) -> str:
        return estimates.command_key(uid, directory, request.argv)

    def _note_needs(self, job: Job, who: proc.Credentials, request: protocol.Request) -> None:
        job.asked_memory, job.asked_max_memory = request.memory or None, request.max_memory or None
        job.stated_cpus, job.has_place = request.centi_cpus / 100 or None, request.has_place
        job.joins = request.joins
        self.apply_rules(job, who)

    def link(self, job: Job, ancestors: Iterable[proc.Process]) -> None:
        """Fill in what a job's record leaves out."""
        job.callers = tuple((each.pid, each.start) for each in ancestors)
        job.workspaces = self.workspaces.of(job.place)

    def unasked(
        self, process: proc.Process, argv: list[bytes], shell: str, origin: Origin
    ) -> Job | None:
        """Describe a process that was caught or found, unless it is not to be a job."""
        if not (who := proc.credentials(process.pid)) or self.is_over_quota(who.effective):
            return None
        request = protocol.Request(argv, shell.encode(), has_timeout=False, on_terminal=False)
        job = self.describe(process, who, request, origin)
        return None if job.terms.exempt else job

    # Taking it in

    def take(
        self,
        job: Job,
        then: Callable[[], None] = lambda: None,
        is_wanted: Callable[[], bool] = lambda: True,
        only: Collection[int] | None = None,
    ) -> None:
        """Give a job its cgroup, register it, and have the policy decide on it.

        A move takes time, after which `is_wanted` is asked. Its descendants move with it, or `only`
        some of them.
        """

        async def move(current: str) -> None:
            try:
                job.cgroup = await self._mover.move(job, current, only)
                if self._registry.is_open and is_wanted() and proc.find(job.pid, job.start):
                    self._register(job)
                    then()
                elif job.cgroup:
                    await self._registry.dissolve(job, job.cgroup)
            finally:
                del self.moving[job.pid]

        if current := self._mover.directory_of(job.pid):
            self.moving[job.pid] = asyncio.create_task(move(current))
        else:
            self._register(job)
            then()

    def _register(self, job: Job) -> None:
        registry = self._registry
        if self.settings.freezer == "cgroup" and not job.cgroup:
            complain("a job can get no cgroup; such jobs are governed by signals")
        if job.launched:
            self._line_up(job)
            if job.state is State.QUEUED:
                registry.settle(job)
        else:
            with registry.answering(job):
                self._line_up(job)

    def _line_up(self, job: Job) -> None:
        registry = self._registry
        registry.add(job)
        processes = registry.processes_of(job) if job.launched else []
        is_late = sum(process.cpu for process in processes) >= LATE_CPU_S
        is_found = not job.role.waits_for_memory
        outer = job.outers[0] if job.outers else None
        if outer and outer.removed:
            registry.remove(job)
        elif outer and outer.state is State.HELD:
            registry.hold(job, outer.held_by_owner)
        elif job.holders:
            registry.hold(job, by_owner="admin" not in job.holders)
        elif job.batch and job.launched:
            registry.admit(job, "it has a place")
        elif is_found or (is_late and (job.heavy or self.settings.limit != 0)):
            registry.admit(job, "it was found while it ran", pin=job.role is roles.SERVER)
        self._scheduler.decide(job)

    def restore(self, job: Job) -> None:
        """Take over a job from an earlier daemon. An earlier release has given it no place."""
        if (process := proc.find(job.pid, job.start)) and (who := proc.credentials(job.pid)):
            ancestors, workspaces = self.ancestors(process), self.workspaces
            if not workspaces.of(job.place):
                is_batch, place = bool(job.batch), workspaces.place
                job.place = (
                    workspaces.batch_place(who) if is_batch else place(process, who, ancestors)
                )
            self.link(job, ancestors)
        self._registry.restore(job)

    def take_back(self, job: Job) -> None:
        """Queue a job that Slurm did not start, and whose shim is asking again."""
        with self._registry.answering(job):
            self._registry.take_back(job)
            self._scheduler.decide(job)
