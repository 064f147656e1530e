"""The parent of one batch job after another: it keeps the time limit, and records each end.

It is forked from the runner, so that the runner's death loses nothing.
"""

import math
import os
import resource
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from governor.api import api
from governor.batch.run import ending, launch, task
from governor.batch.run.clock import WATCH_S, Clock
from governor.batch.run.output import RETRY_S, Output
from governor.batch.run.spawn import PASSING, Refused, Spawner
from governor.batch.run.task import Answer, Task
from governor.batch.store.attempt import Attempt, Refusal, Start
from governor.batch.store.directory import LOOK, Directory
from governor.batch.store.job import Result, State
from governor.core.errors import Problem
from governor.linux import children, proc
from governor.linux.endings import OVER_WITHIN_S
from governor.report import view
from governor.systemd import systemd

STOPS = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT}
SIGNALS = {signal.SIGCHLD, ending.REMOVE, *STOPS}
BRIEF_S = 0.02  # the daemon hears of a job that runs for longer
REVIVE_S = 2.0  # between checks that there is a runner
SHUTDOWN_S = 100.0  # systemd sends SIGKILL 90 s after SIGTERM
MEMORY_SLACK = 2**20  # bytes that the launch may use after it has measured itself

msgspec.json.Decoder(view.Ended)  # studies the type now, so that each supervisor need not


class Supervisor:
    def __init__(self, directory: Directory, runner: socket.socket) -> None:
        self.directory, self.runner = directory, runner
        self.signals = children.block_and_watch(SIGNALS)
        children.adopt_orphans()  # so that a job's whole tree can be ended
        self.identity = launch.identity(os.getpid())
        self.output = Output(directory)
        self.told_to_stop = -math.inf  # when; at a shutdown the job gets SIGTERM as we do
        self.is_stopped_by_systemd = False

    def run(self) -> None:
        """Do tasks until the runner has no more, or has gone, or a job leaves something behind."""
        spawner, is_clear, is_answered = None, True, True
        while self._await_task():
            if isinstance(received := task.receive(self.runner), bool):
                is_answered = received
                break
            given, lock = received
            spawner = Spawner(given.context) if given.context else spawner
            assert spawner
            answer = Supervision(self, given, spawner).run()
            os.close(lock)
            is_clear = not self.output.is_open
            is_alone = proc.children(os.getpid()) == [self.output.understudy.pid]
            if not (is_clear and is_alone) or self.told_to_stop > -math.inf:
                answer |= Answer.LEAVING
            try:
                self.runner.send(bytes([answer]))
            except OSError:
                is_answered = False
            if Answer.LEAVING in answer or not is_answered:
                break
        if is_clear:
            self.output.understudy.close()
        if not is_answered:
            self.pause(WATCH_S)  # at a shutdown, our signal may come just after the runner's
            self.wake_runner(LOOK)

    def _await_task(self) -> bool:
        while self.told_to_stop == -math.inf:
            if self.runner.fileno() in self.pause(None, self.runner.fileno()):
                return True
        return False

    def pause(self, seconds: float | None, *descriptors: int) -> list[int]:
        """Wait for a signal or a descriptor, and return the descriptors that are ready."""
        poll = select.poll()
        for descriptor in (self.signals, *descriptors):
            poll.register(descriptor, select.POLLIN)
        ready = [each for each, _ in poll.poll(None if seconds is None else 1000 * seconds)]
        if self.signals in ready:
            self._hear(SIGNALS)
        return ready

    def _hear(self, numbers: set[signal.Signals]) -> None:
        while received := signal.sigtimedwait(numbers, 0):
            if received.si_signo in STOPS:
                self.told_to_stop = time.monotonic()
                self.is_stopped_by_systemd |= proc.short_name(received.si_pid) == b"systemd"

    def is_shutting_down(self) -> bool:
        self._hear(STOPS)
        return time.monotonic() - self.told_to_stop < SHUTDOWN_S

    def wake_runner(self, message: bytes) -> None:
        if not self.is_shutting_down():
            with suppress(OSError):
                self.directory.resume(message)


