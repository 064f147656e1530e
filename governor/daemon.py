"""The daemon: makes the parts, wires them together, and starts and stops them in order."""

import asyncio
import gc
import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from governor.api.actions import Jobs
from governor.api.answer_files import AnswerFiles
from governor.api.backlogs import Backlogs
from governor.api.control import Control
from governor.api.inner_waits import InnerWaits
from governor.api.requests import Requests
from governor.api.runner_requests import RunnerRequests
from governor.api.runners import Runners
from governor.api.shim_requests import ShimRequests
from governor.api.workspace_requests import WorkspaceRequests
from governor.config import paths
from governor.core.settings import Settings
from governor.freezer import Freezer
from governor.gpus.watch import GpuWatch
from governor.jobs import recovery
from governor.jobs.guardian_link import GuardianLink
from governor.jobs.intake import Intake
from governor.jobs.job_processes import JobProcesses
from governor.jobs.patrol import Patrol
from governor.jobs.placement import Placements
from governor.jobs.registry import Registry
from governor.jobs.scheduler import Scheduler
from governor.jobs.sensors import Sensors
from governor.jobs.spool import Spool
from governor.jobs.tickets import Tickets
from governor.linux import proc
from governor.memory.enforcer import Enforcer
from governor.memory.estimates import Estimates
from governor.memory.estimates_file import EstimatesFile
from governor.memory.swapping import Swapping
from governor.priority.priorities import Priorities
from governor.report.calls import Calls
from governor.report.crowds import Crowds
from governor.report.dry_run import Commentary, DryEnforcer, DryFreezer, DrySpool, harmless
from governor.report.history import History
from governor.report.metrics import Metrics
from governor.report.notices import Notices
from governor.report.reports import Reports
from governor.report.usage import Usage
from governor.report.waits import Delays, WaitNotices
from governor.service import own_code, startup
from governor.service.configuration import Configuration
from governor.service.life import Life
from governor.service.upkeep import Upkeep
from governor.slurm.overflow import Overflow
from governor.systemd import systemd
from governor.systemd.mover import Mover
from governor.systemd.trees import Trees
from governor.workspaces.census import Census
from governor.workspaces.commands import Commands
from governor.workspaces.heavy import Heavy
from governor.workspaces.listing import Listing
from governor.workspaces.records import Records
from governor.workspaces.shells import Shells
from governor.workspaces.table import Workspaces
from governor.workspaces.watch import Watcher

FIRST_SHELL_S = 30.0  # the shell that has started us must have joined by then
RESTORED_PER_TURN = 100  # then the event loop answers the shims that are waiting


