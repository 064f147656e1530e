"""The daemon: starts the parts, wires them together, and stops them. It decides nothing."""

import asyncio
import dataclasses
import gc
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from governor.config import paths
from governor.core.errors import Problem
from governor.core.estimates import Estimates
from governor.core.job import Job
from governor.core.policy.adaptive import Adaptive
from governor.core.settings import Settings
from governor.jobs import guardian_link, recovery
from governor.jobs.api import Reply, Request
from governor.jobs.estimates_file import EstimatesFile
from governor.jobs.guardian_link import GuardianLink
from governor.jobs.history import History
from governor.jobs.patrol import Patrol
from governor.jobs.registry import Registry
from governor.jobs.spool import Spool, log, replace
from governor.kernel import proc, systemd
from governor.kernel.job_processes import JobProcesses
from governor.kernel.placement import Placements
from governor.kernel.sensors import Sensors
from governor.kernel.survey import Survey
from governor.server import control, reports, startup
from governor.server.heavy import HeavyFinder
from governor.server.intake import Intake
from governor.server.life import Life
from governor.server.listener import Peer
from governor.server.metrics import Metrics
from governor.server.mover import Mover
from governor.server.overflow import Overflow
from governor.server.priorities import Priorities
from governor.server.requests import Hooks, Requests
from governor.server.scheduler import Scheduler
from governor.server.shells import Shells
from governor.server.shim_requests import ShimRequests
from governor.server.trees import Trees
from governor.server.watch import Watcher

PUBLISH_AFTER_S = 1.0
SAVE_AFTER_S = 5.0
FIRST_SHELL_S = 30.0
RESTORED_PER_TURN = 100


