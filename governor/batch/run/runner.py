"""A runner: it sees one user's jobs started as the daemon allows, and ends when there are none.

It has no threads, and forks only while the store is closed. It may be killed at any step.
"""

import gc
import math
import os
import select
import signal
import time
from contextlib import suppress

from governor.batch.run.crew import Crew
from governor.batch.run.daemon_line import DaemonLine
from governor.batch.run.dispatch import Dispatch
from governor.batch.run.ending import REMOVE
from governor.batch.run.stock import Stock
from governor.batch.store import store
from governor.batch.store.database import PassingProblem, StoreProblem
from governor.batch.store.directory import JOIN_ONLY, START_DAEMON, Directory
from governor.batch.store.job import State
from governor.batch.store.post import Post
from governor.core.errors import Problem

ROUND_S = 1.0  # between looks at the store, if nothing happens
BRIEF_ROUND_S = 0.1  # while one brief job follows another
IDLE_S = 5.0  # so that a script which submits and waits in turn keeps its runner and daemon
KEPT_S = 30 * 86400.0  # ended jobs and their output
PRUNE_EVERY_S = 86400.0
HELD = "an admin holds your batch jobs, until `governor ctl thaw`"


class Runner:
    def __init__(self, directory: Directory, post: Post, message: bytes) -> None:
        self.directory, self.post = directory, post
        self.poll = select.poll()
        self.stock, self.crew = Stock(directory, post.key), Crew(directory, self.poll)
        self.line = DaemonLine(directory, self.poll, may_start=message != JOIN_ONLY)
        self.dispatch = Dispatch(self.stock, self.crew, self.line)
        self.has_complained = True  # an earlier runner may have
        self.due = 0.0  # the time of the next round
        self.pruned_at = self.checked_at = self.came_back_at = -math.inf
        self.busy_at = self.worked_at = time.monotonic()

    def run(self, lock: int) -> None:
        """Work until there is no job for this runner. `lock` is its post's, already taken."""
        gc.freeze()  # or each fork would copy the pages that a collection touches
        self.post.sign(lock, os.getpid())
        self.post.open()
        self.pipe = os.open(self.post.pipe, os.O_RDWR | os.O_NONBLOCK)
        self.poll.register(self.pipe, select.POLLIN)
        self.directory.machines.mark_in_use(self.directory.path.name)
        try:
            while self._step(lock):
                pass
        finally:
            self.stock.keep_only(())
            self.crew.close()

    def _step(self, lock: int) -> bool:
        """Wait for something to happen, act on it, and return whether to go on."""
        dispatch = self.dispatch
        try:
            self._listen()
            dispatch.start_jobs()
            if time.monotonic() >= self.due:
                self.due = time.monotonic() + ROUND_S
                if not (self.directory.exists() and self.post.is_held_by(lock) and self._round()):
                    return False
                dispatch.start_jobs()  # those that `--max-fails` has kept waiting for the round
        except (Problem, OSError) as problem:
            self._complain(str(problem))
            is_lasting = isinstance(problem, StoreProblem) and type(problem) is not PassingProblem
            if is_lasting and time.monotonic() - self.worked_at >= IDLE_S:
                return False  # the post stays open, so the next command tries again
        dispatch.report()
        return True

    def _listen(self) -> None:
        for descriptor, _ in self.poll.poll(1000 * max(self.due - time.monotonic(), 0)):
            if descriptor == self.pipe:
                self.line.link.may_start |= START_DAEMON in os.read(self.pipe, 2**16)
                self.due = 0
            elif descriptor == self.line.descriptor:
                if sum(map(self.dispatch.obey, self.line.hear())) or not self.line.is_open:
                    self.due = 0
                if not self.line.is_open:
                    self.dispatch.start_afresh()
            else:
                self._hear_supervisor(descriptor)

    def _hear_supervisor(self, descriptor: int) -> None:
        done, answer = self.crew.hear(descriptor)
        self.due = 0
        if done:
            self.dispatch.note_end(done, answer)
        if answer.is_stuck:
            self.came_back_at = time.monotonic()

    def _complain(self, message: str) -> None:
        self.has_complained = True
        with suppress(OSError):
            self.directory.problem.write_text(message, errors="backslashreplace")

    def _round(self) -> bool:
        """Store results, and take up the jobs that are due. Returns whether to go on."""
        now = time.monotonic()
        if now - self.busy_at >= IDLE_S:
            self.busy_at = now
            if self._retire():
                return False
        is_check_due, unsupervised = now - self.checked_at >= ROUND_S, []
        with store.opened(self.directory, settles=False) as jobs:
            self.dispatch.take_stock(jobs.offered())
            jobs.settle(self.stock.offers)
            self._tidy(jobs)
            jobs.release_due()
            has_work = jobs.has_work()
            # On a full disk, jobs would come back and be taken up without end.
            self.dispatch.follow(jobs, may_refill=has_work and now - self.came_back_at >= ROUND_S)
            if is_check_due:
                self.checked_at = now
                jobs.delete_old_attempts()
                offered = jobs.in_state(State.OFFERED)
                unsupervised = [job for job in offered if job.label not in self.stock.offers]
        if self.stock.offers or any(job.lane.post == self.post.key for job in unsupervised):
            self.busy_at = now
        for job in unsupervised:
            self.crew.stand_in_for(job, self.line.spools)
        self.crew.review(has_work and is_check_due)
        if self.dispatch.brief:
            self.due = min(self.due, now + BRIEF_ROUND_S)
        if has_work:
            self.line.open()
            if self.dispatch.is_held:
                raise Problem(HELD)
        self.worked_at = now
        if self.has_complained:
            self.has_complained = False
            self.directory.problem.unlink(missing_ok=True)
        return True

    def _retire(self) -> bool:
        """Close the post if it has no work. A `submit` opens it inside a transaction too."""
        with store.opened(self.directory) as jobs, jobs.transaction():
            if not jobs.has_work():
                for post in self.directory.posts():
                    if post.key != self.post.key and not post.is_attended():
                        post.close()
            elif None in (harms := self.stock.harms(jobs)):
                return False
            elif harms:
                self._complain(
                    f"the runner had a {harms.pop()} that the jobs should not have; "
                    "run `governor wait` where you submitted them"
                )
            self.post.close()
        return True

    def _tidy(self, jobs: store.Store) -> None:
        if time.monotonic() - self.pruned_at >= PRUNE_EVERY_S:
            self.pruned_at = time.monotonic()
            jobs.fail_stateless()
            self.crew.delete_triggers()
            jobs.forget(jobs.ended_before(time.time() - KEPT_S))


def reset_signals() -> None:
    """Undo what the command that started us had inherited, as from `nohup`."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [REMOVE])  # a supervisor may get it as it starts
    # Python ignores the last two so as to get an error instead. A job gets them back as it starts.
    kept = {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}
    for number in signal.valid_signals() - kept:
        signal.signal(number, signal.SIG_DFL)
