"""A batch job's parent: it keeps the time limit, and records how the job ended.

Each job has its own, forked from the runner, so that the runner's death loses nothing.
"""

import ctypes
import math
import os
import re
import resource
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from governor.api import api
from governor.batch.run.clock import Clock
from governor.batch.run.launch import Launch, Offer
from governor.batch.run.output import DISK_FULL, Output
from governor.batch.store.attempt import Refusal, Start
from governor.batch.store.directory import LOOK
from governor.batch.store.job import Result, State
from governor.core.errors import Problem
from governor.linux import helpers, polling, proc
from governor.linux.endings import OVER_WITHIN_S, Ending
from governor.report import view
from governor.shim import protocol
from governor.systemd import systemd

REMOVE = signal.SIGUSR1  # from `governor rm`
STOPS = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT}
SIGNALS = {signal.SIGCHLD, signal.SIGALRM, REMOVE, *STOPS}
PR_SET_CHILD_SUBREAPER = 36
WATCH_S = 0.2  # between looks at a job that waits, or has a time limit
REVIVE_S = 2.0  # between checks that there is a runner
SHUTDOWN_S = 100.0  # systemd sends SIGKILL 90 s after SIGTERM
MEMORY_SLACK = 2**20  # bytes that the launch may use after it has measured itself
SERVERS = re.compile(rb"-m governor( runner| daemon|\.jobs\.anchor)\b")

_prctl = ctypes.CDLL(None).prctl
msgspec.json.Decoder(view.Ended)  # studies the type now, so that each supervisor need not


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


def end(
    pid: int, state: State, spools: list[Path] | None, roots: Callable[[], list[proc.Process]]
) -> None:
    """End a job: `roots` and all below, but for a runner, daemon or anchor that started there."""

    def is_inside(_: proc.Process, child: proc.Process) -> bool:
        words = proc.arguments(child.pid, 4096)
        is_ours = SERVERS.match(b" ".join(words[2:5])) or helpers.UNDERSTUDY in words
        return child.pid == pid or not is_ours

    def find(left: list[proc.Process]) -> list[proc.Process]:
        return [p for p in proc.with_descendants(roots() + left, is_inside) if p.pid != os.getpid()]

    outcome: api.Ending = "timed out" if state is State.TIMED_OUT else "removed"
    with suppress(Problem):  # the daemon's history would otherwise call it a failure
        api.ask(api.Request("ending", ids=[pid], outcome=outcome), spools)
    ending = Ending(os.geteuid(), find)
    ending.send(signal.SIGTERM, signal.SIGCONT)
    polling.until(ending.is_over, OVER_WITHIN_S)


