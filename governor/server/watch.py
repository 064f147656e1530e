"""Making jobs of programs that bypass the shims: those in `watch`, and a shell's compilers."""

import asyncio
import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

import psutil

from governor.core.compilers import COMPILER
from governor.core.job import Job
from governor.core.settings import Settings
from governor.jobs.spool import log
from governor.kernel import exec_events, proc
from governor.server.intake import Intake
from governor.server.shells import Shells
from governor.shim import files, program, protocol

NAME_LENGTH = 15  # the kernel cuts a process's name here
SERVICE_CGROUPS = (b":/system.slice/", b":/init.scope")


def _argv(pid: int) -> list[bytes]:
    return files.read(f"/proc/{pid}/cmdline", protocol.MAX_MESSAGE).removesuffix(b"\0").split(b"\0")


def _own_argv(pid: int, name: str) -> list[bytes]:
    """Return a program's arguments, without a script's interpreter and with its real name."""
    argv = _argv(pid)
    if argv[1:2] == [program.INTERPRETER_FLAGS.encode()]:
        return []  # a shim, which will ask by itself
    for start, word in enumerate(argv[:3]):
        if word.rpartition(b"/")[2][:NAME_LENGTH] == os.fsencode(name):
            return argv[start:]
    return [os.fsencode(name), *argv[1:]]


def _has_variable(pid: int, setting: bytes) -> bool:
    return setting in files.read(f"/proc/{pid}/environ", 2**20).split(b"\0")


@lru_cache(maxsize=4096)
def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


class Watcher:
    def __init__(self, intake: Intake, shells: Shells, for_shells: bool) -> None:
        self.intake = intake
        self.shells = shells
        self.for_shells = for_shells
        self.settings = Settings()
        self.source: exec_events.Connector | exec_events.Poller | None = None
        self.connecting: asyncio.Task[None] | None = None
        self.scanned_for: tuple[str, ...] = ()
        self.active = False

    @property
    def method(self) -> str | None:
        return self.source.method if self.source else None

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.adjust()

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
        watch = self.settings.watch
        if not (self.active and (watch or self.shells.open)):
            self.scanned_for = ()
            self._use(None)
            return
        if self.source is None:
            self._use(exec_events.Poller(self._heard))
        # One shell is not worth the time that pyroute2 takes to import.
        may_connect = os.geteuid() == 0 and (watch or not self.for_shells)
        if may_connect and self.connecting is None:
            self.connecting = asyncio.create_task(self._connect())
        if watch != self.scanned_for:
            self.scanned_for = watch
            self._heard(psutil.pids())

    def _use(self, source: exec_events.Connector | exec_events.Poller | None) -> None:
        if self.source:
            self.source.close()
        if isinstance(self.source, exec_events.Connector):
            self.connecting = None  # it worked, so it is worth trying again
        self.source = source

    async def _connect(self) -> None:
        events = await asyncio.to_thread(exec_events.subscribe)
        if events is None:
            if self.settings.watch:
                log.warning("the kernel's process connector is not available here; polling instead")
        elif self.source is None:
            events.close()
            self.connecting = None
        else:
            self._use(exec_events.Connector(events, self._heard, self._reopen))
            self._heard(psutil.pids())

    def _reopen(self) -> None:
        self._use(None)
        self.adjust()

    def _heard(self, pids: Iterable[int]) -> bool:
        found = False
        for pid in pids:
            if self.intake.is_taken(pid):
                continue
            name = os.fsdecode(files.read(f"/proc/{pid}/comm").removesuffix(b"\n"))
            may_match = len(name) == NAME_LENGTH or (name and self._is_wanted(name))
            if may_match and (job := self._job_for(pid, name)):
                found = True
                self._take(job)
        return found

    def _take(self, job: Job) -> None:
        self.intake.take(job, is_wanted=lambda: self.active, then=lambda _: None)

    def _is_wanted(self, name: str) -> bool:
        return _matches(name, self.settings.watch) or self.shells.govern(name)

    def _job_for(self, pid: int, short_name: str) -> Job | None:
        argv = _own_argv(pid, short_name)
        name = os.fsdecode(argv[0].rpartition(b"/")[2]) if argv else ""
        if not name or not self._is_wanted(name):
            return None
        process, who = proc.find(pid), proc.credentials(pid)
        if not process or not who or not self._may_take(process, who):
            return None
        if program.is_only_asked(argv[1:], bool(COMPILER.fullmatch(name))):
            return None

        shell = self._shell_of(process, who, name)
        request = protocol.Request(argv, shell, has_timeout=False, on_terminal=False)
        job = self.intake.describe(process, who, request, is_shim=False)
        is_governed = shell or self._is_watched(job, who, name)
        return job if is_governed and not job.terms.exempt else None

    def _may_take(self, process: proc.Process, who: proc.Credentials) -> bool:
        is_ours = os.getpid() in (process.pid, process.parent)  # the daemon, or its guardian
        if process.is_kernel or process.pid == 1 or is_ours:
            return False
        if os.geteuid() not in (0, who.effective) or self.intake.is_over_quota(who.effective):
            return False
        in_slurm = any(a.name == "slurmstepd" for a in self.intake.ancestors(process))
        if in_slurm and _has_variable(process.pid, protocol.REMOTE_MARK + b"=1"):
            return False  # it has had its wait, on the machine that it overflowed from
        return not self.intake.is_inside_a_job(process)

    def _shell_of(self, process: proc.Process, who: proc.Credentials, name: str) -> bytes:
        """Return the id of the governed shell that this program counts for, if any."""
        for ancestor in self.intake.ancestors(process):
            shell = self.shells.open.get(str(ancestor.pid))
            if shell and shell.uid == who.effective and shell.governs(name):
                return b"" if _has_variable(process.pid, b"LOAD=off") else b"%d" % shell.pid
        return b""

    def _is_watched(self, job: Job, who: proc.Credentials, name: str) -> bool:
        """A system service counts only if a rule names it."""
        if not _matches(name, self.settings.watch):
            return False
        if not any(path in proc.cgroups(job.pid) for path in SERVICE_CGROUPS):
            return True
        return any(
            (rule.program or rule.user or rule.group)
            and rule.matches(job.program, job.uid, who.groups)
            for rule in self.settings.rules
        )
