"""Answering each operation of the control socket."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from governor.api import actions, control
from governor.api.api import Reply, Request, Timing
from governor.api.inner_waits import InnerWaits
from governor.api.listener import Peer
from governor.api.runner_requests import RunnerRequests
from governor.api.workspace_requests import WorkspaceRequests
from governor.core.errors import Problem
from governor.core.workspace import Budget
from governor.gpus.waits import FORGET_S
from governor.gpus.watch import GpuWatch
from governor.jobs import sensors
from governor.jobs.intake import Intake
from governor.jobs.registry import Registry
from governor.jobs.scheduler import Scheduler
from governor.linux import proc
from governor.report.calls import Calls
from governor.report.history import History
from governor.report.reports import Reports, as_seen_by
from governor.report.usage import Usage
from governor.service.configuration import Configuration
from governor.service.life import Life
from governor.systemd.mover import Mover
from governor.workspaces.shells import Shell, Shells


def _groups(peer: Peer) -> list[int]:
    return who.groups if (who := proc.credentials(peer.pid)) else [peer.gid]


@dataclass
class Requests:
    life: Life
    registry: Registry
    scheduler: Scheduler
    reports: Reports
    history: History
    shells: Shells
    configuration: Configuration
    status: Callable[[], dict[str, Any]]  # what the daemon says of itself
    mover: Mover
    intake: Intake
    gpus: GpuWatch
    inner_waits: InnerWaits
    workspaces: WorkspaceRequests
    calls: Calls
    jobs: actions.Jobs
    runners: RunnerRequests
    usage: Usage

    async def handle(self, request: Request, peer: Peer, viewer: int | None) -> Reply:
        await self.life.ready.wait()
        if self.life.is_ending:
            raise Problem("the daemon is stopping; start a new one")
        loop = asyncio.get_running_loop()
        match request.operation:
            case "status":
                own: dict[str, Any] = {"memory_left_over": self.workspaces.leftovers_of(peer.uid)}
                own |= {"budget": self._budget(peer)} | self.gpus.figures(bool(request.gpus))
                return Reply(self.status() | own | await self._terminal_status(peer.pid))
            case "ps":
                return await self.workspaces.ps(peer, viewer)
            case "process":
                return await self.workspaces.describe(request, viewer)
            case "protect":
                return await self.workspaces.protect(request, viewer)
            case "workspace":
                return await self.workspaces.change(request, peer, viewer)
            case "freeze" if request.workspace:
                return await self._hold_workspace(request, peer, viewer)
            case "thaw" if request.workspace:
                return self.workspaces.thaw(request, peer, viewer)
            case "hook":
                return Reply(
                    self.calls.tell(peer.pid, peer.uid, request.duration, request.has_failed)
                )
            case "queue":
                return Reply(self.reports.queue(viewer))
            case "history":
                entries = self.history.of(request.ids)[-(request.last or 0) :]
                return Reply([as_seen_by(viewer, entry) for entry in entries])
            case "usage":
                return Reply(await self.usage.report(request.since, viewer))
            case "shell":
                return await self._keep_shell(request, peer)
            case "stop":
                count = len(self.registry.jobs)
                self.life.end(let_go=True)
                await self.life.ended.wait()
                return Reply(count)
            case "set":
                given = {key: getattr(request, key) for key in ("limit", "max_time", "interval")}
                changes = {key: value for key, value in given.items() if value is not None}
                self.configuration.set(changes)
            case "reload":
                await self.configuration.reload()
            case "adopt":
                self.runners.adopt(request, peer)
                return Reply()
            case "gpus":
                return Reply(self._refusal(request, peer))
            case "waiting":
                return Reply(self._hear_wait(request, peer))
            case "ending":
                actions.note_ending(self.registry, request, peer.uid, viewer is None)
                return Reply()
            case "timing":
                for job in filter(None, map(self.registry.jobs.get, request.ids)):
                    limits = filter(None, (each.budget.time_limit for each in job.workspaces))
                    waits, most = self.inner_waits.count(job), min(limits, default=None)
                    return Reply(Timing(waits, job.terms.time_limit, most))
                return Reply(Timing())
            case "move":
                loop.call_soon(self.scheduler.decide)
                return actions.move(self.jobs, self.scheduler.policy.order(), request, viewer)
            case _:
                return await self._act(request, peer, viewer)
        return Reply()

    async def _terminal_status(self, pid: int) -> dict[str, Any]:
        """Say what a job would get if it started beside a process."""
        freezer, priority, notes = await self.mover.outlook(pid)
        return {
            "freezer": freezer,
            "priority": priority if self.configuration.settings.lowers_jobs else "off",
            "notes": [*sensors.missing().values(), *notes],
        }

    def _refusal(self, request: Request, peer: Peer) -> str | None:
        """Tell `submit` why its jobs could never start. None means that it should ask again."""
        if self.configuration.settings.may_overflow(request.names, peer.uid, _groups(peer)):
            return ""
        cause = self._budget(peer).refusal(request.budget or Budget())
        if cause or not request.gpus:
            return cause
        reading = self.gpus.fresh_reading()
        return reading.refusal(self.gpus.unhidden(request.gpus)) if reading else None

    def _budget(self, peer: Peer) -> Budget:
        return self.workspaces.table.most_for(peer.uid, _groups(peer))

    def _hear_wait(self, request: Request, peer: Peer) -> bool | None:
        """Take note that a command waits for batch jobs, and say whether that can never end.

        None means that the command is in no job, and need not say so again.
        """
        if not (process := proc.find(peer.pid)):
            return None
        is_endless = self.gpus.hear_wait(process, peer.uid, request.gpus, request.ids)
        job = self.registry.jobs.get(peer.pid) or self.intake.job_around(process)
        if job is None or job.uid != peer.uid:
            return is_endless
        for each in (job, *job.outers):
            each.waits_until = time.monotonic() + FORGET_S
        return bool(is_endless)

    async def _hold_workspace(self, request: Request, peer: Peer, viewer: int | None) -> Reply:
        workspace = self.workspaces.hold(request, peer, viewer)
        await asyncio.gather(*self.intake.moving.values(), return_exceptions=True)
        jobs = self.workspaces.to_hold(workspace)
        asyncio.get_running_loop().call_soon(self.scheduler.decide)
        problems = await actions.hold(self.jobs, jobs, [], workspace.held_by == "owner")
        return Reply(len(jobs), problems)

    async def _act(self, request: Request, peer: Peer, viewer: int | None) -> Reply:
        """Remove, hold or thaw jobs. An admin's command for whole users includes their backlogs."""

        async def act() -> Reply:
            asyncio.get_running_loop().call_soon(self.scheduler.decide)
            return await actions.BY_OPERATION[request.operation](self.jobs, request, viewer)

        if request.operation == "thaw" and (request.everything or request.uid is not None):
            self.workspaces.end_holds(request.uid, viewer)
        backlogs = self.reports.backlogs
        # The admin's own are in a store that the command changes by itself.
        uids = backlogs.users() - {peer.uid} if viewer is None else set()
        if request.uid is not None or not request.everything:
            uids = {uid for uid in uids if uid == request.uid}
        if not uids:
            return await act()
        obeyed = backlogs.order(request.operation, uids)
        reply = await act()
        count, problems = await obeyed
        if request.operation != "thaw":  # a job may have been on its way to us
            request.ids, request.builds, request.batch = [], [], []
            late = await act()
            reply.ids += late.ids
            reply.result = max(reply.result, late.result, len(reply.ids))
            reply.problems = list(dict.fromkeys(reply.problems + late.problems))
        return Reply(reply.result + count, reply.problems + problems, reply.ids)

    async def _keep_shell(self, request: Request, peer: Peer) -> Reply:
        """Serve a governed shell until it half closes its connection to ask for its counts."""

        def tell(line: str | None, to: proc.Process | None = None) -> None:
            notice = {"notice": line, "to": to and (to.pid, to.start)}
            with suppress(OSError):  # it has stopped reading
                peer.connection.send(msgspec.json.encode(Reply(notice)) + b"\n")

        shells = self.shells
        is_only_for_leftovers = shells.has_had_one and shells.has_leftovers and not shells.open
        if is_only_for_leftovers and self.life.is_for_shells and not self.registry.jobs:
            self.life.end(let_go=True)  # the shell starts another, with its own limit and config
            raise Problem("the daemon is stopping; start a new one")
        shell = Shell(str(peer.pid), peer.uid, tuple(request.names))
        is_runner = not request.keeps_streams
        within = () if is_runner else self.workspaces.open_shell(request, peer)
        self.shells.add(shell)
        try:
            await self.mover.prepare(peer.pid, within)
            own = {"changed": self.configuration.changed, "workspace": within and within[0].id}
            await control.send(peer, Reply(self.status() | own | {"store": request.store}))
            shell.tell = tell if request.tell_waits else None
            shell.relay = tell if request.keeps_streams else None
            loop = asyncio.get_running_loop()
            waits: list[asyncio.Future[Any]] = [
                asyncio.ensure_future(
                    self.runners.serve(peer, request.store)
                    if request.store
                    else loop.sock_recv(peer.connection, 1)
                ),
                asyncio.ensure_future(self.life.ended.wait()),
            ]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
            for error in await asyncio.gather(*waits, return_exceptions=True):
                if isinstance(error, Exception) and not isinstance(error, OSError):
                    raise error
        finally:
            self.shells.remove(shell)
        stopped = self.life.is_ending and self.life.ending.result()
        if self.life.is_ending:
            await self.life.ended.wait()
        return Reply({**shell.counts(), "stopped": stopped})
