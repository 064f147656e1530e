"""A batch job's parent: it keeps the time limit, and records how the job ended.

Each job has its own, forked from the runner, so that the runner's death loses nothing.
"""

import ctypes
import errno
import math
import os
import resource
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from governor.batch import process_tree
from governor.batch.attempt import Refusal, Start
from governor.batch.directory import LOOK
from governor.batch.job import Result, State
from governor.batch.launch import Launch, Offer
from governor.core import text
from governor.core.errors import Problem
from governor.jobs import api
from governor.kernel import job_cgroups, proc
from governor.shim import cgroup, protocol

REMOVE = signal.SIGUSR1  # from `governor rm`
SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, REMOVE}
PR_SET_CHILD_SUBREAPER = 36
WATCH_S = 0.2  # between looks at a job that waits, or has a time limit
REVIVE_S = 2.0  # between checks that there is a runner
SHUTDOWN_S = 100.0  # systemd sends SIGKILL 90 s after SIGTERM
MEMORY_SLACK = 2**20  # bytes that the launch may use after it has measured itself

_prctl = ctypes.CDLL(None).prctl


def fork(work: Callable[[], object]) -> int:
    """Do some work in a child process, which never returns to the caller."""
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(protocol.EXIT_REFUSED)  # a launch that returns must not look like a success


def _is_paused(pid: int, mount: tuple[bytes, bytes] | None) -> bool:
    process, directory = proc.find(pid), cgroup.directory_of(pid, mount)
    # A process whose child was stopped just after a vfork cannot act on its own SIGSTOP.
    if (process and process.stopped) or proc.pending_signals(pid) & proc.bit(signal.SIGSTOP):
        return True
    return directory is not None and job_cgroups.is_frozen(os.fsdecode(directory))


class Supervisor:
    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.attempt = offer.attempt
        self.ended_as: State | None = None  # if we have ended the job
        self.told_to_stop = -math.inf  # when; at a shutdown the job gets SIGTERM as we do

    def run(self, in_line: int) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, SIGNALS)
        # Orphans then stay below us, so that the whole tree can be ended.
        _prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        supervisor = os.getpid()
        self.pid = fork(lambda: self._launch(supervisor, in_line))
        os.close(in_line)
        status, usage = self._watch()
        if self.ended_as or not self.attempt.withdraw():
            self._record(self._result(status, usage))
        self._wake_runner()

    def _launch(self, supervisor: int, in_line: int) -> None:
        os.setsid()  # or a script's `kill 0` would reach other jobs
        close_all_but(in_line)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        try:
            Launch(self.offer, supervisor, in_line).run()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # then it is queued again
                with suppress(OSError):  # it has been withdrawn
                    reason = f"it could not be started: {error.strerror}"
                    self.attempt.write(Refusal(State.FAILED, reason))

    def _watch(self) -> tuple[int, resource.struct_rusage]:
        """Wait for the job's process to end."""
        limit = self.offer.job.options.time_limit
        mount = None if limit is None else cgroup.mount()
        ran, has_started = 0.0, False
        looked = revived = time.monotonic()
        while True:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    return os.waitstatus_to_exitcode(ended[1]), ended[2]
            pause = REVIVE_S if has_started and limit is None else WATCH_S
            if received := signal.sigtimedwait(SIGNALS, pause):
                self._hear(received.si_signo)
            now, had_started = time.monotonic(), has_started
            has_started = self.attempt.has_started()
            if not (had_started or has_started or self.attempt.path.exists()):
                os.kill(self.pid, signal.SIGKILL)  # it has been withdrawn
            if not has_started:
                ran = 0.0
            elif limit is not None and had_started and not _is_paused(self.pid, mount):
                ran += now - looked
                if ran >= limit:
                    self._end(State.TIMED_OUT)
            looked = now
            if now - revived >= REVIVE_S:
                revived = now
                self._wake_runner(b"")

    def _hear(self, number: int) -> None:
        if number == REMOVE:
            self._end(State.REMOVED)
        elif number != signal.SIGCHLD:
            self.told_to_stop = time.monotonic()

    def _end(self, state: State) -> None:
        if self.ended_as is None and proc.find(self.pid):
            self.ended_as = state
            process_tree.end(lambda: process_tree.below(psutil.Process(), self.pid))

    def _is_shutting_down(self) -> bool:
        if signal.sigtimedwait([signal.SIGTERM], 0):
            self._hear(signal.SIGTERM)
        return time.monotonic() - self.told_to_stop < SHUTDOWN_S

    def _wake_runner(self, message: bytes = LOOK) -> None:
        if not self._is_shutting_down():
            with suppress(OSError):
                self.offer.directory.resume(message)

    def _daemons_entry(self) -> dict[str, Any]:
        """Return what the daemon has measured, if it is there to ask."""
        with suppress(Problem):
            for entry in api.ask(api.Request("history", ids=[self.pid]), [self.offer.spool]):
                if entry.get("batch") == self.offer.job.label:
                    return dict(entry)
        return {}

    def _result(self, status: int, usage: resource.struct_rusage) -> Result:
        result = Result(State.FAILED if status else State.FINISHED, time.time(), status=status)
        if refusal := self.attempt.read(Refusal):
            result.state, result.reason = refusal.state, refusal.reason
        if (start := self.attempt.read(Start)) is None:
            result.state = self.ended_as or result.state
            return result
        entry = self._daemons_entry()
        result.pid, result.began = self.pid, start.began
        result.frozen, result.slurm_id = entry.get("frozen", 0.0), entry.get("slurm_id")
        result.cpu = round(max(usage.ru_utime + usage.ru_stime, entry.get("cpu", 0.0)), 3)
        # The kernel's figure is exact, but is for one process, and includes the launch's own.
        largest = usage.ru_maxrss * 1024
        is_the_programs = largest > start.memory + MEMORY_SLACK and not result.slurm_id
        result.peak_memory = max(entry.get("peak_memory", 0), largest if is_the_programs else 0)
        if self.ended_as:
            result.state = self.ended_as
        elif self._is_shutting_down():
            result.state, result.reason = State.INTERRUPTED, "a shutdown or logout ended it"
        elif status and entry.get("outcome") in (State.REMOVED, State.OUT_OF_MEMORY):
            result.state = State(entry["outcome"])
        if result.state is State.TIMED_OUT:
            result.reason = f"its limit was {text.duration(self.offer.job.options.time_limit or 0)}"
        return result

    def _record(self, result: Result) -> None:
        """Write the result. On a full disk, keep it until there is room."""
        while self.attempt.path.exists() and self.attempt.read(Result) is None:
            try:
                self.attempt.write(result)
            except OSError:
                time.sleep(REVIVE_S)


def close_all_but(*kept: int) -> None:
    """Close every descriptor but these and the standard three."""
    low = 3
    for descriptor in (*sorted(kept), os.sysconf("SC_OPEN_MAX")):
        os.closerange(low, descriptor)
        low = descriptor + 1