class Supervisor:
    def __init__(self, offer: Offer, in_line: int) -> None:
        self.offer = offer
        self.in_line = in_line
        self.attempt = offer.attempt
        self.spools = [offer.spool]
        self.ended_as: State | None = None  # if we have ended the job
        self.told_to_stop = -math.inf  # when; at a shutdown the job gets SIGTERM as we do
        self.is_stopped_by_systemd = False

    def run(self) -> None:
        """See a job to its end."""
        signal.pthread_sigmask(signal.SIG_SETMASK, SIGNALS)
        # Orphans then stay below us, so that the whole tree can be ended.
        _prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        supervisor, job = os.getpid(), self.offer.job
        try:
            self.output = Output(self.offer.directory, job.number, job.failed_tries > 0)
            self.pid = fork(lambda: self._launch(supervisor))
        except OSError as error:
            self._cannot_start(error)
            return
        os.close(self.in_line)
        self.output.start()
        result = self._result(*self._watch())
        while not self.output.finish(WATCH_S):
            if REMOVE in signal.sigpending():
                self.output.is_unwanted.set()
        if self.output.error and not result.reason:
            result.reason = f"some of its output was lost: {self.output.error}"
        if job.is_tried_again_after(result):
            tries = f"try {job.failed_tries + 1} of {job.options.retries + 1}"
            self.output.remark(f"{tries} {result.describe()}")
        if self.ended_as or not self.attempt.withdraw():
            self._record(result)
        self._wake_runner()

    def _launch(self, supervisor: int) -> None:
        os.setsid()  # or a script's `kill 0` would reach other jobs
        os.dup2(self.output.writer, 1)
        os.dup2(self.output.writer, 2)
        close_all_but(self.in_line)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        try:
            Launch(self.offer, supervisor, self.in_line).run()
        except OSError as error:
            self._cannot_start(error)

    def _cannot_start(self, error: OSError) -> None:
        if error.errno not in DISK_FULL and not isinstance(error, BlockingIOError):
            with suppress(OSError):  # it has been withdrawn
                reason = f"it could not be started: {error.strerror}"
                self.attempt.write(Refusal(State.FAILED, reason))

    def _watch(self) -> tuple[int, resource.struct_rusage]:
        """Wait for the job's process to end."""
        clock = self.clock = Clock(self.pid, self.spools, self.offer.job.options.time_limit)
        has_started, revived = False, time.monotonic()
        while True:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    return os.waitstatus_to_exitcode(ended[1]), ended[2]
            pause = REVIVE_S if has_started and not clock.is_needed else WATCH_S
            # Not sigtimedwait, which in Python 3.11 returns garbage after we have been stopped.
            signal.setitimer(signal.ITIMER_REAL, pause)
            self._hear(signal.sigwaitinfo(SIGNALS))
            now, had_started = time.monotonic(), has_started
            has_started = self.attempt.has_started()
            if not (had_started or has_started or self.attempt.path.exists()):
                os.kill(self.pid, signal.SIGKILL)  # it has been withdrawn
            if not (had_started and has_started):
                clock.reset()
            elif clock.is_needed and clock.is_up():
                self._end(State.TIMED_OUT)
            if now - revived >= REVIVE_S:
                revived = now
                self._wake_runner(b"")

    def _hear(self, received: signal.struct_siginfo) -> None:
        if received.si_signo == REMOVE:
            self._end(State.REMOVED)
        elif received.si_signo in STOPS:
            self.told_to_stop = time.monotonic()
            self.is_stopped_by_systemd |= proc.short_name(received.si_pid) == b"systemd"

    def _end(self, state: State) -> None:
        if self.ended_as is None and proc.find(self.pid):
            self.ended_as = state
            self.output.is_unwanted.set()
            us = proc.find(os.getpid())
            end(self.pid, state, self.spools, lambda: [us] if us else [])

    def _is_shutting_down(self) -> bool:
        if pending := signal.sigpending() & STOPS:
            self._hear(signal.sigwaitinfo(pending))
        return time.monotonic() - self.told_to_stop < SHUTDOWN_S

    def _was_interrupted(self, status: int) -> bool:
        """Whether a shutdown or a logout has ended the job. A stray signal is neither.

        A job that handles SIGTERM may exit with any status. In the job tree it has a scope of its
        own, which systemd can stop before ours.
        """
        if self._is_shutting_down() and -status in (*STOPS, signal.SIGKILL):
            return True
        return bool(status) and (self.is_stopped_by_systemd or systemd.is_stopping())

    def _wake_runner(self, message: bytes = LOOK) -> None:
        if not self._is_shutting_down():
            with suppress(OSError):
                self.offer.directory.resume(message)

    def _daemons_entry(self) -> view.Ended | None:
        """Return what the daemon has measured, if it is there to ask."""
        with suppress(Problem):
            entries = view.ended(api.ask(api.Request("history", [self.pid]), self.spools))
            return next((entry for entry in entries if entry.batch == self.offer.job.label), None)
        return None

    def _result(self, status: int, usage: resource.struct_rusage) -> Result:
        result = Result(State.FAILED if status else State.FINISHED, time.time(), status=status)
        if refusal := self.attempt.read(Refusal):
            result.state, result.reason = refusal.state, refusal.reason
        if (start := self.attempt.read(Start)) is None:
            result.state = self.ended_as or result.state
            return result
        result.pid, result.began = self.pid, start.began
        if entry := self._daemons_entry():
            result.frozen, result.slurm_id = entry.frozen, entry.slurm_id
            result.cpu, result.peak_memory = entry.cpu, entry.peak_memory
            result.gpu = entry.gpu
        result.cpu = round(max(usage.ru_utime + usage.ru_stime, result.cpu), 3)
        # The kernel's figure is exact, but is for one process, and includes the launch's own.
        largest = usage.ru_maxrss * 1024
        if largest > start.memory + MEMORY_SLACK and not result.slurm_id:
            result.peak_memory = max(result.peak_memory, largest)
        if self.ended_as:
            result.state = self.ended_as
        elif self._was_interrupted(status):
            result.state, result.reason = State.INTERRUPTED, "a shutdown or logout ended it"
        elif entry and entry.outcome == State.OUT_OF_MEMORY:  # also if it handled our SIGTERM
            result.state = State.OUT_OF_MEMORY
        elif status and entry and entry.outcome == State.REMOVED:
            result.state = State.REMOVED
        if result.state is State.TIMED_OUT:
            result.reason = self.clock.reason()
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
    # Some builds of Python close a range one by one, and the limit can be 2**30.
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
        with suppress(OSError):  # that of the listing itself
            os.close(descriptor)
