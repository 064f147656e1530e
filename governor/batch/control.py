"""An owner's commands for their batch jobs: remove, hold, release, move and change.

A job that has yet to start is changed in the store. The daemon holds and thaws the others.
"""

import time
from itertools import dropwhile

from governor.api import api
from governor.batch import needs
from governor.batch.run import ending
from governor.batch.store import attempt, database, store
from governor.batch.store.directory import Directory
from governor.batch.store.job import PENDING, BatchJob, Options, Result, State
from governor.core.errors import Problem
from governor.linux.polling import until
from governor.report import view

WITHDRAWAL_S = 2.0  # for the daemon to hear that a job has been withdrawn, or has started
NOTICING_S = 3.0  # for a supervisor to hear of a removal, and to record the end


def _at_daemon() -> dict[str | None, view.Pending]:
    """Return this user's batch jobs in the daemon's queue, by label."""
    return {job.batch: job for job in view.queue() if job.is_own_batch_job}


class Control:
    """Carries out one command, on the jobs with these ids or names or, given None, on all."""

    def __init__(self, directory: Directory, words: list[str] | None) -> None:
        self.directory = directory
        self.words = words
        self.by_id: set[int] = set()
        self.done: list[int] = []  # the numbers of the jobs dealt with
        self.for_daemon: list[BatchJob] = []  # jobs that are for it to deal with
        self.problems: list[str] = []
        self.withdrawn: set[str] = set()
        self.at_daemon = _at_daemon()

    def _chosen(self, jobs: store.Store) -> list[BatchJob]:
        if self.words is None:
            return jobs.in_state(*PENDING)
        choice = jobs.groups.choose(self.words)
        named, self.by_id = jobs.named(choice.numbers), choice.by_id
        self.problems += [
            f"job {job.id} has ended already; see `governor history`"
            for job in named
            if job.state not in PENDING and job.number in self.by_id
        ]
        return [job for job in named if job.state in PENDING]

    def _withdraw(self, jobs: store.Store, job: BatchJob) -> bool:
        """Take back a job that has not started. An admin's hold would be lost, so it stays."""
        known = self.at_daemon.get(job.label)
        if (known and known.held_by_admin) or not jobs.withdraw(job):
            return False
        if job.state is State.OFFERED:
            self.withdrawn.add(job.label)
        return True

    def _out_of_reach(self) -> list[BatchJob]:
        """Return the jobs that run, and that the daemon has yet to hear of."""
        known = _at_daemon() if self.for_daemon else {}
        unknown = (job for job in self.for_daemon if job.label not in known)
        return [job for job in unknown if not attempt.of(self.directory, job.label).is_over()]

    def carry_out(self, operation: api.Operation, position: int = 1) -> None:
        """Change the jobs, and return when the daemon no longer lists those that were withdrawn."""
        if operation == "move":
            self._move(position)
        else:
            {"rm": self._remove, "freeze": self._hold, "thaw": self._release}[operation]()
        self.directory.resume()
        if self.withdrawn:
            until(lambda: self.withdrawn.isdisjoint(_at_daemon()), WITHDRAWAL_S)

    def set_time_limit(self, seconds: float) -> None:
        needs.check(Options(time_limit=seconds), [b""])
        with store.opened(self.directory) as jobs, jobs.transaction():
            chosen = self._chosen(jobs)
            jobs.set_time_limit(chosen, seconds)
        self.done += [job.number for job in chosen]

    def _remove(self) -> None:
        with database.using_reserve(self.directory), store.opened(self.directory) as jobs:
            with jobs.transaction():
                chosen = self._chosen(jobs)
                started = self._remove_waiting(jobs, chosen)
            while started and self._remove_started(jobs, started):
                jobs.settle()
                with jobs.transaction():  # one that failed just then may be due another try
                    ids = {job.id for job in started if job.options.retries}
                    again = [job for job in jobs.in_state(*PENDING) if job.id in ids] if ids else []
                    started = self._remove_waiting(jobs, again)
        self.done += [job.number for job in chosen]

    def _remove_waiting(self, jobs: store.Store, chosen: list[BatchJob]) -> list[BatchJob]:
        """Remove those that have not started, and return the others."""
        waiting = {job.number: job for job in chosen if jobs.withdraw(job)}
        jobs.end(waiting.values(), Result(State.REMOVED, time.time()))
        self.withdrawn |= {job.label for job in chosen if job.state is State.OFFERED}
        return [job for job in chosen if job.number not in waiting]

    def _remove_started(self, jobs: store.Store, started: list[BatchJob]) -> bool:
        """Return whether they have all ended."""
        attempts = {job.id: jobs.attempt(job) for job in started}
        alone = [(job, ending.remove(attempts[job.id])) for job in started]
        for job, start in alone:
            if start:
                ending.end_alone(job, start, State.REMOVED)
        longest = NOTICING_S + max(map(ending.over_within, started))
        until(lambda: all(each.is_over() for each in attempts.values()), longest)
        left = [id_ for id_, each in attempts.items() if not each.is_over()]
        self.problems += [
            f"job {id_} has not ended; it is in the kernel, or runs as another user" for id_ in left
        ]
        return not left

    def _hold(self) -> None:
        with store.opened(self.directory) as jobs, jobs.transaction():
            waiting = []
            for job in self._chosen(jobs):
                if self._withdraw(jobs, job):
                    waiting.append(job)
                else:
                    self.for_daemon.append(job)
            jobs.set_state(waiting, State.HELD)
        self.done += [job.number for job in waiting]
        until(lambda: not self._out_of_reach(), WITHDRAWAL_S)
        for job in self._out_of_reach():
            self.problems.append(f"job {job.id} runs, as no daemon governs it")

    def _release(self) -> None:
        with store.opened(self.directory) as jobs, jobs.transaction():
            chosen = self._chosen(jobs)
            held = [job for job in chosen if job.state is State.HELD]
            jobs.set_state(held, State.QUEUED)
            for job in chosen:
                if job.state is State.OFFERED:
                    known = self.at_daemon.get(job.label)
                    if (known and known.state == "held") or job.number in self.by_id:
                        self.for_daemon.append(job)
                elif job.state is State.QUEUED and job.number in self.by_id:
                    self.problems.append(f"job {job.id} is not held; `ctl move` brings it forward")
        self.done += [job.number for job in held]

    def _move(self, position: int) -> None:
        """Put jobs at a position among the batch jobs that wait."""
        with store.opened(self.directory) as jobs, jobs.transaction():
            chosen = {job.number for job in self._chosen(jobs)}
            waiting = [
                job
                for job in jobs.in_state(*PENDING)
                if job.state is not State.OFFERED or not jobs.attempt(job).has_started()
            ]
            moving = [job for job in waiting if job.number in chosen]
            for number in chosen & self.by_id - {job.number for job in moving}:
                raise Problem(f"job b{number} has started, so it has no place to change")
            order = [job for job in waiting if job.number not in chosen]
            order[position - 1 : position - 1] = moving
            jobs.reorder(order)
            pairs = zip(order, waiting, strict=True)
            for job, _ in dropwhile(lambda pair: pair[0] is pair[1], pairs):
                self._withdraw(jobs, job)
        self.done += [job.number for job in moving]