class Daemon:
    def __init__(
        self,
        spool: Spool,
        load_settings: Callable[[], Settings],
        settings: Settings,
        dry_run: bool,
        for_shells: bool,
    ) -> None:
        self.spool = spool
        self.load_settings = load_settings
        self.settings = settings
        self.for_shells = for_shells  # started by `governor shell`, and ends after the last one
        self.loop = asyncio.get_running_loop()
        self.life = Life()
        self.publish_due = False
        self.saving: asyncio.Task[None] | None = None

        self.processes = JobProcesses()
        placements = Placements()
        self.sensors = Sensors(self.processes, placements)
        self.guardian = GuardianLink(spool, settings.grace, for_shells)
        self.history = History(spool.path)
        self.estimates = Estimates()
        self.estimates_file = EstimatesFile(paths.state_for(spool.path), spool.path)
        self.priorities = Priorities(spool, self.guardian, placements)

        # A job's path, from its end: registry, policy, intake, and the two ways in.
        self.registry = Registry(spool, self.processes, self.guardian, dry_run)
        # This counts an exit before the policy starts the next job.
        self.shells = Shells(self.registry, paths.governs_logins(spool.path), spool.path)
        self.registry.on_change.append(self.priorities.add)
        self.scheduler = Scheduler(self.registry, self.sensors, self.estimates)
        self.trees = Trees(spool, self._cgroups_of_shells)
        self.mover = Mover(spool, placements, self.trees)
        self.intake = Intake(spool, self.registry, self.scheduler, placements, self.mover)
        self.overflow = Overflow(self.registry, self.history, lambda: self.settings.slurm)
        self.shims = ShimRequests(spool, self.registry, self.intake, self.overflow, self.shells)
        self.heavy = HeavyFinder(self.intake, self.shells, self.registry)
        self.watcher = Watcher(self.intake, self.shells, self.heavy.stir, for_shells)

        self.patrol = Patrol(self.registry, self.processes, self.guardian)
        self.reports = reports.Reports(self.registry, self.scheduler)
        self.metrics = Metrics(self.registry, self.reports.figures)
        self.requests = Requests(
            self.life,
            self.registry,
            self.scheduler,
            self.reports,
            self.history,
            self.shells,
            Hooks(self._status, self._set, self._reload),
        )
        self.control = control.Control(self._handle, lambda: self.settings.admin_group)
        self.shells.on_change += [self.watcher.adjust, self.trees.tidy_later, self._end_if_unused]
        self.patrol.on_round += [self._repair_spool, self.scheduler.decide, self._tell_of_waits]
        self.scheduler.on_sample.append(self._sampled)
        self.priorities.on_survey.append(self._surveyed)
        self.registry.on_change.append(self._changed)
        self.registry.on_end += [self.priorities.remove, self.history.add, self._changed]

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.add_signal_handler(number, self.life.end, False)
        self.loop.add_signal_handler(signal.SIGHUP, self._hung_up)
        await self.guardian.wait_until_safe()  # the last one's stays until we sign the lock
        await asyncio.to_thread(self.estimates_file.load, self.estimates)
        self._configure(self.settings)
        try:
            self._open()
        except OSError as error:
            raise self.spool.unusable(error) from None
        await self._recover()
        if self.for_shells:
            self.loop.call_later(FIRST_SHELL_S, self._end_if_unused)
        await self._close(let_go=await self.life.ending)

    def _open(self) -> None:
        self.spool.sign_lock()
        self.spool.save_rescue_command(guardian_link.COMMAND)
        self.mover.tell_shims()
        for_shims, for_control = self.spool.listen()
        self.shims.listen(for_shims)
        self.control.listen(for_control)
        replace(self.spool.path / "list", b"", 0o644)

    async def _recover(self) -> None:
        for count, job in enumerate(await asyncio.to_thread(recovery.recover, self.spool), 1):
            with recovery.logging_errors(job.pid):
                self.registry.restore(job)
            if count % RESTORED_PER_TURN == 0:
                await asyncio.sleep(0)
        self.shims.recovering = self.scheduler.paused = False
        self.scheduler.decide()
        self.overflow.start()
        self.heavy.active = True
        await self.watcher.start()
        gc.freeze()  # what start-up has made is never garbage, so no collection need look at it
        self.life.ready.set()
        systemd.notify("READY=1")
        systemd.feed_watchdog(self.loop)

    async def _close(self, let_go: bool) -> None:
        """Stop. Jobs that are not let go stay as they are, for a new daemon or the guardian."""
        self.scheduler.paused = True
        self.heavy.active = False
        self.watcher.stop()
        self.overflow.stop()
        ours = self.spool.is_intact()
        if ours:
            self.spool.remove_sockets()
        self.shims.listener.close()
        self.control.listener.close()
        await asyncio.gather(*self.intake.moving.values(), return_exceptions=True)
        jobs = await self.registry.close()
        await asyncio.to_thread(recovery.forget_priorities, self.spool, self.priorities.close())
        self.guardian.set_lowered(set())
        if let_go or not jobs:
            recovery.release_all(self.spool, jobs)
            if ours:
                recovery.sweep(self.spool)
                with suppress(OSError):
                    replace(self.spool.path / "list", b"", 0o644)
            self.guardian.dismiss()
        if ours:
            self.history.flush()
        if self.saving:
            self.saving.cancel()
        await self._save_estimates(after=0)
        await self.metrics.close()
        self.spool.unlock()
        self.life.ended.set()
        if self.control.tasks:
            await asyncio.wait(self.control.tasks, timeout=0.2)

    def _end_if_unused(self) -> None:
        if self.for_shells and not self.shells.open and not self.registry.jobs:
            self.life.end(let_go=True)

    # The spool

    def _changed(self, job: Job) -> None:
        if not self.publish_due:
            self.publish_due = True
            self.loop.call_later(PUBLISH_AFTER_S, self._publish)
        if self.for_shells and self.life.ready.is_set():
            self._end_if_unused()

    def _publish(self) -> None:
        self.publish_due = False
        self._repair_spool()
        if not self.life.is_ending:
            self.history.flush()
            if self.saving is None or self.saving.done():
                self.saving = asyncio.create_task(self._save_estimates(SAVE_AFTER_S))
            with suppress(OSError):
                replace(self.spool.path / "list", self.reports.listing(), 0o644)

    def _repair_spool(self) -> None:
        """Make a deleted spool again, or nobody could reach the daemon or recover its jobs."""
        if self.life.is_ending or self.spool.is_intact():
            return
        try:
            if not self.spool.path.parent.exists():
                raise Problem("the directory above it is gone too")
            self.spool.create()
            self.spool.unlock()
            if not self.spool.lock():
                raise Problem("another daemon has it")
            self.spool.start_log()
            self.shims.listener.close()
            self.control.listener.close()
            self._open()
        except (OSError, Problem) as error:
            log.error("the spool was deleted, and cannot be made again: %s; all jobs run", error)
            self.life.end(let_go=True)
            return
        log.warning("the spool was deleted, and has been made again")
        for job in self.registry.jobs.values():
            self.registry.record(job)

    # Settings

    def _configure(self, settings: Settings) -> None:
        self.settings = settings
        self.guardian.set_grace(settings.grace)
        self.scheduler.configure(settings)
        self.mover.configure("signal" if self.registry.dry_run else settings.freezer)
        self.intake.configure(settings)
        is_adaptive = settings.policy == "adaptive" and not self.registry.dry_run
        self.priorities.enabled = settings.low_priority and is_adaptive
        self.shims.always_notify = settings.policy == "classic"
        self.watcher.configure(settings)
        self.metrics.configure(settings.metrics_file)
        self.overflow.reconsider()

    def _set(self, changes: dict[str, Any]) -> None:
        self._configure(dataclasses.replace(self.settings, **changes))

    async def _reload(self) -> None:
        try:
            # In a thread: the file may be on NFS, and names are looked up.
            settings = await asyncio.to_thread(self.load_settings)
        except Problem as problem:
            raise Problem(f"{problem}; the old settings stay") from None
        if not self.life.is_ending:
            self._configure(settings)
            self.scheduler.decide()

    def _hung_up(self) -> None:
        async def reload() -> None:
            await self.life.ready.wait()
            try:
                await self._reload()
            except Problem as problem:
                log.error("%s", problem)

        self.reloading = asyncio.create_task(reload())

    # Estimates and priorities

    async def _save_estimates(self, after: float) -> None:
        await asyncio.sleep(after)
        if self.estimates.changed:
            stored = self.estimates_file.snapshot(self.estimates)
            await asyncio.to_thread(self.estimates_file.save, stored)

    def _sampled(self) -> None:
        policy = self.scheduler.policy
        self.priorities.follow(policy if isinstance(policy, Adaptive) else None)

    def _surveyed(self, survey: Survey) -> None:
        self.sensors.background = survey.background

    def _cgroups_of_shells(self) -> list[str | None]:
        return [self.mover.directory_of(int(pid)) for pid in self.shells.open]

    async def _handle(self, request: Request, peer: Peer, viewer: int | None) -> Reply:
        if request.operation == "shell":
            await self.mover.prepare(peer.pid)
        reply = await self.requests.handle(request, peer, viewer)
        if request.operation == "status":
            freezer, priority, notes = await self.mover.outlook(peer.pid)
            reply.result["freezer"] = freezer
            reply.result["priority"] = priority if self.priorities.enabled else "off"
            reply.result["notes"] += notes
        return reply

    def _status(self, peer: Peer) -> dict[str, Any]:
        return self.reports.figures() | {
            "pid": os.getpid(),
            "uid": os.geteuid(),
            "spool": str(self.spool.path).encode(errors="backslashreplace").decode(),
            "policy": self.settings.policy,
            "freeze_after": self.settings.freeze_after,
            "grace": self.settings.grace,
            "cpus": self.sensors.cpus,
            "guardian": self.guardian.pid,
            "dry_run": self.registry.dry_run,
            "for_shells": self.for_shells,
            "wrap": self.settings.wrap,
            "watch": self.watcher.method,
            "notes": self.sensors.missing(),
        }

    def _tell_of_waits(self) -> None:
        self.shells.tell_of_waits(self.reports.reason)


def serve(
    path: Path,
    load_settings: Callable[[], Settings],
    dry_run: bool = False,
    for_shells: bool = False,
) -> None:
    settings = load_settings()
    os.umask(0o022)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # a shell's thread starts us with some blocked
    spool = startup.take_spool(path)
    startup.leave_job_cgroup(spool)
    spool.start_log()
    proc.shield_from_oom_killer()
    startup.raise_priority()
    if for_shells:
        startup.use_every_cpu()

    async def main() -> None:
        await Daemon(spool, load_settings, settings, dry_run, for_shells).run()

    asyncio.run(main())
