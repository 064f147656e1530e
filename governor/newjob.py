"""Making a job of a process. Everything about it comes from the kernel, but for its arguments."""

import asyncio
import os
import time
from collections.abc import Iterable

from governor import cgroup, freezer, lineage, proc, protocol, recovery, users
from governor.job import Job, State, Terms
from governor.registry import Registry
from governor.settings import Settings
from governor.spool import log

MAX_JOBS_PER_USER = 10_000
LINEAGE_KEPT_S = 1.0
MAX_PROGRAM = 300  # characters, from the end of its path
MAX_ARGUMENTS = 1000


def terms_for(settings: Settings, program: str, uid: int, groups: Iterable[int]) -> Terms:
    if not settings.rules:  # spares the name service
        return Terms(nice=settings.nice)
    return settings.terms(program, users.name(uid), {users.group_name(gid) for gid in groups})


def _for_display(argv: list[bytes]) -> list[str]:
    """Escapes must not multiply what a user can make the daemon and the spool hold."""
    program = argv[0].decode(errors="backslashreplace")[-MAX_PROGRAM:]
    words = b"\0".join(argv[1 : MAX_ARGUMENTS + 1]).decode(errors="backslashreplace")
    cut = len(words) > protocol.MAX_MESSAGE or len(argv) > MAX_ARGUMENTS + 1
    arguments = (words[: protocol.MAX_MESSAGE] + "..." * cut).split("\0") if argv[1:] else []
    return [program, *arguments]


def _is_below(pid: int, job: Job) -> bool:
    process = proc.find(pid)
    return not process or any(p.pid == job.pid for p in (process, *proc.ancestors(process)))


def move(job: Job, folder: bytes) -> bool:
    """Put a process in its cgroup. That can take many milliseconds, so call it in a thread."""
    try:
        if not proc.find(job.pid, job.start):
            return False
        cgroup.enter(folder, job.pid)
    except OSError:
        return False
    return True


class JobMaker:
    def __init__(self, registry: Registry, settings: Settings) -> None:
        self.registry = registry
        self.settings = settings
        self.mount = cgroup.mount()
        self.warned = False
        self.lineages: dict[int, list[proc.Process]] = {}  # by parent
        self.lineages_since = 0.0

    @property
    def uses_cgroups(self) -> bool:
        return bool(self.mount) and self.settings.freezer != "signal" and not self.registry.dry_run

    def freezer_name(self) -> str:
        """What governs the jobs that there are or, with none, what a job beside us would get."""
        if self.registry.jobs:
            has_cgroups = any(job.cgroup for job in self.registry.jobs.values())
        else:
            own = cgroup.folder_of(os.getpid(), self.mount) if self.uses_cgroups else None
            has_cgroups = own is not None and os.access(own + b"/cgroup.procs", os.W_OK)
        return "cgroup" if has_cgroups else "signal"

    def notes(self) -> list[str]:
        if self.mount or self.settings.freezer == "signal":
            return []
        return ["no cgroup v2, so jobs are governed by signals"]

    def is_over_quota(self, uid: int) -> bool:
        return self.registry.per_user[uid] >= MAX_JOBS_PER_USER

    def ancestors(self, process: proc.Process) -> list[proc.Process]:
        """Kept for a moment: a build's jobs share them, and reading them is a fifth of our work."""
        if time.monotonic() - self.lineages_since > LINEAGE_KEPT_S:
            self.lineages, self.lineages_since = {}, time.monotonic()
        if process.parent not in self.lineages:
            self.lineages[process.parent] = list(proc.ancestors(process))
        return self.lineages[process.parent]

    def outer(self, ancestors: Iterable[proc.Process]) -> Job | None:
        for ancestor in ancestors:
            job = self.registry.jobs.get(ancestor.pid)
            if job and job.start == ancestor.start:
                return job
        return None

    def describe(self, process: proc.Process, who: proc.Credentials, argv: list[bytes]) -> Job:
        now = time.monotonic()
        ancestors = self.ancestors(process)
        job = Job(
            pid=process.pid,
            start=process.start,
            uid=who.effective,
            argv=_for_display(argv),
            build=lineage.build(process, ancestors),
            seniority=(process.start, process.pid),
            since=now,
            folder=proc.working_folder(process.pid),
            pools=self.registry.sensors.pools_of(process.pid, now),
            preemptible=lineage.has_no_job_control(process) or self.registry.dry_run,
        )
        job.terms = terms_for(self.settings, job.program, job.uid, who.groups)
        if (outer := self.outer(ancestors)) and outer.uid == job.uid:
            job.outer, job.build, job.seniority = outer.pid, outer.build, outer.seniority
        return job

    def folder_for(self, job: Job) -> tuple[bytes, bool] | None:
        """Where the job's cgroup belongs, and whether the process is in it already."""
        current = cgroup.folder_of(job.pid, self.mount) if self.uses_cgroups else None
        if current is None or not os.fsdecode(current).isprintable():
            return None
        folder = cgroup.job_folder(current, bytes(self.registry.spool.path), job.pid, job.start)
        return folder, folder == current

    def claim_cgroup(self, job: Job, folder: bytes) -> None:
        """A cgroup with anything else in it could be a whole session under a forged name."""
        name = os.fsdecode(folder)
        members = set(freezer.pids_in(name))
        is_alone = members == {job.pid} or (
            job.launched and job.pid in members and all(_is_below(pid, job) for pid in members)
        )
        if is_alone and os.access(f"{name}/cgroup.freeze", os.W_OK):
            job.cgroup, job.preemptible = name, True

    async def discard_cgroup(self, job: Job, folder: bytes) -> None:
        with recovery.carrying_on(job.pid):
            await asyncio.to_thread(freezer.dissolve, os.fsdecode(folder))

    def register(self, job: Job) -> None:
        if self.settings.freezer == "cgroup" and not job.cgroup and not self.warned:
            self.warned = True
            log.warning("job %d can get no cgroup; such jobs are governed by signals", job.pid)
        self.registry.add(job)
        outer = self.registry.jobs.get(job.outer or 0)
        if outer and outer.removed:
            self.registry.remove(job)
        elif outer and outer.state is State.HELD:
            self.registry.hold(job)