class Supervision:
    """Seeing one job to its end."""

    def __init__(self, supervisor: Supervisor, given: Task, spawner: Spawner) -> None:
        self.supervisor, self.output = supervisor, supervisor.output
        self.task, self.job, self.spawner = given, given.job, spawner
        self.attempt = Attempt(supervisor.directory, self.job.label)
        self.start: Start | None = None
        self.is_brief = given.place is not None
        self.is_at_daemon = given.place is None
        self.ended_as: State | None = None  # if we have ended the job

    @property
    def spools(self) -> list[Path]:
        return [Path(os.fsdecode(self.task.spool))]

    def run(self) -> Answer:
        try:
            self.pid = self._start()
        except Refused as refused:
            reason = refused.reason[: launch.MAX_REASON]
            result = Result(State.FAILED, time.time(), reason, refused.status)
        except OSError as error:
            if not self.attempt.exists():
                return Answer(0)
            if error.errno in PASSING:
                return Answer.STUCK
            result = Result(State.FAILED, time.time(), _cannot_start(error))
        else:
            result = self._result(*self._watch())
            self._finish_output(result)
            if not (self.start or self.ended_as):
                was_wanted = self.attempt.exists()
                if self.attempt.withdraw():
                    return Answer.STUCK if was_wanted else Answer(0)
        self._record(result)
        answer = Answer.BRIEF if self.is_brief else Answer(0)
        return answer if result.state is State.FINISHED else answer | Answer.FAILED

    def _start(self) -> int:
        writer = self.output.begin(self.job.number, self.job.failed_tries > 0)
        try:
            if self.task.place is None:
                return children.fork(lambda: self._launch(writer), writer)
            began, pid = time.time(), self.spawner.spawn(self.job, self.attempt, writer)
        except (OSError, Refused):
            self.output.is_open = False
            raise
        finally:
            os.close(writer)
        self.start = launch.start_of(pid, self.supervisor.identity, began)
        with suppress(OSError):  # the disk is full
            self.attempt.write(self.start, is_durable=False)
        return pid

    def _launch(self, writer: int) -> None:
        os.setsid()  # or a script's `kill 0` would reach other jobs
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        os.close(writer)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        turn = launch.Launch(self.supervisor.directory, self.task, self.supervisor.identity)
        try:
            turn.run(self.spawner.context)
        except OSError as error:
            if error.errno not in PASSING:
                with suppress(OSError):  # it has been withdrawn
                    turn.refuse(_cannot_start(error))

    def _await_end(self, seconds: float) -> tuple[int, resource.struct_rusage] | None:
        """Copy the output until the job ends, this time has passed, or it is to be removed."""
        deadline = time.monotonic() + seconds
        while True:
            left = max(min(deadline - time.monotonic(), RETRY_S), 0)
            ready = self.supervisor.pause(left, *self.output.descriptors)
            if self.output.source in ready or self.output.unwritten:
                self.output.copy()
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    return os.waitstatus_to_exitcode(ended[1]), ended[2]
            is_told = self.supervisor.signals in ready and self.attempt.has(Refusal)
            if is_told or time.monotonic() >= deadline:
                return None

    def _watch(self) -> tuple[int, resource.struct_rusage]:
        """Wait for the job's process to end."""
        if self.is_brief and (ended := self._await_end(BRIEF_S)):
            return ended
        self.is_brief = False
        clock = self.clock = Clock(self.pid, self.spools, self.job.options.time_limit)
        revived = time.monotonic()
        while True:
            self.is_at_daemon = self.is_at_daemon or task.tell_daemon(
                self.job, self.pid, self.task.has_place, self.task.place or "", self.spools
            )
            had_started = self.start is not None
            if self.task.place is None:  # it waits, or has come back from Slurm
                self.start = self.attempt.read(Start)
            if not (had_started or self.start or self.attempt.exists()):
                os.kill(self.pid, signal.SIGKILL)  # it has been withdrawn
            if self._is_removed():
                self._end(State.REMOVED)
            elif not (had_started and self.start):
                clock.reset()
            elif clock.is_needed and clock.is_up():
                self._end(State.TIMED_OUT)
            if time.monotonic() - revived >= REVIVE_S:
                revived = time.monotonic()
                self.supervisor.wake_runner(b"")
            is_calm = self.start and self.is_at_daemon and not clock.is_needed
            if ended := self._await_end(REVIVE_S if is_calm else WATCH_S):
                return ended

    def _is_removed(self) -> bool:
        refusal = self.attempt.read(Refusal)
        return refusal is not None and refusal.state is State.REMOVED

    def _end(self, state: State) -> None:
        if self.ended_as is None and proc.find(self.pid):
            self.ended_as, self.output.is_wanted = state, False
            us = proc.find(os.getpid())
            signalled = ending.begin(self.pid, state, self.spools, lambda: [us] if us else [])
            self._copy_until(signalled.is_over, OVER_WITHIN_S)
            os.kill(os.getpid(), signal.SIGCHLD)  # the wait has taken the real one

    def _copy_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and time.monotonic() < deadline:
            self.supervisor.pause(BRIEF_S, *self.output.descriptors)
            self.output.copy()

    def _finish_output(self, result: Result) -> None:
        output = self.output
        while not output.copy():
            self.supervisor.pause(RETRY_S)
            output.is_wanted &= not self._is_removed()
        output.copy()  # to see whether anything can still write
        if output.error and not result.reason:
            result.reason = f"some of its output was lost: {output.error}"
        if self.job.is_tried_again_after(result):
            tries = f"try {self.job.failed_tries + 1} of {self.job.options.retries + 1}"
            output.remark(f"{tries} {result.describe()}")

    def _was_interrupted(self, status: int) -> bool:
        """Whether a shutdown or a logout has ended the job. A stray signal is neither.

        A job that handles SIGTERM may exit with any status. In the job tree it has a scope of its
        own, which systemd can stop before ours.
        """
        supervisor = self.supervisor
        if supervisor.is_shutting_down() and -status in (*STOPS, signal.SIGKILL):
            return True
        return supervisor.is_stopped_by_systemd or (not self.is_brief and systemd.is_stopping())

    def _daemons_entry(self) -> view.Ended | None:
        """Return what the daemon has measured, if it is there to ask."""
        with suppress(Problem):
            entries = view.ended(api.ask(api.Request("history", [self.pid]), self.spools))
            return next((entry for entry in entries if entry.batch == self.job.label), None)
        return None

    def _result(self, status: int, usage: resource.struct_rusage) -> Result:
        result = Result(State.FAILED if status else State.FINISHED, time.time(), status=status)
        if self.task.place is None:
            self.start = self.attempt.read(Start)
        if not self.is_brief and (refusal := self.attempt.read(Refusal)):
            result.state, result.reason = refusal.state, refusal.reason
        if (start := self.start) is None:
            result.state = self.ended_as or result.state
            return result
        result.pid, result.began = self.pid, start.began
        if entry := None if self.is_brief else self._daemons_entry():
            result.frozen, result.slurm_id = entry.frozen, entry.slurm_id
            result.cpu, result.peak_memory = entry.cpu, entry.peak_memory
            result.gpu = entry.gpu
        result.cpu = round(max(usage.ru_utime + usage.ru_stime, result.cpu), 3)
        # The kernel's figure is exact, but is for one process, and includes what that was before.
        largest = usage.ru_maxrss * 1024
        if largest > start.memory + MEMORY_SLACK and not result.slurm_id:
            result.peak_memory = max(result.peak_memory, largest)
        if self.ended_as:
            result.state = self.ended_as
        elif status and self._was_interrupted(status):
            result.state, result.reason = State.INTERRUPTED, "a shutdown or logout ended it"
        elif entry and entry.outcome == State.OUT_OF_MEMORY:  # also if it handled our SIGTERM
            result.state = State.OUT_OF_MEMORY
        elif status and entry and entry.outcome == State.REMOVED:
            result.state = State.REMOVED
        if result.state is State.TIMED_OUT:
            result.reason = self.clock.reason()
        return result

    def _record(self, result: Result) -> None:
        """Write the result. On a full disk, keep it until there is room.

        That of a brief job need not be synced, since the runner is about to store it.
        """
        while True:
            try:
                return self.attempt.write(result, is_durable=not self.is_brief)
            except (FileNotFoundError, FileExistsError):
                return None
            except OSError:
                time.sleep(REVIVE_S)


def _cannot_start(error: OSError) -> str:
    return f"it could not be started: {error.strerror}"
