"""A runner: it offers one user's next few jobs to the daemon, and ends when there are none.

It has no threads, and forks only while the store is closed. It may be killed at any step.
"""

import gc
import math
import os
import select
import signal
import time
from contextlib import ExitStack, suppress
from functools import partial

from cachetools import TTLCache

from governor.api import api
from governor.api.link import Link
from governor.batch.run import stand_in, supervisor
from governor.batch.run.backlog import Backlog
from governor.batch.run.launch import Offer
from governor.batch.run.lineup import Hindrances, Lineup
from governor.batch.store import store
from governor.batch.store.attempt import Start
from governor.batch.store.database import PassingProblem, StoreProblem
from governor.batch.store.directory import JOIN_ONLY, START_DAEMON, Directory
from governor.batch.store.job import BatchJob, State
from governor.batch.store.post import Post
from governor.core.errors import Problem

MOST_OFFERED = 256  # each costs a supervisor, and jobs that sleep or are exempt never wait
ROUND_S = 1.0
IN_LINE_S = 30.0  # for a job's first answer from the daemon
IDLE_S = 5.0  # so that a script which submits and waits in turn keeps its runner and daemon
KEPT_S = 30 * 86400.0  # ended jobs and their output
PRUNE_EVERY_S = 86400.0
STOPPED = "no daemon answers; `governor wait` or the next `governor submit` starts one"


class Runner:
    def __init__(self, directory: Directory, post: Post, message: bytes) -> None:
        self.directory = directory
        self.post = post
        self.lineup = Lineup(directory, post.key)
        self.backlog = Backlog(directory)
        self.has_complained = True  # an earlier runner may have
        self.link = Link(api.Request("shell"))
        self.link.may_start = message != JOIN_ONLY
        self.why_no_daemon = STOPPED
        self.pruned_at = self.checked_at = -math.inf
        self.has_offered = False  # in the last round, so that there may be room for more
        self.offered_at: TTLCache[int, float] = TTLCache(math.inf, ROUND_S)  # by number

    def run(self, lock: int) -> None:
        """Work until there is no job for this runner. `lock` is its post's, already taken."""
        gc.freeze()  # or each fork would copy the pages that a collection touches
        self.post.sign(lock, os.getpid())
        self.post.open()
        self.pipe = os.open(self.post.pipe, os.O_RDWR | os.O_NONBLOCK)
        self.directory.machines.mark_in_use(self.directory.path.name)
        busy_at = worked_at = time.monotonic()
        while self.directory.exists() and self.post.is_held_by(lock):
            self._reap()
            try:
                if time.monotonic() - busy_at >= IDLE_S:
                    busy_at = time.monotonic()
                    if self._retire():
                        return
                if time.monotonic() - self.checked_at >= ROUND_S:
                    self.checked_at = time.monotonic()
                    self._replace_supervisors()
                if self._round():
                    busy_at = time.monotonic()
                worked_at = time.monotonic()
                if self.has_complained:
                    self.has_complained = False
                    self.directory.problem.unlink(missing_ok=True)
            except (Problem, OSError) as problem:
                self._complain(str(problem))
                is_lasting = type(problem) is not PassingProblem and isinstance(
                    problem, StoreProblem
                )
                if is_lasting and time.monotonic() - worked_at >= IDLE_S:
                    return  # the post stays open, so the next command tries again
            self._sleep()

    def _complain(self, message: str) -> None:
        self.has_complained = True
        with suppress(OSError):
            self.directory.problem.write_text(message, errors="backslashreplace")

    def _round(self) -> bool:
        """Offer the jobs that are due. Returns whether one of this post's own is under way."""
        with store.opened(self.directory) as jobs:
            self._tidy(jobs)
            jobs.release_due()
            if not jobs.has_work():
                self.backlog.withdraw()
                return False
            spool = self._daemon().spool
            hindered = self.backlog.report(jobs, spool)
            earlier, places = jobs.in_state(State.OFFERED), jobs.groups.places()
            room = self._most_offered() - len(earlier)
            new = jobs.offer(partial(self._choose, jobs, hindered), room)
        with ExitStack() as locks:
            for each in new:
                locks.callback(os.close, each.lock)
            for job, context, lock in new:
                has_place = job.lane.name in places
                self._start(
                    Offer(self.directory, job, context, spool, job.program, has_place), lock
                )
        self.has_offered = bool(new)
        return bool(new) or any(job.lane.post == self.post.key for job in earlier)

    def _choose(self, jobs: store.Store, hindered: Hindrances) -> BatchJob | None:
        """Pick the next job, unless it has just come back. On a full disk it would without end."""
        job = self.lineup.choose(jobs, hindered)
        return None if job is None or job.number in self.offered_at else job

    def _start(self, offer: Offer, lock: int) -> None:
        """Start a job's supervisor. Return when the daemon has answered it, to keep the order."""

        def supervise() -> None:
            self.link.close()  # so that nothing closes its descriptor's number later
            supervisor.close_all_but(lock, in_line)
            supervisor.Supervisor(offer, in_line).run()

        self.offered_at[offer.job.number] = time.monotonic()
        answered, in_line = os.pipe()
        with open(answered), open(in_line, "w") as ours:
            supervisor.fork(supervise)
            ours.close()
            select.select([answered], [], [], IN_LINE_S)

    def _replace_supervisors(self) -> None:
        """Give a stand-in to each job that has outlived its supervisor."""
        with store.opened(self.directory) as jobs:
            offered = [(job, jobs.attempt(job)) for job in jobs.in_state(State.OFFERED)]
        for job, attempt in offered:
            if (start := attempt.read(Start)) and (lock := attempt.take_over()) is not None:
                try:
                    if start.is_alive():
                        supervisor.fork(partial(self._stand_in, job, start, lock))
                finally:
                    os.close(lock)

    def _stand_in(self, job: BatchJob, start: Start, lock: int) -> None:
        spools = [self.link.client.spool] if self.link.client else None
        self.link.close()
        supervisor.close_all_but(lock)
        stand_in.run(self.directory, job, start, spools)

    def _daemon(self) -> api.Client:
        try:
            client = self.link.connect()
        except Problem as problem:
            if self.link.may_start:
                self.why_no_daemon = str(problem)
            raise Problem(self.why_no_daemon) from None
        finally:
            # If a daemon cannot start, the user has to change something before we try again.
            self.link.may_start = False
        self.why_no_daemon = STOPPED
        return client

    def _most_offered(self) -> int:
        cpus: int = math.ceil(self.link.status["cpus"])
        return cpus if self.link.status["dry_run"] else max(MOST_OFFERED, 2 * cpus)

    def _sleep(self) -> None:
        client = self.link.client
        watched = [self.pipe, *([client.connection.fileno()] if client else [])]
        pause, self.has_offered = 0 if self.has_offered else ROUND_S, False
        readable = select.select(watched, [], [], pause)[0]
        if client and watched[1] in readable and self.link.hear(client).get("stopped"):
            self.backlog.is_held = False  # `ctl stop` ends every hold
        if self.pipe in readable and START_DAEMON in os.read(self.pipe, 2**16):
            self.link.may_start = True

    def _retire(self) -> bool:
        """Close the post if it has no work. A `submit` opens it inside a transaction too."""
        with store.opened(self.directory) as jobs, jobs.transaction():
            if not jobs.has_work():
                for post in self.directory.posts():
                    if post.key != self.post.key and not post.is_attended():
                        post.close()
            elif None in (harms := self.lineup.harms(jobs)):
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
