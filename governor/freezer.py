"""Freezing and thawing a job: one interface, with cgroup v2 or signals behind it."""

import os
import signal
from collections.abc import Callable

from governor.core.job import Job, State
from governor.jobs import job_cgroups
from governor.jobs.job_processes import JobProcesses
from governor.linux import job_control, pauses, proc


def _is_halted(process: proc.Process) -> bool:
    states = set(proc.thread_states(process))
    # A parent in vfork sleeps until its stopped child execs, and would stop as soon as it woke.
    about_to = states == {"D"} and proc.pending_signals(process.pid) & proc.bit(signal.SIGSTOP)
    return bool(states & {"T", "t"} or about_to)


def _needs_stop(pid: int, start: int) -> bool:
    """Whether a process has yet to be sent SIGSTOP.

    A second one could arrive just after the first took effect, and pass for the user's. A process
    that gets little CPU leaves the first one pending for long. So this looks for a pending signal
    first, and at the process's state only afterwards.
    """
    if proc.pending_signals(pid) & proc.bit(signal.SIGSTOP):
        return False
    process = proc.find(pid, start)
    return process is not None and not _is_halted(process)


class SignalFreezer:
    """SIGSTOP and SIGCONT. It continues only what it stopped, and the user has not stopped too."""

    def __init__(self, processes: JobProcesses) -> None:
        self.processes = processes

    def _unstopped(self, job: Job) -> list[proc.Process]:
        return [
            process
            for process in self.processes.of(job)
            if not _is_halted(process)
            and proc.may_signal(job.uid, process.pid)
            and proc.may_signal(os.geteuid(), process.pid)
        ]

    def freeze(self, job: Job, record: Callable[[Job], None]) -> None:
        sent: set[tuple[int, int]] = set()
        for _ in range(job_cgroups.MAX_PASSES):
            found = ((process.pid, process.start) for process in self._unstopped(job))
            fresh = [each for each in found if each not in sent and _needs_stop(*each)]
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
            if process is None or (process.stopped and proc.is_stop_sent(pid)):
                continue
            # SIGCONT discards a pending Ctrl-Z, so that is sent again.
            stops = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
            proc.send(pid, start, signal.SIGCONT, *(s for s in stops if pending & proc.bit(s)))
        job.stopped_by_us = []


class Freezer:
    """Acts on a job's processes. It freezes by the job's cgroup or, if it has none, by signals."""

    def __init__(self, processes: JobProcesses) -> None:
        self.processes = processes
        self.signals = SignalFreezer(processes)

    def stops(self, job: Job) -> bool:
        """Whether the job really waits while its state says so."""
        return job.state is not State.RUNNING

    def check_hold(self) -> None:
        """Raise a `Problem` if this freezer can hold no job."""

    def may_stop(self, job: Job) -> bool:
        """Whether a freeze would do no harm. Under signals that can change while it lasts."""
        if job.cgroup or not (process := proc.find(job.pid, job.start)):
            return True
        if not job_control.may_stop(process, proc.ancestors(process)):
            return False
        others = (each for each in self.processes.of(job) if each.pid != job.pid)
        return not any(job_control.is_traced(each.pid) for each in others)

    def freeze(self, job: Job, record: Callable[[Job], None]) -> None:
        """Begin a freeze. Calls `record` before any change that only the job's record can undo."""
        if job.cgroup:
            job_cgroups.write(job.cgroup, "cgroup.freeze", b"1")
        else:
            self.signals.freeze(job, record)

    def is_frozen(self, job: Job) -> bool:
        return pauses.is_cgroup_frozen(job.cgroup) if job.cgroup else self.signals.is_frozen(job)

    def thaw(self, job: Job) -> None:
        if job.cgroup:
            job_cgroups.write(job.cgroup, "cgroup.freeze", b"0")
        else:
            self.signals.thaw(job)
