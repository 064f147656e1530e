"""Keeping a scope in the job tree for each terminal or login that has jobs."""

import asyncio
import os
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from governor.jobs.spool import ANCHOR_COMMAND, Spool, log
from governor.kernel import job_tree, origins
from governor.kernel.job_tree import Scope
from governor.kernel.origins import Origin, Stays, Unit
from governor.shim import files, login

ANSWER_KEPT_S = 30.0  # also a refusal, so that systemd is not asked again for each job
IDLE_S = 15.0  # a scope outlasts the pauses within a build
MAX_SCOPES_PER_USER = 100  # each costs a process


@dataclass
class Kept:
    scope: Scope
    anchor: "subprocess.Popen[bytes] | None"  # if it is ours to start
    used_at: float

    def close(self) -> None:
        """This call blocks until the anchor ends, which released processes can put off."""
        self.scope.close()
        if self.anchor:
            self.anchor.communicate()


def _start_anchor(origin: Origin) -> "subprocess.Popen[bytes]":
    """Put an anchor into a login, which only root may do from outside."""
    anchor = subprocess.Popen(
        [*ANCHOR_COMMAND, origin.directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={},
        start_new_session=True,
    )
    try:
        files.write(f"{origin.directory}/cgroup.procs", b"%d" % anchor.pid)
    except OSError:
        with anchor:
            anchor.kill()
        raise
    return anchor


class Trees:
    def __init__(self, spool: Spool, shells: Callable[[], Iterable[str | None]]) -> None:
        """`shells` lists the cgroups that have a governed shell, and so keep their scopes."""
        self.spool = spool
        self.shells = shells
        self.kept: dict[str, Kept] = {}  # by origin
        self.answers: dict[str, tuple[float, Unit | str]] = {}  # the same, with when it was given
        # A user can stall their own manager. That must cost the daemon only one of its threads.
        self.turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.timer: asyncio.TimerHandle | None = None

    async def check(self, pid: int, directory: str) -> tuple[Origin, Unit]:
        """Raise `Stays` unless a job may leave this cgroup for the tree."""
        origin = origins.of(pid, directory)
        if self._answer(origin) is None:
            async with self.turns[origin.uid]:
                if self._answer(origin) is None:
                    try:
                        self._remember(origin, await asyncio.to_thread(origins.ask_systemd, origin))
                    except Stays as reason:
                        self._remember(origin, str(reason))
        _, answer = self.answers[directory]
        if isinstance(answer, str):
            raise Stays(answer)
        origins.check_limits(origin, answer)
        return origin, answer

    def _answer(self, origin: Origin) -> Unit | str | None:
        given_at, answer = self.answers.get(origin.directory, (0.0, None))
        return answer if time.monotonic() - given_at < ANSWER_KEPT_S else None

    def _remember(self, origin: Origin, answer: Unit | str) -> None:
        now = time.monotonic()
        self.answers = {
            key: kept for key, kept in self.answers.items() if now - kept[0] < ANSWER_KEPT_S
        }
        self.answers[origin.directory] = now, answer

    async def scope_for(self, pid: int, directory: str) -> Scope:
        """Return the scope for a job that starts in this cgroup, or raise `Stays`."""
        origin, unit = await self.check(pid, directory)
        if not self._is_ready(origin):
            async with self.turns[origin.uid]:
                if not self._is_ready(origin):
                    await self._start(origin, unit)
        kept = self.kept[directory]
        kept.used_at = time.monotonic()
        self.tidy_later()
        if origin.needs_attaching:  # now that the scope is there, a live anchor stays
            if (held := login.hold(bytes(self.spool.path), os.fsencode(directory))) is None:
                raise Stays("nothing would keep this login open for them")
            os.close(held)
        return kept.scope

    def _is_ready(self, origin: Origin) -> bool:
        kept = self.kept.get(origin.directory)
        if not (
            kept and kept.scope.is_alive and kept.scope.origin_id == job_tree.origin_id(origin)
        ):
            return False
        return kept.anchor is None or kept.anchor.poll() is None

    async def _start(self, origin: Origin, unit: Unit) -> None:
        if isinstance(answer := self._answer(origin), str):  # it failed while we waited our turn
            raise Stays(answer)
        self._retire(origin.directory)
        if sum(k.scope.origin.uid == origin.uid for k in self.kept.values()) >= MAX_SCOPES_PER_USER:
            raise Stays(f"more than {MAX_SCOPES_PER_USER} terminals have jobs")
        try:
            self.kept[origin.directory] = await asyncio.to_thread(self._make, origin, unit)
        except OSError as error:
            raise self.failed(origin, error) from None

    def _make(self, origin: Origin, unit: Unit) -> Kept:
        kept = Kept(Scope(origin, unit), None, time.monotonic())
        if origin.manager is None:
            try:
                kept.anchor = _start_anchor(origin)
            except OSError:
                kept.scope.close()
                raise
        return kept

    def failed(self, origin: Origin, error: OSError) -> Stays:
        """Leave an origin's jobs where they are for a while."""
        reason = f"systemd has not taken them: {error.strerror or error}"
        log.warning("the jobs of %s stay there, as %s", origin.unit, reason)
        self._remember(origin, reason)
        return Stays(reason)

    def tidy_later(self) -> None:
        if self.timer is None and self.kept:
            self.timer = asyncio.get_running_loop().call_later(IDLE_S / 3, self._tidy)

    def _tidy(self) -> None:
        self.timer, now = None, time.monotonic()
        for directory in self.kept.keys() - set(self.shells()):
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
