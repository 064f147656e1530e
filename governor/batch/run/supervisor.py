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
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from governor.api import api
from governor.batch.run import ending, launch, task
from governor.batch.run.clock import WATCH_S, Clock
from governor.batch.run.output import RETRY_S, Output
from governor.batch.run.spawn import PASSING, Refused, Spawner
from governor.batch.run.task import Answer, Task
from governor.batch.store.attempt import Attempt, Intent, Refusal, Start
from governor.batch.store.directory import LOOK, Directory
from governor.batch.store.job import BatchJob, Result, State
from governor.core.errors import Problem
from governor.linux import children, polling, proc
from governor.report import view
from governor.shim import protocol
from governor.systemd import systemd

STOPS = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT}
SIGNALS = {signal.SIGCHLD, ending.REMOVE, *STOPS}
BRIEF_S = 0.02  # the daemon hears of a job that runs for longer
TURN_S = 0.2  # for which a place is used for one brief job after another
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
        self.trigger = directory.trigger(self.identity)
        self.children = os.open("/proc/thread-self/children", os.O_RDONLY)
        self.turn_ends, self.memory = math.inf, 0
        self.told_to_stop = -math.inf  # when; at a shutdown the job gets SIGTERM as we do
        self.is_stopped_by_systemd = False

    def run(self) -> None:
        """Do tasks until the runner has no more, or has gone, or a job leaves something behind."""
        context, has_lost_runner = None, False
        try:
            while self._await_task() and (given := task.receive_task(self.runner)):
                context = given.context or context
                assert context
                with closing(
                    Spawner(given.jobs, context, self.identity, str(self.trigger))
                ) as spawner:
                    if given.hides_gpus:
                        spawner.variables[protocol.VISIBLE_GPUS] = b""
                    answer = self._do(given, spawner)
                self.turn_ends = math.inf
                task.send(self.runner, answer)
                if answer.is_leaving:
                    break
        except (EOFError, ConnectionError):
            has_lost_runner = True
        self.trigger.unlink(missing_ok=True)
        if not self.output.is_open:
            self.output.understudy.close()
        if has_lost_runner:
            self.pause(WATCH_S)  # at a shutdown, our signal may come just after the runner's
            self.wake_runner(LOOK)

    def _do(self, given: Task, spawner: Spawner) -> Answer:
        answer, self.turn_ends = Answer(), min(self.turn_ends, time.monotonic() + TURN_S)
        self.memory = launch.peak_memory()
        for job in given.jobs:
            each = Attempt(self.directory, job.label)
            if each.last_seen or not each.take_over():
                continue
            try:
                result = (supervision := Supervision(self, given, job, each, spawner)).run()
            finally:
                each.let_go()
            if result and result.began and not job.failed_tries:
                answer.waited += max(result.began - job.submitted, 0)
            if result and not supervision.was_seen:
                answer.finished += result.state is State.FINISHED
                answer.failed += result.state is not State.FINISHED
                answer.cpu += result.cpu
            answer.is_stuck = supervision.is_stuck
            is_alone = os.pread(self.children, 64, 0) == b"%d " % self.output.understudy.pid
            answer.is_leaving = self.output.is_open or not is_alone or self.told_to_stop > -math.inf
            is_over = answer.is_leaving or answer.is_stuck or time.monotonic() >= self.turn_ends
            if is_over or not supervision.is_brief or (answer.failed and job.options.max_fails):
                break
        return answer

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
            self._hear()
        return ready

    def _hear(self) -> None:
        for number, sender in children.take_signals(self.signals):
            if number != signal.SIGCHLD:
                self.turn_ends = 0
            if number in STOPS:
                self.told_to_stop = time.monotonic()
                self.is_stopped_by_systemd |= proc.short_name(sender) == b"systemd"

    def is_shutting_down(self) -> bool:
        self.pause(0)
        return time.monotonic() - self.told_to_stop < SHUTDOWN_S

    def wake_runner(self, message: bytes) -> None:
        if not self.is_shutting_down():
            with suppress(OSError):
                self.directory.resume(message)


