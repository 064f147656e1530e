"""Keeping a scope in the job tree for each workspace that has jobs."""

import asyncio
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from cachetools import TTLCache

from governor.core.workspace import Kind, Workspace, weight_of
from governor.jobs.anchor import COMMAND as ANCHOR
from governor.jobs.spool import Spool, complain, log
from governor.linux import proc
from governor.linux.helpers import Helper
from governor.linux.timer import Timer
from governor.shim import login
from governor.systemd import homes, job_tree
from governor.systemd.homes import Home, Stays, Unit
from governor.systemd.job_tree import Portion, Scope

ANSWER_KEPT_S = 30.0  # also a refusal, so that systemd is not asked again for each job
IDLE_S = 15.0  # a scope outlasts the pauses within a build
MAX_SCOPES_PER_USER = 100  # each costs a process

Key = tuple[str, Workspace | None]  # a home's directory, and a workspace in it


def _portion(workspaces: tuple[Workspace, ...]) -> Portion:
    cpus = min(filter(None, (each.budget.cpus for each in workspaces)), default=None)
    return Portion(cpus, weight_of(workspaces))


@dataclass
class Kept:
    scope: Scope
    anchor: Helper | None  # if it is ours to start
    used_at: float
    workspaces: tuple[Workspace, ...] = ()  # the one that it is for, and those around that

    @property
    def portion(self) -> Portion:
        return _portion(self.workspaces)

    def close(self) -> None:
        """Give up the scope, and wait for the anchor. Released processes can keep it for long."""
        self.scope.close()
        if self.anchor:
            self.anchor.communicate()


def _start_anchor(home: Home) -> Helper:
    """Put an anchor into a login, which only root may do from outside."""
    anchor = job_tree.start_helper([*ANCHOR, home.directory])
    try:
        job_tree.move(home.directory, anchor.pid)
    except OSError:
        with anchor:
            anchor.kill()
        raise
    return anchor


def _is_shell(workspace: Workspace | None, is_open: bool) -> bool:
    if workspace is None or workspace.kind is not Kind.SHELL:
        return False
    return bool(proc.find(workspace.leader, workspace.start)) == is_open


