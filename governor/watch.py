"""Making jobs of programs that went round the shims: those in `watch`, and a shell's compilers."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache

import psutil

from governor import cgroup, execs, freezer, lineage, proc, program, protocol, shims, users
from governor.job import Job, State
from governor.newjob import JobMaker, move
from governor.shells import Shells
from governor.spool import log

NAME_LENGTH = 15  # the kernel cuts a process's name here
SERVICE_CGROUPS = (b":/system.slice/", b":/init.scope")


def _argv(pid: int) -> list[bytes]:
    return proc.read(f"/proc/{pid}/cmdline", protocol.MAX_MESSAGE).removesuffix(b"\0").split(b"\0")


def _own_argv(pid: int, name: str) -> list[bytes]:
    """A script's arguments begin with its interpreter's, and a program may call itself anything."""
    argv = _argv(pid)
    if argv[1:2] == [shims.INTERPRETER_FLAGS.encode()]:
        return []  # a shim, which will ask by itself
    for start, word in enumerate(argv[:3]):
        if word.rpartition(b"/")[2][:NAME_LENGTH] == os.fsencode(name):
            return argv[start:]
    return [os.fsencode(name), *argv[1:]]


def _has_variable(pid: int, setting: bytes) -> bool:
    return setting in proc.read(f"/proc/{pid}/environ", 2**20).split(b"\0")


@lru_cache(maxsize=4096)
def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


class Watcher:
    def __init__(
        self, maker: JobMaker, shells: Shells, decide: Callable[[Job], None], for_shells: bool
    ) -> None:
        self.maker = maker
        self.registry = maker.registry
        self.shells = shells
        self.decide = decide
        self.for_shells = for_shells
        self.source: execs.Connector | execs.Poller | None = None
        self.connecting: asyncio.Task[None] | None = None
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self.scanned_for: tuple[str, ...] = ()
        self.active = False

    @property
    def method(self) -> str | None:
        return self.source.method if self.source else None

    async def start(self) -> None:
        self.active = True
        self.adjust()
        if self.connecting:
            await self.connecting

    def stop(self) -> None:
        self.active = False
        self.adjust()

    def adjust(self) -> None:
        """Listen for as long as there is something to listen for."""
        watch = self.maker.settings.watch
        if not (self.active and (watch or self.shells.open)):
            self.scanned_for = ()
            self._use(None)
            return
        if self.source is None:
            self._use(execs.Poller(self._heard))
        # One shell is not worth the time that pyroute2 takes to import.
        may_connect = os.geteuid() == 0 and (watch or not self.for_shells)
        if may_connect and self.connecting is None:
            self.connecting = asyncio.create_task(self._connect())
        if watch != self.scanned_for:
            self.scanned_for = watch
            self._heard(psutil.pids())

    def _use(self, source: execs.Connector | execs.Poller | None) -> None:
        if self.source:
            self.source.close()
        if isinstance(self.source, execs.Connector):
            self.connecting = None  # it worked, so it is worth trying again
        self.source = source

    async def _connect(self) -> None:
        events = await asyncio.to_thread(execs.subscribe)
        if events is None:
            if self.maker.settings.watch:
                log.warning("the kernel's process connector is not available here; polling instead")
        elif self.source is None:
            events.close()
            self.connecting = None
        else:
            self._use(execs.Connector(events, self._heard, self._reopen))
            self._heard(psutil.pids())

    def _reopen(self) -> None:
        self._use(None)
        self.adjust()

    def _heard(self, pids: Iterable[int]) -> bool:
        for pid in pids:
            if pid in self.registry.jobs or pid in self.tasks:
                continue
            name = os.fsdecode(proc.read(f"/proc/{pid}/comm").removesuffix(b"\n"))
            if not name or not (len(name) == NAME_LENGTH or self._is_wanted(name)):
                continue
            with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
                if job := self._job_for(pid, name):
                    self.tasks[pid] = asyncio.create_task(self._adopt(job))
                    self.tasks[pid].add_done_callback(lambda _, pid=pid: self.tasks.pop(pid))  # type: ignore[misc]
        return bool(self.tasks)

    def _is_wanted(self, name: str) -> bool:
        return _matches(name, self.maker.settings.watch) or self.shells.govern(name)

    def _job_for(self, pid: int, short_name: str) -> Job | None:
        argv = _own_argv(pid, short_name)
        name = os.fsdecode(argv[0].rpartition(b"/")[2]) if argv else ""
        if not name or not self._is_wanted(name):
            return None
        process, who = proc.find(pid), proc.credentials(pid)
        ours = (1, os.getpid(), self.registry.lifeline.process.pid)
        if (
            not process
            or not who
            or process.is_kernel
            or pid in ours
            or os.geteuid() not in (0, who.effective)
        ):
            return None
        ancestors = self.maker.ancestors(process)
        cgroups = proc.read(f"/proc/{pid}/cgroup")
        governed = (
            self.maker.outer(ancestors)
            or any(ancestor.pid in self.tasks for ancestor in ancestors)
            or cgroup.prefix(bytes(self.registry.spool.path)) in cgroups
        )
        on_a_node = any(a.name == "slurmstepd" for a in ancestors) and _has_variable(
            pid, protocol.REMOTE_MARK + b"=1"
        )
        asked = program.is_only_asked(argv[1:], bool(shims.COMPILER.fullmatch(name)))
        if governed or on_a_node or asked or self.maker.is_over_quota(who.effective):
            return None

        job = self.maker.describe(process, who, argv)
        shells = (self.shells.open.get(str(ancestor.pid)) for ancestor in ancestors)
        shell = next((s for s in shells if s and s.uid == job.uid and s.governs(name)), None)
        if shell and not _has_variable(pid, b"LOAD=off"):
            job.shell = str(shell.pid)
        elif not _matches(name, self.maker.settings.watch) or (
            any(path in cgroups for path in SERVICE_CGROUPS) and not self._is_named(job, who)
        ):
            return None
        return None if job.terms.exempt else job

    def _is_named(self, job: Job, who: proc.Credentials) -> bool:
        groups = {users.group_name(gid) for gid in who.groups}
        return any(
            (rule.program or rule.user or rule.group)
            and rule.matches(job.program, users.name(job.uid), groups)
            for rule in self.maker.settings.rules
        )

    async def _adopt(self, job: Job) -> None:
        folder = None
        with suppress(FileNotFoundError, ProcessLookupError):
            folder, _ = self.maker.folder_for(job) or (None, False)
        if folder and not await asyncio.to_thread(_gather, job, folder):
            folder = None
        if self.active and job.pid not in self.registry.jobs and proc.find(job.pid, job.start):
            if folder:
                self.maker.claim_cgroup(job, folder)
            self._enter(job)
        if folder and not (job.pid in self.registry.jobs and self.registry.jobs[job.pid].cgroup):
            await self.maker.discard_cgroup(job, folder)

    def _enter(self, job: Job) -> None:
        registry = self.registry
        job.preemptible |= lineage.may_stop(job.pid)
        self.maker.register(job)
        for process in [] if registry.dry_run else registry.freezers.of(job).processes(job):
            with suppress(OSError):
                if job.terms.nice > max(0, os.getpriority(os.PRIO_PROCESS, process.pid)):
                    os.setpriority(os.PRIO_PROCESS, process.pid, job.terms.nice)
        self.decide(job)
        if job.state is State.QUEUED:
            registry.settle(job)
            registry.rehearse_wait(job)


def _gather(job: Job, folder: bytes) -> bool:
    """Move a process to its cgroup, and then the children that it already had."""
    if not move(job, folder):
        return False
    home = os.fsdecode(folder.rpartition(b"/")[0])
    for _ in range(freezer.MAX_PASSES):
        members = set(freezer.pids_in(os.fsdecode(folder)))
        neighbours = [int(pid) for pid in freezer.read(home, "cgroup.procs").split()]
        # Pids rise, so most neighbours need not be read, unless the numbers may have wrapped.
        is_young = time.time() - proc.epoch_of(job.start) < execs.YOUNG_S
        if is_young and job.pid <= int(proc.read("/proc/loadavg").split()[-1]):
            neighbours = [pid for pid in neighbours if pid > job.pid]
        strays = [p.pid for p in map(proc.find, neighbours) if p and p.parent in members]
        if not strays:
            break
        for pid in strays:
            with suppress(OSError):  # it has ended, or is not ours to move
                cgroup.write(folder + b"/cgroup.procs", b"%d" % pid)
    return True
