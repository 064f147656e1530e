"""Giving a job its cgroup: in the job tree if it may go there, and else below the one it is in."""

import asyncio
import os
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from governor.core import roles
from governor.core.job import Job
from governor.core.settings import Settings
from governor.core.workspace import Workspace
from governor.jobs import anchor, job_cgroups
from governor.jobs.placement import Placements
from governor.jobs.spool import Spool
from governor.linux import proc
from governor.shim import cgroup, locate
from governor.systemd import homes, job_tree, systemd
from governor.systemd.homes import Home, Stays
from governor.systemd.trees import Trees

EQUAL_TO_LOGIN = (
    "without root, this login's other programs only rank equal to all jobs together; "
    "a root daemon puts them first"
)
NO_ANCHOR = (
    "a program that is caught in this login gets only signals; "
    "log in again if you have just installed governor, or keep a `governor shell` open"
)
ONLY_BUILD_STEPS = (
    "only compilers, linkers and batch jobs leave this login for the job tree, "
    "as polkit would send other jobs' password prompts to your desktop or first login"
)


class Outlook(NamedTuple):
    """What a job would get if it started beside some process."""

    freezer: str
    priority: str
    notes: list[str]


class Mover:
    def __init__(
        self, spool: Spool, placements: Placements, trees: Trees, is_installed: bool
    ) -> None:
        self._is_installed = is_installed
        self._spool = spool
        self._placements = placements
        self._trees = trees
        self._prefix = job_cgroups.prefix(spool.path)
        self._mount = cgroup.mount()
        self._has_systemd = homes.is_possible()
        self._freezer, self._watches, self._uses_cgroups = "signal", False, False

    def configure(self, settings: Settings) -> None:
        self._freezer, self._watches = settings.freezer, bool(settings.watch)
        self._uses_cgroups = settings.freezer != "signal" and self._mount is not None
        self.tell_shims()

    def tell_shims(self) -> None:
        needs_anchors = self._uses_cgroups and self._has_systemd and os.geteuid() > 0
        with suppress(OSError):
            self._spool.mark(locate.NO_CGROUPS, [])
            self._spool.mark(locate.ANCHOR_COMMAND, anchor.COMMAND if needs_anchors else None)
            if self._is_installed:
                self._spool.mark(locate.INSTALLED, [])

    def directory_of(self, pid: int) -> str | None:
        """Return a process's cgroup, if it is one that we can use."""
        directory = cgroup.directory_of(pid, self._mount) if self._uses_cgroups else None
        return (
            os.fsdecode(directory) if directory and os.fsdecode(directory).isprintable() else None
        )

    def _below(self, directory: str, job: Job) -> str:
        """A frozen ancestor would override a thaw, so an inner job goes beside the outer one."""
        parent, name = os.path.split(directory)
        above = parent if name.startswith(self._prefix) else directory
        return f"{above}/{self._prefix}{job.pid}-{job.start}"

    def _is_job_in_tree(self, directory: str) -> bool:
        parent, name = os.path.split(directory)
        return name.startswith(self._prefix) and job_tree.SCOPE.fullmatch(parent) is not None

    def _would_hide_from_oomd(self) -> bool:
        """Whether a job's cgroup inside its terminal's scope would hide that from systemd-oomd.

        It skips a scope that has a child with no memory controller, and kills the editor instead.
        """
        return self._freezer == "auto" and systemd.is_oomd_running()

    async def move(self, job: Job, current: str, only: Collection[int] | None) -> str | None:
        """Return the job's new cgroup. Given `only`, its other descendants stay where they are."""
        if not self._is_job_in_tree(current):
            if self._has_systemd:
                with suppress(Stays, OSError):
                    return await self._move_to_tree(job, current, only)
            if self._would_hide_from_oomd():
                return None
        directory = self._below(current, job)
        has_our_view = proc.link(job.pid, "ns/mnt") == proc.link(os.getpid(), "ns/mnt")
        with suppress(OSError):
            # A process moves itself in 0.2 ms. To move another, the kernel takes about 10.
            if job.joins and job.uid == os.geteuid() and has_our_view:
                os.mkdir(directory, 0o755)
            else:
                await asyncio.to_thread(job_cgroups.move_in, job, current, directory, only)
            return directory
        return None

    async def _move_to_tree(self, job: Job, current: str, only: Collection[int] | None) -> str:
        may_ask_polkit = job.role not in (roles.BATCH, roles.BUILD_STEP)
        scope = await self._trees.scope_for(job.pid, current, job.workspaces, may_ask_polkit)
        directory = self._below(scope.directory, job)
        try:
            await asyncio.to_thread(job_cgroups.move_in, job, current, directory, only, scope.take)
        except OSError as error:
            if job_cgroups.is_in(job, current) and proc.may_signal(os.geteuid(), job.pid):
                self._trees.failed(scope.home, error)
            raise
        return directory

    async def prepare(self, pid: int, workspaces: tuple[Workspace, ...]) -> None:
        """Start the scope for a shell's jobs, so that the first of them need not wait for it."""
        if workspaces and self._has_systemd and (directory := self.directory_of(pid)):
            with suppress(Stays, OSError):
                await self._trees.scope_for(pid, directory, workspaces)

    async def outlook(self, pid: int) -> Outlook:
        group = self._placements.cpu_group(pid)
        priority = group.mechanism if group else "nice"
        directory = self.directory_of(pid)
        if directory is None:
            notes = [] if self._mount else ["no cgroup v2, so jobs are governed by signals"]
            return Outlook("signal", priority, notes if self._freezer != "signal" else [])
        if self._is_job_in_tree(directory):
            return Outlook("cgroup", priority, [])
        notes = []
        if self._has_systemd:
            try:
                home, unit = await self._trees.check(pid, directory)
                outlook = _in_tree(home, priority)
                if (self._watches or self._is_installed) and not self._trees.is_anchored(home):
                    outlook.notes.append(NO_ANCHOR)
                if not unit.is_same_to_polkit:
                    outlook.notes.append(ONLY_BUILD_STEPS)
                return outlook
            except Stays as reason:
                notes.append(f"jobs from here stay in their cgroup, as {reason}")
        if self._would_hide_from_oomd():
            notes.append(
                "systemd-oomd needs that to have no child, so they are governed by signals"
            )
            return Outlook("signal", priority, notes)
        may_write = os.access(f"{directory}/cgroup.procs", os.W_OK)
        return Outlook("cgroup" if may_write else "signal", priority, notes)


def _in_tree(home: Home, priority_outside: str) -> Outlook:
    if home.has_cpu_controller:
        return Outlook("cgroup", "cgroup", [EQUAL_TO_LOGIN] if home.needs_attaching else [])
    # Root's tree for a login would have the controller if the login had it.
    note = "systemd does not delegate the cpu controller here; it does from version 252"
    return Outlook("cgroup", priority_outside, [note])