class Supervision:
    """Seeing one job to its end."""

    def __init__(
        self, supervisor: Supervisor, given: Task, job: BatchJob, locked: Attempt, spawner: Spawner
    ) -> None:
        self.supervisor, self.output = supervisor, supervisor.output
        self.task, self.job, self.attempt, self.spawner = given, job, locked, spawner
        self.start: Start | None = None
        self.is_brief = given.place is not None
        self.is_at_daemon = given.place is None
        self.is_stuck = False
        self.was_seen = given.place is None  # by the daemon, which has then counted it
        self.ended_as: State | None = None  # if we have ended the job

    @property
    def spools(self) -> list[Path]:
        return [Path(os.fsdecode(self.task.spool))]

    def run(self) -> Result | None:
        """Return how it has ended, or None if it has not been started here."""
        try:
            self.pid = self._start()
        except FileExistsError:
            return None
        except Refused as refused:
            result = Result(State.FAILED, time.time(), refused.reason, refused.status)
        except OSError as error:
            if error.errno in PASSING:
                self._give_back()
                return None
            result = Result(State.FAILED, time.time(), _cannot_start(error))
        else:
            result = self._result(*self._watch())
            self._finish_output(result)
            if not (self.start or self.ended_as or self.attempt.has(Refusal)):
                self._give_back()
                return None
        self._record(result)
        return result

    def _give_back(self) -> None:
        self.is_stuck = self.attempt.exists()
        with suppress(OSError):
            if self.attempt.read(Intent) == self.spawner.intent:
                self.attempt.erase(Intent)
            self.attempt.withdraw()

    def _start(self) -> int:
        if self.task.place is not None:
            self.spawner.claim(self.job, self.attempt)
        elif self.attempt.has_started():
            raise FileExistsError
        writer = self.output.begin(self.job.number, self.job.failed_tries > 0)
        try:
            if self.task.place is None:
                return children.fork(lambda: self._launch(writer), writer)
            began, ticks = time.time(), proc.ticks_now()
            pid = self.spawner.spawn(self.job, writer)
        except (OSError, Refused):
            self.output.end()
            raise
        process = (pid, ticks) if ticks == proc.ticks_now() else launch.identity(pid)
        us = self.supervisor
        self.start = Start(proc.THIS_BOOT, process, us.identity, began, us.memory)
        with suppress(OSError):  # the disk is full
            self.attempt.write(self.start)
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
        deadline, ready = time.monotonic() + seconds, list[int]()
        while True:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    return os.waitstatus_to_exitcode(ended[1]), ended[2]
            is_told = self.supervisor.signals in ready and self.attempt.has(Refusal)
            if is_told or (left := deadline - time.monotonic()) <= 0:
                return None
            pause = min(left, RETRY_S) if self.output.unwritten else left
            ready = self.supervisor.pause(pause, *self.output.descriptors)
            if self.output.source in ready or self.output.unwritten:
                self.output.copy()

    def _watch(self) -> tuple[int, resource.struct_rusage]:
        """Wait for the job's process to end."""
        if self.is_brief and (ended := self._await_end(BRIEF_S)):
            return ended
        self.is_brief = False
        self.spawner.end_reservation()
        clock = self.clock = Clock(self.pid, self.spools, self.job.time_limit)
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
            clock.change(self.attempt.time_limit())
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
            signalled = ending.begin(
                self.job, self.pid, state, self.spools, lambda: [us] if us else []
            )
            self._copy_until(signalled.is_over, ending.over_within(self.job))

    def _copy_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        for pause in polling.pauses(seconds):
            if is_done():
                return
            self.supervisor.pause(pause, *self.output.descriptors)
            self.output.copy()

    def _finish_output(self, result: Result) -> None:
        output = self.output
        while not output.end():
            self.supervisor.pause(RETRY_S)
            output.is_wanted &= not self._is_removed()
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
            result.gpu, self.was_seen = entry.gpu, True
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
                self.attempt.write(result)
                return None if self.is_brief else self.attempt.sync()
            except OSError:
                time.sleep(REVIVE_S)


def _cannot_start(error: OSError) -> str:
    return f"it could not be started: {error.strerror}"
