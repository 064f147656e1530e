"""Keeping a scope in the job tree for each terminal or login that has jobs."""

import asyncio
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from cachetools import TTLCache

from governor.jobs.anchor import COMMAND as ANCHOR
from governor.jobs.spool import Spool, log
from governor.linux.helpers import Helper
from governor.linux.timer import Timer
from governor.shim import cgroup, login
from governor.systemd import homes, job_tree
from governor.systemd.homes import Home, Stays, Unit
from governor.systemd.job_tree import Scope

ANSWER_KEPT_S = 30.0  # also a refusal, so that systemd is not asked again for each job
IDLE_S = 15.0  # a scope outlasts the pauses within a build
MAX_SCOPES_PER_USER = 100  # each costs a process


@dataclass
class Kept:
    scope: Scope
    anchor: Helper | None  # if it is ours to start
    used_at: float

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


class Trees:
    def __init__(self, spool: Spool, shells: Callable[[], Iterable[int]]) -> None:
        """`shells` lists the pids of the governed shells, whose terminals keep their scopes."""
        self.spool = spool
        self.shells = shells
        self.kept: dict[str, Kept] = {}  # by home
        self.answers: TTLCache[str, Unit | str] = TTLCache(math.inf, ANSWER_KEPT_S)  # the same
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

    async def scope_for(self, pid: int, directory: str, may_ask_polkit: bool = False) -> Scope:
        """Return the scope for a job that starts in this cgroup, or raise `Stays`."""
        home, unit = await self.check(pid, directory)
        if may_ask_polkit and not unit.is_same_to_polkit:
            raise Stays("polkit would take them for part of another login")
        if not self._is_ready(home):
            async with self.turns[home.uid]:
                if not self._is_ready(home):
                    await self._start(home, unit)
        kept = self.kept[directory]
        kept.used_at = time.monotonic()
        self.tidy_later()
        if not self.is_anchored(home):  # now that the scope is there, a live anchor stays
            raise Stays("nothing would keep this login open for them")
        return kept.scope

    def is_anchored(self, home: Home) -> bool:
        """Whether a login whose anchor is not ours to start has one."""
        if not home.needs_attaching:
            return True
        held = login.hold(bytes(self.spool.path), os.fsencode(home.directory))
        if held is not None:
            os.close(held)
        return held is not None

    def _is_ready(self, home: Home) -> bool:
        kept = self.kept.get(home.directory)
        if not (kept and kept.scope.is_alive and kept.scope.home_id == job_tree.home_id(home)):
            return False
        return kept.anchor is None or kept.anchor.poll() is None

    async def _start(self, home: Home, unit: Unit) -> None:
        if isinstance(answer := self.answers.get(home.directory), str):  # it failed as we waited
            raise Stays(answer)
        self._retire(home.directory)
        if sum(k.scope.home.uid == home.uid for k in self.kept.values()) >= MAX_SCOPES_PER_USER:
            raise Stays(f"more than {MAX_SCOPES_PER_USER} terminals have jobs")
        try:
            self.kept[home.directory] = await asyncio.to_thread(self._make, home, unit)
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
        now, mount = time.monotonic(), cgroup.mount()
        with_shell = {os.fsdecode(cgroup.directory_of(pid, mount) or b"") for pid in self.shells()}
        for directory in self.kept.keys() - with_shell:
            kept = self.kept[directory]
            if kept.scope.has_jobs:
                kept.used_at = now
            if now - kept.used_at >= IDLE_S:
                self._retire(directory)
            else:
                self.tidy_later()

    def _retire(self, directory: str) -> None:
        if kept := self.kept.pop(directory, None):
            threading.Thread(target=kept.close, daemon=True).start()
