"""The daemon: starts the parts, wires them together, and stops them. It decides nothing."""

import asyncio
import dataclasses
import gc
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from governor import commands, control, recovery, status, systemd, views
from governor.api import Reply, Request
from governor.errors import Problem
from governor.history import History
from governor.intake import Intake
from governor.job import Job
from governor.metrics import Metrics
from governor.newjob import JobMaker
from governor.overflow import Overflow
from governor.patrol import Patrol
from governor.peers import Peer
from governor.policy import Classic
from governor.registry import Registry
from governor.scheduler import Scheduler
from governor.settings import Settings
from governor.shells import Shell, Shells
from governor.spool import Spool, log, replace
from governor.watch import Watcher

PUBLISH_AFTER_S = 1.0
FIRST_SHELL_S = 30.0
ADOPTED_PER_TURN = 100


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
        self.for_shells = for_shells  # started by `governor shell`, and ends after the last one
        self.loop = asyncio.get_running_loop()
        self.ending: asyncio.Future[bool] = self.loop.create_future()  # whether to let jobs go
        self.ready = asyncio.Event()
        self.ended = asyncio.Event()
        self.publish_due = False

        self.registry = Registry(spool, Classic(settings.limits(1)), settings.grace, dry_run)
        self.shells = Shells(self.registry)
        self.scheduler = Scheduler(self.registry, settings)
        self.maker = JobMaker(self.registry, settings)
        self.history = History(self.registry)
        self.overflow = Overflow(self.registry, self.history, lambda: self.settings.slurm)
        self.intake = Intake(self.maker, self.overflow, self.scheduler.decide)
        self.patrol = Patrol(self.registry, self._patrolled)
        self.watcher = Watcher(self.maker, self.shells, self.scheduler.decide, for_shells)
        self.metrics = Metrics(self.registry, self._status)
        self.control = control.Control(self._handle, lambda: self.settings.admin_group)
        self.registry.on_change.append(self._changed)
        self.registry.on_end.append(self._changed)

    @property
    def settings(self) -> Settings:
        return self.scheduler.settings

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.add_signal_handler(number, self.end, False)
        self.loop.add_signal_handler(signal.SIGHUP, self._hung_up)
        try:
            self._open()
        except OSError as error:
            raise self.spool.unusable(error) from None
        await self._recover()
        if self.for_shells:
            self.loop.call_later(FIRST_SHELL_S, self._end_if_unused)
        await self._close(let_go=await self.ending)

    def _open(self) -> None:
        self.spool.sign_lock()
        self.spool.allow_cgroups(self.maker.uses_cgroups)
        for_shims, for_control = self.spool.listen()
        self.intake.listen(for_shims)
        self.control.listen(for_control)
        replace(self.spool.path / "list", b"", 0o644)

    async def _recover(self) -> None:
        for count, job in enumerate(await asyncio.to_thread(recovery.recover, self.spool), 1):
            with recovery.carrying_on(job.pid):
                self.registry.adopt(job)
            if count % ADOPTED_PER_TURN == 0:
                await asyncio.sleep(0)
        self.intake.recovering = self.scheduler.paused = False
        self.scheduler.decide()
        self.overflow.reconsider()
        await self.watcher.start()
        self.metrics.configure(self.settings.metrics_file)
        gc.freeze()  # what start-up has made is never garbage, so no collection need look at it
        self.ready.set()
        systemd.notify("READY=1")
        systemd.feed_watchdog(self.loop)

    def end(self, let_go: bool) -> None:
        if not self.ending.done():
            self.ending.set_result(let_go)

    async def _close(self, let_go: bool) -> None:
        """Unless they are let go, the jobs stay as they are: for a new daemon, or the guardian."""
        self.scheduler.paused = True
        self.watcher.stop()
        self.overflow.stop()
        ours = self.spool.is_intact()
        if ours:
            self.spool.remove_sockets()
        self.intake.door.close()
        self.control.door.close()
        await asyncio.gather(
            *self.intake.tasks,
            *self.watcher.tasks.values(),
            *self.registry.cleanups,
            return_exceptions=True,
        )
        jobs = self.registry.close()
        if let_go or not jobs:
            recovery.release_all(self.spool, jobs)
            if ours:
                recovery.sweep(self.spool)
                with suppress(OSError):
                    replace(self.spool.path / "list", b"", 0o644)
            self.registry.lifeline.dismiss()
        if ours:
            self.scheduler.save_peaks()
            self.history.flush()
        await self.metrics.close()
        self.spool.unlock()
        self.ended.set()
        if self.control.tasks:
            await asyncio.wait(self.control.tasks, timeout=0.2)

    def _end_if_unused(self) -> None:
        if self.for_shells and not self.shells.open and not self.registry.jobs:
            self.end(let_go=True)

    # The spool

    def _changed(self, job: Job) -> None:
        if not self.publish_due:
            self.publish_due = True
            self.loop.call_later(PUBLISH_AFTER_S, self._publish)
        if self.for_shells and self.ready.is_set():
            self._end_if_unused()

    def _publish(self) -> None:
        self.publish_due = False
        self._mend_spool()
        if not self.ending.done():
            self.history.flush()
            with suppress(OSError):
                replace(self.spool.path / "list", views.listing(self.registry), 0o644)

    def _patrolled(self) -> None:
        self._mend_spool()
        self.scheduler.decide()

    def _mend_spool(self) -> None:
        """With its spool deleted nobody could reach the daemon, or recover its jobs."""
        if self.ending.done() or self.spool.is_intact():
            return
        try:
            if not self.spool.path.parent.exists():
                raise Problem("the folder above it is gone too")
            self.spool.create()
            self.spool.unlock()
            if not self.spool.lock():
                raise Problem("another daemon has it")
            self.spool.start_log()
            self.intake.door.close()
            self.control.door.close()
            self._open()
        except (OSError, Problem) as error:
            log.error("the spool was deleted, and cannot be made again: %s; all jobs run", error)
            self.end(let_go=True)
            return
        log.warning("the spool was deleted, and has been made again")
        for job in self.registry.jobs.values():
            self.registry.record(job)

    # Settings

    def _configure(self, settings: Settings) -> None:
        self.maker.settings = settings
        with suppress(OSError):
            self.spool.allow_cgroups(self.maker.uses_cgroups)
        lifeline = self.registry.lifeline
        lifeline.pulse.grace = settings.grace
        lifeline.beat(lifeline.pulse.armed)
        self.scheduler.configure(settings)
        self.watcher.adjust()
        self.metrics.configure(settings.metrics_file)
        self.overflow.reconsider()

    def _hung_up(self) -> None:
        try:
            self._configure(self.load_settings())
        except Problem as problem:
            log.error("%s; the old settings stay", problem)
        self.scheduler.decide()

    # Commands

    async def _handle(self, request: Request, peer: Peer, viewer: int | None) -> Reply:
        await self.ready.wait()
        if self.ending.done():
            raise Problem("the daemon is stopping; start a new one")
        match request.operation:
            case "status":
                return Reply(self._status())
            case "queue":
                return Reply(views.queue(self.registry, viewer))
            case "history":
                return Reply([views.censored(entry, viewer) for entry in self.history.entries])
            case "shell":
                return await self._keep_shell(request, peer)
            case "stop":
                count = len(self.registry.jobs)
                self.end(let_go=True)
                await self.ended.wait()
                return Reply(count)
            case "set":
                changes = {
                    "limit": request.limit,
                    "max_time": request.max_time,
                    "interval": request.interval,
                }
                given: dict[str, Any] = {
                    key: value for key, value in changes.items() if value is not None
                }
                self._configure(dataclasses.replace(self.settings, **given))
            case "reload":
                try:
                    self._configure(self.load_settings())
                except Problem as problem:
                    raise Problem(f"{problem}; the old settings stay") from None
            case operation:
                self.loop.call_soon(self.scheduler.decide)
                return await commands.BY_OPERATION[operation](self.registry, request, viewer)
        self.scheduler.decide()
        return Reply()

    def _status(self) -> dict[str, Any]:
        return status.report(self.scheduler, self.maker, self.watcher.method, self.for_shells)

    async def _keep_shell(self, request: Request, peer: Peer) -> Reply:
        """A shell keeps its connection open, and half closes it to ask for its tally."""
        shell = Shell(peer.pid, peer.uid, frozenset(request.names))
        self.shells.add(shell)
        self.watcher.adjust()
        try:
            await control.send(peer, Reply(self._status()))
            waits = [
                asyncio.ensure_future(self.loop.sock_recv(peer.connection, 1)),
                asyncio.ensure_future(self.ended.wait()),
            ]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
            await asyncio.gather(*waits, return_exceptions=True)
        finally:
            self.shells.remove(shell)
            self.watcher.adjust()
        self._end_if_unused()
        stopped = self.ending.done() and self.ending.result()
        if self.ending.done():
            await self.ended.wait()
        return Reply({**shell.tally(), "stopped": stopped})
