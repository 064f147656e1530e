"""The runner: offers one user's next few jobs to the daemon, and ends when there are none.

It has no threads, and forks only while the store is closed. It may be killed at any step.
"""

import gc
import math
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from governor.batch import store, supervisor
from governor.batch.directory import JOIN_ONLY, START_DAEMON, Directory
from governor.batch.job import State
from governor.batch.launch import Offer
from governor.core.errors import Problem
from governor.jobs import api

WINDOW = 4  # jobs that wait in the daemon's queue; the rest are only rows
MOST_OFFERED = 256  # each costs a supervisor, and jobs that sleep or are exempt never wait
ROUND_S = 1.0
IN_LINE_S = 30.0  # for a job's first answer from the daemon
IDLE_S = 5.0  # so that a script which submits and waits in turn keeps its runner and daemon
KEPT_S = 30 * 86400.0  # ended jobs and their output
PRUNE_EVERY_S = 86400.0
STOPPED = "no daemon answers; `governor wait` or the next `governor submit` starts one"

# Joins or starts a daemon. Returns the connection that keeps it alive, and its status.
Connect = Callable[[], tuple[api.Client, dict[str, Any]]]


def _join() -> tuple[api.Client, dict[str, Any]]:
    """Join a daemon as a governed shell does, but start none."""
    client = api.Client()
    return client, client.join(api.Request("shell"))


class Runner:
    def __init__(self, directory: Directory, connect: Connect, message: bytes) -> None:
        self.directory = directory
        self.connect = connect
        self.may_start_daemon = message != JOIN_ONLY
        self.client: api.Client | None = None
        self.is_our_daemon = False
        self.most_offered = MOST_OFFERED
        self.why_no_daemon = STOPPED
        self.pruned_at = -math.inf
        self.offered_at: dict[int, float] = {}  # by number, for the jobs that were offered lately

    def run(self, lock: int) -> None:
        """Work until the queue is empty. `lock` is the runner's lock, already taken."""
        gc.freeze()  # or each fork would copy the pages that a collection touches
        held: int | None = lock
        while held is not None:
            with suppress(OSError):  # a full disk
                os.pwrite(held, b"%d" % os.getpid(), 0)
            self.directory.expect_work()
            self.pipe = os.open(self.directory.pipe, os.O_RDWR | os.O_NONBLOCK)
            self._work()
            os.close(self.pipe)
            os.close(held)
            # A job that came just now has found the lock taken, and started no runner.
            held = self.directory.lock() if self.directory.pipe.exists() else None
            if not self.directory.exists():
                return

    def _work(self) -> None:
        busy_at = time.monotonic()
        while self.directory.exists():
            self._reap()
            try:
                if self._round():
                    busy_at = time.monotonic()
                elif time.monotonic() - busy_at >= IDLE_S and self._retire():
                    return
                self.directory.problem.unlink(missing_ok=True)
            except store.NewerStore:
                raise
            except (Problem, OSError) as problem:
                with suppress(OSError):
                    self.directory.problem.write_text(str(problem), errors="backslashreplace")
            self._sleep()

    def _round(self) -> bool:
        """Fill the window. Returns whether there is work."""
        while True:
            with store.opened(self.directory) as jobs:
                self._prune(jobs)
                offered, ready = jobs.in_state(State.OFFERED), jobs.ready(1)
                waiting = sum(not jobs.attempt(job).has_started() for job in offered)
                if not (offered or ready):
                    return False
                client = self._daemon()
                is_full = waiting >= WINDOW or len(offered) >= self.most_offered
                if is_full or not ready or self._has_just_come_back(ready[0].number):
                    return True
                if (taken := jobs.offer_next()) is None:
                    continue
                job, lock = taken
                offer = Offer(self.directory, job, jobs.context(job), client.spool)
            self._offer(offer, lock)
            if waiting + 1 == WINDOW:  # a job that starts will wake us
                return True
            if select.select([client.connection], [], [], 0)[0]:  # the daemon has gone
                return True

    def _has_just_come_back(self, number: int) -> bool:
        """Whether a job was offered a moment ago. On a full disk it would be so without end."""
        now = time.monotonic()
        self.offered_at = {n: at for n, at in self.offered_at.items() if now - at < ROUND_S}
        return number in self.offered_at

    def _offer(self, offer: Offer, lock: int) -> None:
        """Start a job's supervisor, and wait until the job is in line, so that jobs keep order."""

        def supervise() -> None:
            if self.client:  # so that nothing closes its descriptor's number later
                self.client.close()
            supervisor.close_all_but(lock, in_line)
            supervisor.Supervisor(offer).run(in_line)

        self.offered_at[offer.job.number] = time.monotonic()
        answered, in_line = os.pipe()
        with open(answered, "rb") as answer:
            try:
                supervisor.fork(supervise)
            finally:
                os.close(in_line)
                os.close(lock)
            select.select([answer], [], [], IN_LINE_S)

    def _daemon(self) -> api.Client:
        if self.client is None:
            # If a daemon cannot start, the user has to change something before we try again.
            may_start, self.may_start_daemon = self.may_start_daemon, False
            try:
                self.client, status = self.connect() if may_start else _join()
            except Problem as problem:
                if may_start:
                    self.why_no_daemon = str(problem)
                raise Problem(self.why_no_daemon) from None
            self.is_our_daemon, self.why_no_daemon = status["for_shells"], STOPPED
            cpus = math.ceil(status["cpus"])
            self.most_offered = cpus if status["dry_run"] else max(MOST_OFFERED, 2 * cpus)
        return self.client

    def _sleep(self) -> None:
        connections = [self.client.connection.fileno()] if self.client else []
        readable = select.select([self.pipe, *connections], [], [], ROUND_S)[0]
        if self.client and self.client.connection.fileno() in readable:
            self._hear_daemon(self.client)
        if self.pipe in readable and START_DAEMON in os.read(self.pipe, 2**16):
            self.may_start_daemon = True

    def _hear_daemon(self, client: api.Client) -> None:
        """Replace our own daemon if it has died. One that was stopped, or is another's, is not."""
        try:
            farewell = client.read().result
            if "stopped" not in farewell:
                return
            self.may_start_daemon = self.is_our_daemon and not farewell["stopped"]
        except Problem:
            self.may_start_daemon = self.is_our_daemon
        client.close()
        self.client = None

    def _retire(self) -> bool:
        with store.opened(self.directory) as jobs, jobs.transaction():
            if jobs.in_state(State.OFFERED) or jobs.ready(1):
                return False
            self.directory.pipe.unlink(missing_ok=True)
        return True

    def _prune(self, jobs: store.Store) -> None:
        if time.monotonic() - self.pruned_at >= PRUNE_EVERY_S:
            self.pruned_at = time.monotonic()
            jobs.forget(jobs.ended_before(time.time() - KEPT_S))

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def reset_signals() -> None:
    """Undo what the command that started us had inherited, as from `nohup`."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Python ignores the last two so as to get an error instead. A job gets them back as it starts.
    kept = {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}
    for number in signal.valid_signals() - kept:
        signal.signal(number, signal.SIG_DFL)
