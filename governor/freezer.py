"""Freezing and thawing a job: one interface, with cgroup v2 or signals behind it."""

import errno
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from governor import cgroup, proc
from governor.job import Job
from governor.tree import Trees

MAX_PASSES = 50  # over a job that forks as fast as we catch up with it
EXIT_PAUSE_S = 0.01  # an exiting process cannot be moved, and keeps its cgroup busy for a moment
# systemd removes a scope, and our cgroups with it, at logout. ENODEV: it went while we had it open.
GONE = (errno.ENOENT, errno.ENODEV)


class Freezer(Protocol):
    def processes(self, job: Job) -> list[proc.Process]: ...

    def cpu(self, job: Job, processes: list[proc.Process]) -> float:
        """Seconds used so far."""

    def freeze(self, job: Job, record: Callable[[Job], None]) -> None:
        """Does not wait. Calls `record` before any change that only the job's record can undo."""

    def is_frozen(self, job: Job) -> bool: ...

    def thaw(self, job: Job) -> None: ...


def read(folder: str, name: str) -> bytes:
    try:
        return cgroup.read(os.fsencode(f"{folder}/{name}"))
    except OSError as error:
        if error.errno not in GONE:
            raise
        return b""


def _write(folder: str, name: str, content: bytes) -> None:
    try:
        cgroup.write(os.fsencode(f"{folder}/{name}"), content)
    except OSError as error:
        if error.errno not in GONE:
            raise


def _walk(top: str, stop_at: str | None = None) -> list[str]:
    """Parents first. Not os.walk, which recurses: any user can nest cgroups a thousand deep."""
    folders = [top]
    for folder in folders:
        with suppress(OSError):
            is_end = stop_at is not None and os.path.basename(folder).startswith(stop_at)
            if not is_end and os.stat(folder).st_nlink > 2:  # else it has no folder inside
                with os.scandir(folder) as entries:
                    folders += [entry.path for entry in entries if entry.is_dir()]
    return folders


def pids_in(top: str) -> list[int]:
    pids = []
    for folder in _walk(top):
        with suppress(OSError):  # a threaded cgroup's processes are listed by its parent
            pids += [int(pid) for pid in read(folder, "cgroup.procs").split()]
    return [pid for pid in pids if pid]  # 0 stands for a process in another pid namespace


def remove_if_empty(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError as error:
        return error.errno in GONE
    return True


def dissolve(top: str) -> None:
    """Thaw a job's cgroup, return what is in it to the parent, and remove it. Moves can be slow."""
    _write(top, "cgroup.freeze", b"0")
    for _ in range(MAX_PASSES):
        for pid in pids_in(top):
            with suppress(ProcessLookupError):
                _write(os.path.dirname(top), "cgroup.procs", b"%d" % pid)
        if all([remove_if_empty(folder) for folder in reversed(_walk(top))]):  # noqa: C419  (try each)
            return
        time.sleep(EXIT_PAUSE_S)
    os.rmdir(top)


def job_cgroups(spool: Path) -> Iterator[tuple[str, int, int]]:
    """The folder, pid and start of every cgroup that bears this spool's tag."""
    mount = cgroup.mount()
    prefix = os.fsdecode(cgroup.prefix(bytes(spool)))
    for folder in _walk(os.fsdecode(mount[0]), stop_at=prefix) if mount else ():
        name = os.path.basename(folder)
        if found := re.fullmatch(rf"{prefix}(\d{{1,9}})-(\d+)", name, re.ASCII):
            yield folder, int(found[1]), int(found[2])


class CgroupFreezer:
    def processes(self, job: Job) -> list[proc.Process]:
        return [process for process in map(proc.find, pids_in(str(job.cgroup))) if process]

    def cpu(self, job: Job, processes: list[proc.Process]) -> float:
        words = read(str(job.cgroup), "cpu.stat").split()
        return int(words[1]) / 1e6 if words else job.cpu  # usage_usec comes first

    def freeze(self, job: Job, record: Callable[[Job], None]) -> None:
        _write(str(job.cgroup), "cgroup.freeze", b"1")

    def is_frozen(self, job: Job) -> bool:
        return b"frozen 1" in read(str(job.cgroup), "cgroup.events")

    def thaw(self, job: Job) -> None:
        _write(str(job.cgroup), "cgroup.freeze", b"0")


def _is_halted(process: proc.Process) -> bool:
    states = set(proc.thread_states(process))
    # A parent in vfork sleeps until its stopped child execs, and would stop as soon as it woke.
    about_to = states == {"D"} and proc.pending_signals(process.pid) & proc.bit(signal.SIGSTOP)
    return bool(states & {"T", "t"} or about_to)


class SignalFreezer:
    """SIGSTOP and SIGCONT. It continues only what it stopped, and the user has not stopped too."""

    def __init__(self, trees: Trees) -> None:
        self.trees = trees

    def processes(self, job: Job) -> list[proc.Process]:
        return self.trees.processes(job)

    def cpu(self, job: Job, processes: list[proc.Process]) -> float:
        return max(job.cpu, sum(process.cpu for process in processes))

    def _unstopped(self, job: Job) -> list[proc.Process]:
        # A second SIGSTOP to a stopping process would stay pending, and pass for the user's.
        return [
            process
            for process in self.processes(job)
            if not _is_halted(process)
            and proc.may_signal(job.uid, process.pid)
            and proc.may_signal(os.geteuid(), process.pid)
        ]

    def freeze(self, job: Job, record: Callable[[Job], None]) -> None:
        sent: set[tuple[int, int]] = set()
        for _ in range(MAX_PASSES):
            found = ((process.pid, process.start) for process in self._unstopped(job))
            fresh = [process for process in found if process not in sent]
            if not fresh:
                return
            job.stopped_by_us = list(dict.fromkeys(job.stopped_by_us + fresh))
            record(job)
            for pid, start in fresh:  # parents first, so that none sees its child stop
                proc.send(pid, start, signal.SIGSTOP)
            sent.update(fresh)

    def is_frozen(self, job: Job) -> bool:
        # Twice: a process can finish a fork, and stop, between the listing and its reading.
        return not self._unstopped(job) and not self._unstopped(job)

    def thaw(self, job: Job) -> None:
        for pid, start in reversed(job.stopped_by_us):
            # State first: a SIGSTOP still pending once the process has stopped cannot be ours.
            process, pending = proc.find(pid, start), proc.pending_signals(pid)
            if process is None or (process.stopped and pending & proc.bit(signal.SIGSTOP)):
                continue
            # SIGCONT discards a pending Ctrl-Z, so that is sent again.
            stops = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
            proc.send(pid, start, signal.SIGCONT, *(s for s in stops if pending & proc.bit(s)))
        job.stopped_by_us = []


class Freezers:
    """Picks each job's back end."""

    def __init__(self) -> None:
        self.trees = Trees()
        self.cgroups: Freezer = CgroupFreezer()
        self.signals: Freezer = SignalFreezer(self.trees)

    def of(self, job: Job) -> Freezer:
        return self.cgroups if job.cgroup else self.signals