class Trees:
    def __init__(self, spool: Spool, after_change: Callable[[], None]) -> None:
        """`after_change` is called when a scope has been given another quota."""
        self.spool = spool
        self.after_change = after_change
        self.kept: dict[Key, Kept] = {}
        self.answers: TTLCache[str, Unit | str] = TTLCache(math.inf, ANSWER_KEPT_S)  # by home
        # A user can stall their own manager. That must cost the daemon only one of its threads.
        self.turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.timer = Timer(self._tidy)

    async def check(self, pid: int, directory: str) -> tuple[Home, Unit]:
        """Raise `Stays` unless a job may leave this cgroup for the tree."""
        home = homes.of(pid, directory)
        answer = self.answers.get(directory) or await self._ask(home)
        if isinstance(answer, str):
            raise Stays(answer)
        homes.check_limits(home, answer)
        return home, answer

    async def _ask(self, home: Home) -> Unit | str:
        async with self.turns[home.uid]:
            try:
                known = self.answers.get(home.directory)
                answer = known or await asyncio.to_thread(homes.ask_systemd, home)
            except Stays as reason:
                answer = str(reason)
            return self.answers.setdefault(home.directory, answer)

    async def scope_for(
        self,
        pid: int,
        directory: str,
        workspaces: tuple[Workspace, ...],
        may_ask_polkit: bool = False,
    ) -> Scope:
        """Return the scope for a job that starts in this cgroup, or raise `Stays`."""
        home, unit = await self.check(pid, directory)
        if may_ask_polkit and not unit.is_same_to_polkit:
            raise Stays("polkit would take them for part of another login")
        if workspaces[0].kind is Kind.SESSION and _portion(workspaces) == Portion():
            workspaces = ()  # a program may start any number of sessions, so they share a scope
        key = directory, next(iter(workspaces), None)
        if not self._is_ready(home, key):
            async with self.turns[home.uid]:
                if not (self._is_ready(home, key) or self._reuse(home, key)):
                    await self._start(home, unit, key)
        kept = self.kept[key]
        kept.used_at, kept.workspaces = time.monotonic(), workspaces
        await self._apportion(kept)
        self.tidy_later()
        if not self.is_anchored(home):  # now that the scope is there, a live anchor stays
            raise Stays("nothing would keep this login open for them")
        return kept.scope

    def review(self) -> Awaitable[object]:
        """Pass changed budgets and weights on to the kernel. Nobody need wait for that."""
        self.reviewing = asyncio.gather(*map(self._apportion, self.kept.values()))
        return self.reviewing

    async def _apportion(self, kept: Kept) -> None:
        if kept.portion == kept.scope.portion:
            return
        async with self.turns[kept.scope.home.uid]:
            try:
                if kept.portion != kept.scope.portion:
                    await asyncio.to_thread(kept.scope.apportion, kept.portion)
            except OSError as error:
                complain(f"systemd has not set a workspace's CPUs: {error.strerror or error}")
        self.after_change()

    def is_anchored(self, home: Home) -> bool:
        """Whether a login whose anchor is not ours to start has one."""
        if not home.needs_attaching:
            return True
        held = login.hold(bytes(self.spool.path), os.fsencode(home.directory))
        if held is not None:
            os.close(held)
        return held is not None

    def _is_ready(self, home: Home, key: Key) -> bool:
        kept = self.kept.get(key)
        if not (kept and kept.scope.is_alive and kept.scope.home_id == job_tree.home_id(home)):
            return False
        return kept.anchor is None or kept.anchor.poll() is None

    def _reuse(self, home: Home, key: Key) -> bool:
        """Take the scope of an earlier `governor shell`, so that a loop of those needs only one."""
        for other, kept in self.kept.items():
            if (
                other[0] == key[0]
                and _is_shell(other[1], is_open=False)
                and self._is_ready(home, other)
                and not kept.scope.has_jobs
            ):
                self._retire(key)
                self.kept[key] = self.kept.pop(other)
                return True
        return False

    async def _start(self, home: Home, unit: Unit, key: Key) -> None:
        if isinstance(answer := self.answers.get(home.directory), str):  # it failed as we waited
            raise Stays(answer)
        self._retire(key)
        if sum(k.scope.home.uid == home.uid for k in self.kept.values()) >= MAX_SCOPES_PER_USER:
            raise Stays(f"more than {MAX_SCOPES_PER_USER} workspaces have jobs")
        try:
            self.kept[key] = await asyncio.to_thread(self._make, home, unit)
        except OSError as error:
            raise self.failed(home, error) from None

    def _make(self, home: Home, unit: Unit) -> Kept:
        kept = Kept(Scope(home, unit), None, time.monotonic())
        if home.manager is None:
            try:
                kept.anchor = _start_anchor(home)
            except OSError:
                kept.scope.close()
                raise
        return kept

    def failed(self, home: Home, error: OSError) -> Stays:
        """Leave a home's jobs where they are for a while."""
        reason = f"systemd has not taken them: {error.strerror or error}"
        log.warning("the jobs of %s stay there, as %s", home.unit, reason)
        self.answers[home.directory] = reason
        return Stays(reason)

    def tidy_later(self) -> None:
        if self.kept:
            self.timer.within(IDLE_S / 3)

    def _tidy(self) -> None:
        now = time.monotonic()
        for key in [key for key in self.kept if not _is_shell(key[1], is_open=True)]:
            kept = self.kept[key]
            if kept.scope.has_jobs:
                kept.used_at = now
            if now - kept.used_at >= IDLE_S:
                self._retire(key)
            else:
                self.tidy_later()

    def _retire(self, key: Key) -> None:
        if kept := self.kept.pop(key, None):
            threading.Thread(target=kept.close, daemon=True).start()
