"""Answering what is asked about workspaces and their commands, and who may change them."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from governor.api.actions import Jobs
from governor.api.api import Reply, Request
from governor.api.listener import Peer
from governor.core import text
from governor.core.errors import Problem
from governor.core.job import Job, State
from governor.core.workspace import Budget, Kind, Workspace
from governor.jobs.scheduler import Scheduler
from governor.linux import proc
from governor.policy.model import MACHINE
from governor.systemd.trees import Trees
from governor.workspaces import logins
from governor.workspaces.census import runs_an_agent
from governor.workspaces.facts import opts_out
from governor.workspaces.listing import Listing, Member
from governor.workspaces.views import ProcessView


def _is_own(pid: int, viewer: int | None) -> bool:
    return viewer is None or bool((who := proc.credentials(pid)) and who.effective == viewer)


def _why_outside(process: proc.Process) -> str:
    who, ancestors = proc.credentials(process.pid), list(proc.ancestors(process))
    reasons: dict[str, Callable[[], object]] = {
        "it is part of the kernel": lambda: process.is_kernel,
        "it is part of governor": lambda: os.getpid() in (p.pid for p in (process, *ancestors)),
        "it is another user's": lambda: who and os.geteuid() not in (0, who.effective),
        "it lets no other program look at it": lambda: not proc.link(process.pid, "exe"),
        "it has LOAD=off": lambda: opts_out(process.pid),
        "it is a system service": lambda: logins.is_system_service(process.pid),
        "it may be changing the system": lambda: logins.may_change_the_system(process, ancestors),
    }
    unknown = "it was not started from a governed terminal or a `governor shell`"
    return next((reason for reason, holds in reasons.items() if holds()), unknown)


@dataclass
class WorkspaceRequests:
    listing: Listing
    scheduler: Scheduler
    trees: Trees
    jobs: Jobs

    def __post_init__(self) -> None:
        self.census, self.table = self.listing.census, self.listing.table
        self.registry = self.census.registry

    def _caller(self, peer: Peer) -> tuple[proc.Process, proc.Credentials] | None:
        process, who = proc.find(peer.pid), proc.credentials(peer.pid)
        return (process, who) if process and who and who.effective == peer.uid else None

    def _here(self, peer: Peer) -> str:
        if not (caller := self._caller(peer)):
            return ""
        return self.table.place(*caller, list(proc.ancestors(caller[0]))).workspace

    def _jobs_in(self, workspace: Workspace) -> list[Job]:
        return self.registry.with_inner(
            [job for job in self.jobs.all() if workspace in job.workspaces]
        )

    def leftovers_of(self, uid: int) -> int:
        return self.listing.leftovers()[uid, MACHINE]

    async def ps(self, peer: Peer, viewer: int | None) -> Reply:
        await self.listing.refresh()
        return Reply(self.listing.everything(viewer, self._here(peer)))

    def open_shell(self, request: Request, peer: Peer) -> tuple[Workspace, ...]:
        """A shell that joins again, after a restart, keeps what has been set for it since."""
        if not (caller := self._caller(peer)):
            return ()
        known = self.table.by_leader.get((peer.uid, peer.pid))
        is_known = known and known.kind is Kind.SHELL and known.start == caller[0].start
        workspace = self.table.open(Kind.SHELL, peer.pid, caller[1], self._here(peer))
        if not is_known:
            workspace.name = request.name or ""
            self.table.set_budget(workspace, request.budget or Budget())
            self.census.records.save()
        return tuple(self.table.by_id[each] for each in self.table.lineage(workspace))

    def _named(self, request: Request, peer: Peer, viewer: int | None) -> Workspace:
        if request.workspace == Kind.BATCH and (caller := self._caller(peer)):
            return self.table.open(Kind.BATCH, 0, caller[1])
        workspace = self.table.by_id.get(request.workspace or "")
        if workspace is None or workspace.kind is Kind.USER:
            raise Problem(f"there is no workspace {request.workspace}; `governor ps` lists them")
        if viewer not in (None, workspace.uid):
            raise Problem(f"workspace {workspace.id} is not yours; ask its owner or an admin")
        return workspace

    # Changes

    async def change(self, request: Request, peer: Peer, viewer: int | None) -> Reply:
        workspace = self._named(request, peer, viewer)
        given = request.budget or Budget()
        held = self.listing.usage.held()[workspace.id]
        if given.memory and held > given.memory:
            raise Problem(
                f"the workspace holds {text.size(held)} already; end something in it first, "
                "or give a bigger budget"
            )
        changes = {key: getattr(given, key) for key in given.__struct_fields__}
        changes = {k: v for k, v in changes.items() if v is not None or k in request.lifted}
        if peer.uid == workspace.uid:
            workspace.asked = structs.replace(workspace.asked, **changes)
        else:
            workspace.imposed = structs.replace(workspace.imposed, **changes)
        self.table.set_budget(workspace, workspace.asked)
        workspace.weight = request.weight or workspace.weight
        self.census.records.save()
        self.scheduler.review(self._jobs_in(workspace))
        await self.trees.review()
        return Reply(self.listing.workspace_view(workspace, []))

    def hold(self, request: Request, peer: Peer, viewer: int | None) -> Workspace:
        """Have the workspace's commands made jobs, which are then held as they arrive."""
        self.registry.freezer.check_hold()
        workspace = self._named(request, peer, viewer)
        if workspace.held_by != "admin":
            workspace.held_by = "owner" if peer.uid == workspace.uid else "admin"
        self.census.records.save()
        commands = self.census.commands
        self.census.wake_all(each for each in commands if workspace.id in each.place.within)
        self.census.catch_up()
        return workspace

    def to_hold(self, workspace: Workspace) -> list[Job]:
        commands = self.census.commands.led_by(self.registry.jobs)
        answering = {each.pid for each in commands if each.must_answer}
        jobs = self._jobs_in(workspace) if workspace.held_by else []
        return [job for job in jobs if job.pid not in answering and not runs_an_agent(job)]

    def thaw(self, request: Request, peer: Peer, viewer: int | None) -> Reply:
        """Its jobs wait for their turn again, even if it is an admin who asks."""
        workspace = self._named(request, peer, viewer)
        if workspace.held_by == "admin" and viewer is not None:
            raise Problem(f"an admin holds workspace {workspace.id}, so only an admin may thaw it")
        workspace.held_by = ""
        self.census.records.save()
        held = [
            job
            for job in self._jobs_in(workspace)
            if job.state is State.HELD
            and (viewer is None or job.held_by_owner)
            and not any(each.held_by for each in job.workspaces)
        ]
        for job in held:
            self.jobs.keeper(job).end_hold(job)
        self.scheduler.decide()
        return Reply(len(held))

    def end_holds(self, uid: int | None, viewer: int | None) -> None:
        """Call this when all of a user's jobs are thawed or, given None, everybody's."""
        for each in self.table.by_id.values():
            may_end = viewer is None or (viewer == each.uid and each.held_by == "owner")
            if may_end and uid in (None, each.uid):
                each.held_by = ""
        self.census.records.save()

    # One process

    async def _line_of(self, pid: int) -> tuple[Member, list[Member]] | None:
        await self.listing.refresh()
        command, process = self.census.commands.by_pid.get(pid), proc.find(pid)
        job = self.registry.jobs.get(pid) or (process and self.census.intake.job_around(process))
        first = command.pid if command else job.pid if job else None
        lines = self.listing.lines().items()
        return next(((h, all_) for h, all_ in lines if any(m.pid == first for m in all_)), None)

    async def describe(self, request: Request, viewer: int | None) -> Reply:
        """Say which command a process is in, and what governor does with it."""
        line = await self._line_of(pid := next(iter(request.ids), 0))
        if not (process := proc.find(pid)):
            return Reply()
        view = ProcessView(pid=pid, program=process.name, started=proc.epoch_of(process.start))
        if not (process.is_kernel or _is_own(pid, viewer)):
            view.is_anothers = True
        elif line and viewer in (None, line[0].either.uid):
            view.command = self.listing.view_of(*line, time.monotonic())
            for workspace in self.table.of(line[0].place)[:1]:
                self.listing.rename(workspace)
                view.workspace = workspace.title
        else:
            view.why_outside = _why_outside(process)
        return Reply(view)

    async def protect(self, request: Request, viewer: int | None) -> Reply:
        """Mark a command, and all that runs inside it."""
        line = await self._line_of(pid := next(iter(request.ids), 0))
        if not (process := proc.find(pid)):
            raise Problem(f"there is no process {pid}; `governor ps` lists them")
        if not _is_own(pid, viewer) or (line and viewer not in (None, line[0].either.uid)):
            raise Problem(f"process {pid} is not yours; ask its owner or an admin")
        if not line:
            raise Problem(
                f"process {pid} needs no protection from governor: {_why_outside(process)}"
            )
        self._mark(line[0], not request.undo)
        self.census.records.save()
        self.scheduler.review([])
        return Reply(self.listing.view_of(*line, time.monotonic()))

    def _mark(self, head: Member, protected: bool) -> None:
        marked = [head.command] if head.command else []
        for command in marked:
            command.place = structs.replace(command.place, protected=True)
            marked += command.inner if command.passed_on().protected else ()
        passing = {each.pid for each in marked if each.passed_on().protected}
        for command in marked:
            command.place = structs.replace(command.place, protected=protected)
        pids = {head.pid, *(each.pid for each in marked)}
        passing |= {head.pid} - {each.pid for each in marked}
        for job in list(self.registry.jobs.values()):
            if job.pid in pids or not passing.isdisjoint(pid for pid, _ in job.callers):
                job.place = structs.replace(job.place, protected=protected)
                self.registry.note_change(job)
                if protected and job.state is State.FROZEN and not self.scheduler.latest.is_shared:
                    self.registry.admit(job, "it is protected")