class Daemon:
    def __init__(
        self,
        spool: Spool,
        load: Callable[[], Settings],
        settings: Settings,
        dry_run: bool,
        for_shells: bool,
    ) -> None:
        """A daemon `for_shells` was started by `governor shell`, and ends with its workspaces."""
        self.spool, self.dry_run = spool, dry_run
        self.life = Life(for_shells)
        self.configuration = Configuration(self.life, load, settings, self._configure)

        # What we know of the machine, and what we keep.
        processes, placements, commands = JobProcesses(), Placements(), Commands()
        self.workspaces = workspaces = Workspaces(commands)
        self.records = records = Records(spool, workspaces)
        self.sensors = sensors = Sensors(processes, placements, commands)
        self.guardian = GuardianLink(spool, settings.grace, for_shells)
        history = History(spool.path)
        estimates = Estimates()
        self.estimates_file = EstimatesFile(estimates, paths.state_for(spool.path), spool.path)

        # A job's path, from its end: the registry, the policy, intake, and the ways in.
        freezer = (DryFreezer if dry_run else Freezer)(processes)
        self.registry = registry = Registry(spool, freezer, self.guardian)
        is_installed = paths.governs_logins(spool.path) and not for_shells
        self.shells = shells = Shells(registry, commands, is_installed, spool.path)
        self.notices = notices = Notices(shells.open)
        self.priorities = Priorities(spool, self.guardian, placements, processes)
        enforcer = (DryEnforcer if dry_run else Enforcer)(
            registry, sensors.jobs, estimates, notices
        )
        self.scheduler = scheduler = Scheduler(registry, sensors, estimates, enforcer)
        self.trees = Trees(spool, sensors.jobs.reread_cgroups)
        self.mover = Mover(spool, placements, self.trees, is_installed)
        self.intake = intake = Intake(
            spool, registry, scheduler, placements, self.mover, workspaces
        )
        self.overflow = Overflow(registry, history, lambda: self.configuration.settings.slurm)
        self.gpus = gpus = GpuWatch(spool, registry, scheduler, intake.job_around)
        self.shims = ShimRequests(registry, intake, self.overflow, shells, gpus)
        self.census = census = Census(records, shells, intake, registry)
        self.swapping = Swapping()
        self.watcher = Watcher(intake, shells, census.hear, for_shells)
        tickets = Tickets(scheduler)
        self.runners = runners = Runners(registry, tickets, scheduler, intake, dry_run)
        backlogs = Backlogs(runners)
        patrol = Patrol(registry, self.guardian, self._after_round)

        # What we tell, and the commands.
        self.reports = reports = Reports(registry, tickets, scheduler, backlogs)
        self.delays, inner_waits = Delays(registry, scheduler), InnerWaits()
        self.wait_notices = WaitNotices(shells, notices, reports.reason)
        self.usage = Usage(spool.path, registry, lambda job: scheduler.policy.queue.gpus.size(job))
        self.metrics = Metrics(
            reports.jobs,
            lambda: reports.figures() | gpus.figures(True, however_old=True),
            self.usage,
        )
        self.upkeep = Upkeep(self.life, spool, registry, history, reports.listing, self._listen)
        self.answer_files = AnswerFiles(spool.path, reports, history, self._status)
        listing, calls = (
            Listing(census, sensors.jobs, reports.reason),
            Calls(registry, reports.describe),
        )
        jobs = Jobs(registry, tickets)
        requests = Requests(
            self.life,
            registry,
            scheduler,
            reports,
            history,
            shells,
            self.configuration,
            self._status,
            self.mover,
            intake,
            gpus,
            inner_waits,
            WorkspaceRequests(listing, scheduler, self.trees, jobs),
            calls,
            jobs,
            RunnerRequests(runners, backlogs, self.metrics, self.usage),
            self.usage,
        )
        self.control = Control(requests.handle, lambda: self.configuration.settings.admin_group)

        registry.observers += [shells, self.priorities, scheduler, self.overflow, gpus, census]
        registry.observers += [
            patrol,
            inner_waits,
            self.usage,
            self.metrics,
            self.upkeep,
            workspaces,
            calls,
            Crowds(),
            runners,
        ]
        registry.observers += [Commentary(registry, scheduler)] if dry_run else []
        registry.before_end, registry.after_end = enforcer.conclude, self._after_end
        scheduler.after_sample = self._after_sample
        census.judge = Heavy(census, scheduler, notices).judge
        shells.before_closing, shells.after_change = census.catch_up, self._after_shells_change
        commands.after_change = workspaces.after_change = records.changed
        enforcer.holders.leftovers = listing.leftovers
        gpus.after_change = runners.after_change = self.metrics.changed
        runners.after_round = self._after_round

    # What follows each event, in order.

    def _configure(self) -> None:
        settings = self.configuration.settings
        self.guardian.set_grace(settings.grace)
        self.workspaces.configure(settings, self.sensors.jobs.placements.total_memory)
        self.trees.review()
        for part in (self.scheduler, self.mover, self.intake, self.priorities, self.metrics):
            part.configure(settings)
        self.runners.reconsider()
        self._review()

    def _review(self) -> None:
        self.watcher.adjust()
        self.overflow.reconsider()
        self.scheduler.decide()

    def _after_end(self) -> None:
        self.scheduler.decide()
        self._end_if_unused()

    def _after_sample(self) -> None:
        self.priorities.follow(self.scheduler.policy)
        self.sensors.background = self.priorities.survey.background
        self.swapping.follow(self.scheduler.latest)
        self.usage.follow(self.scheduler.latest.usage, self.scheduler.latest.now)
        self.census.sweep()

    def _after_round(self) -> None:
        self.upkeep.repair()
        self.scheduler.decide()
        self.delays.round()
        self.wait_notices.round()

    def _after_shells_change(self) -> None:
        self.watcher.adjust()
        self.trees.tidy_later()
        self._end_if_unused()

    def _status(self) -> dict[str, Any]:
        settings = self.configuration.settings
        return self.reports.figures() | {
            "spool": str(self.spool.path).encode(errors="backslashreplace").decode(),
            "dry_run": self.dry_run,
            "for_shells": self.life.is_for_shells,
            "terminals": bool(self.shells.logins),
            "guardian": self.guardian.process.pid,
            "watch": self.watcher.method,
            "pid": os.getpid(),
            "uid": os.geteuid(),
            "policy": settings.policy,
            "freeze_after": settings.freeze_after,
            "grace": settings.grace,
            "wrap": settings.wrap,
            "cpus": self.sensors.cpus,
        }

    def _listen(self, for_shims: socket.socket, for_control: socket.socket) -> None:
        self.mover.tell_shims()
        self.shims.listener.open(for_shims)
        self.control.listener.open(for_control)
        self.answer_files.open()
        self.records.changed()  # the spool may have been deleted

    def _end_if_unused(self) -> None:
        is_used = self.shells.open or self.shells.has_leftovers or self.registry.jobs
        if self.life.is_for_shells and self.life.ready.is_set() and not is_used:
            self.life.end(let_go=True)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self.life.end, False)
        loop.add_signal_handler(signal.SIGHUP, self.configuration.reload_soon)
        await self.guardian.wait_until_safe()  # the last one's stays until we sign the lock
        await self.estimates_file.load()
        self._configure()
        try:
            self.upkeep.open()
        except OSError as error:
            raise self.spool.unusable(error) from None
        await self._start()
        if self.life.is_for_shells:
            loop.call_later(FIRST_SHELL_S, self._end_if_unused)
        await self._stop(let_go=await self.life.ending)

    async def _start(self) -> None:
        jobs = await asyncio.to_thread(recovery.recover, self.spool)
        self.records.load(jobs)
        for count, job in enumerate(jobs, 1):
            with recovery.logging_errors(job.pid):
                self.intake.restore(job)
            if count % RESTORED_PER_TURN == 0:
                await asyncio.sleep(0)
        self.swapping.lift(self.registry.jobs.values())
        self.gpus.start()
        self.registry.is_open = True
        self._review()
        self.census.stir()  # an earlier daemon may have left heavy jobs
        await (self.watcher.connecting or asyncio.sleep(0))
        gc.freeze()  # what start-up has made is never garbage, so no collection need look at it
        gc.enable()
        own_code.lock()
        self.life.ready.set()
        systemd.notify("READY=1")
        systemd.feed_watchdog(asyncio.get_running_loop())

    async def _stop(self, let_go: bool) -> None:
        """Jobs that are not let go stay as they are, for a new daemon or the guardian."""
        self.registry.is_open = False
        self.watcher.adjust()
        is_our_spool = self.spool.is_intact()
        if is_our_spool:
            self.spool.remove_sockets()
        self.shims.listener.close()
        self.control.listener.close()
        self.answer_files.close()
        await asyncio.gather(*self.intake.moving.values(), return_exceptions=True)
        await self.gpus.close()
        self.records.close(is_our_spool)
        jobs = await self.registry.close()
        await asyncio.to_thread(recovery.forget_priorities, self.spool, self.priorities.close())
        self.guardian.set_lowered(set())
        if let_go or not jobs:
            recovery.release_all(self.spool, jobs)
            if is_our_spool:
                self.upkeep.write_listing(b"")
            self.guardian.dismiss()
        if is_our_spool:
            self.answer_files.write_own(queue=[])
            await self.upkeep.close()
        await self.estimates_file.close()
        await self.usage.file.close()
        await self.metrics.close()
        self.spool.unlock()
        self.life.ended.set()
        if self.control.tasks:
            await asyncio.wait(self.control.tasks, timeout=0.2)
        if not jobs:  # the last one may have been killed just now, and its shell has ended with it
            await self.notices.finish()


def serve(
    path: Path, load: Callable[[], Settings], dry_run: bool = False, for_shells: bool = False
) -> None:
    def load_settings() -> Settings:
        return harmless(load()) if dry_run else load()

    settings = load_settings()
    os.umask(0o022)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # a shell's thread starts us with some blocked
    spool = (DrySpool if dry_run else Spool)(path)
    is_service = paths.governs_logins(spool.path) and not (for_shells or dry_run)
    (startup.take_over if is_service else startup.take)(spool)
    startup.leave_job_cgroup(spool)
    spool.start_log()
    proc.shield_from_oom_killer()
    startup.raise_priority()
    if for_shells:
        startup.use_every_cpu()

    async def main() -> None:
        await Daemon(spool, load_settings, settings, dry_run, for_shells).run()

    asyncio.run(main())
