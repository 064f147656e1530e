"""Every job, and the one place where a change of state reaches the spool and the kernel.

The order is what makes a crash safe: the record is written before a freeze, and after a thaw.
"""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from governor import freezer, lineage, proc, protocol, recovery
from governor.exits import Exits
from governor.job import Event, Job, State
from governor.lifeline import Lifeline
from governor.policy import Policy
from governor.policy.model import Action
from governor.sensors import Sensors
from governor.spool import Spool, log

# A frozen process has to be polled for signals. Further shims only sleep, which needs no polling.
MAX_FROZEN_SHIMS = 256
KILL_AFTER_S = 5.0  # what a removed job gets for cleaning up
COMPLAIN_EVERY_S = 60.0

Listener = Callable[[Job], None]


class Registry:
    def __init__(self, spool: Spool, policy: Policy, grace: float, dry_run: bool) -> None:
        self.spool = spool
        self.policy = policy
        self.dry_run = dry_run
        self.jobs: dict[int, Job] = {}
        self.per_user: Counter[int] = Counter()
        self.paused: set[Job] = set()  # told to freeze
        self.why: dict[Job, str] = {}  # the reason for each started job's last change
        self.freezers = freezer.Freezers()
        self.sensors = Sensors(self.freezers)
        self.exits = Exits(self.finish)
        self.lifeline = Lifeline(spool, grace)
        self.on_change: list[Listener] = []
        self.on_end: list[Listener] = []
        self.cleanups: set[asyncio.Future[None]] = set()
        self.asking: int | None = None  # the shim being answered, which needs no waking
        self.complained_at = -COMPLAIN_EVERY_S

    def __contains__(self, job: Job) -> bool:
        return self.jobs.get(job.pid) is job

    def add(self, job: Job) -> None:
        """Take in a job. `settle` must follow, unless the job is admitted first."""
        if job.pid in self.jobs:  # the pid has been reused before we heard of the exit
            self.finish(self.jobs[job.pid])
        self.jobs[job.pid] = job
        self.per_user[job.uid] += 1
        self.freezers.trees.track(job)
        self.sensors.track(job)
        self.exits.watch(job)
        self.policy.enter(job, time.monotonic())
        self._changed(job)

    def adopt(self, job: Job) -> None:
        """Take over a job from an earlier daemon, which may have died at any step."""
        if self.dry_run or not proc.find(job.pid, job.start):
            job.removed = False
            recovery.release(job)
            self.spool.delete(job.pid, job.start)
            return
        job.suspended = False
        self.add(job)
        self.notice_launch(job)
        self.notice_departure(job)
        if job.removed:
            self.remove(job)
        elif job.state in (State.RUNNING, State.REMOTE):
            self._thaw(job)
        else:
            self.lifeline.arm()
            self.lifeline.note(job)
            self.freeze(job)

    def notice_launch(self, job: Job) -> None:
        """A shim that got no answer has run by itself. It is a started job, in its old state."""
        if not job.launched and not recovery.is_shim(job):
            with self.changing(job):
                job.shim_image = None
            if job.state is State.REMOTE:
                self.take_back(job)
            if job.state is State.QUEUED:
                self.admit(job, "it started while no daemon answered")

    def notice_departure(self, job: Job) -> None:
        """A job can move to another cgroup, as a snap does. From then on signals govern it."""
        folder = job.cgroup
        if folder and job.pid not in freezer.pids_in(folder) and proc.find(job.pid, job.start):
            self.unfreeze(job)
            job.cgroup, job.preemptible = None, lineage.may_stop(job.pid)
            self.freezers.trees.forget(job)
            self.freezers.trees.track(job)
            self._dissolve(job, folder)
            self.record(job)

    def with_inner(self, jobs: list[Job]) -> list[Job]:
        """These jobs and those started inside them, at any depth, in queue order."""
        inner: dict[tuple[int | None, tuple[int, int]], list[Job]] = {}
        for job in self.jobs.values():
            inner.setdefault((job.outer, job.seniority), []).append(job)
        found = list(jobs)
        for job in found:
            found += inner.pop((job.pid, job.seniority), [])
        return sorted(set(found), key=lambda job: job.rank)

    @contextmanager
    def changing(self, job: Job) -> Iterator[None]:
        """Around any change that bears on a job's place with the policy."""
        self.policy.withdraw(job)
        try:
            yield
        finally:
            self.policy.enter(job, time.monotonic())
            self._changed(job)

    def _changed(self, job: Job) -> None:
        for listener in self.on_change:
            listener(job)

    def _apply(self, job: Job, event: Event, reason: str) -> None:
        if self.dry_run and job.pid != self.asking:
            verb = "run" if event is Event.ADMIT else "freeze"
            log.info("would %s job %d (%s): %s", verb, job.pid, job.program, reason)
        with self.changing(job):
            job.apply(event, time.monotonic())
            job.suspended = False
        self.why[job] = reason

    def rehearse_wait(self, job: Job) -> None:
        if self.dry_run and job.state is State.QUEUED:
            reason = self.policy.reason(job, time.monotonic())
            log.info("would queue job %d (%s): %s", job.pid, job.program, reason)

    def carry_out(self, action: Action) -> None:
        job = action.job
        if action.event is Event.PREEMPT:
            self.pause(job, Event.PREEMPT, action.reason)
        elif self.is_suspended(job):
            with self.changing(job):
                job.suspended = True
        else:
            job.pinned |= action.pin
            self.admit(job, action.reason)

    def is_suspended(self, job: Job) -> bool:
        if (job.pid, job.start) in job.stopped_by_us or job.pid == self.asking:
            return False
        process = proc.find(job.pid, job.start)
        return process is not None and process.stopped

    def admit(self, job: Job, reason: str) -> None:
        if job.can(Event.ADMIT):
            self._apply(job, Event.ADMIT, reason)
            self.exits.watch(job)
        if job.pid != self.asking:
            self._thaw(job)
            self.record(job)
            self.lifeline.forget(job)

    def pause(self, job: Job, event: Event, reason: str) -> bool:
        """Preempt or hold a job. If that cannot be recorded, the job runs instead."""
        if job.can(event):
            self._apply(job, event, reason)
        return self.settle(job)

    def overflow(self, job: Job) -> None:
        """The shim wakes, asks, and is told to go to Slurm."""
        self._apply(job, Event.OVERFLOW, "it is being submitted to Slurm")
        self.record(job)
        self._thaw(job)

    def take_back(self, job: Job) -> None:
        """Slurm did not start the job. Its shim is asking for a turn here again."""
        self._apply(job, Event.RETURN, "")

    def hold(self, job: Job) -> bool:
        job.pinned = False
        return self.pause(job, Event.HOLD, "held by an admin")

    def settle(self, job: Job) -> bool:
        """Record a job that is not to run, and freeze it."""
        if not self.secure(job):
            return False
        self.freeze(job)
        return job.state is not State.RUNNING

    def secure(self, job: Job) -> bool:
        """Make sure that a job about to wait can be found again, or else let it run."""
        self.lifeline.arm()
        self.lifeline.note(job)
        if self.record(job):
            return True
        self._give_way(job, "its record cannot be written")
        return False

    def _give_way(self, job: Job, reason: str) -> None:
        job.preemptible = False
        self.admit(job, reason)

    def freeze(self, job: Job) -> None:
        if self.dry_run or job.state in (State.RUNNING, State.REMOTE) or job.pid == self.asking:
            return
        if job.launched:
            self.notice_departure(job)
        # A shim with a timeout has to stay awake to keep it; one under signals sleeps by itself.
        room = job in self.paused or len(self.paused) < MAX_FROZEN_SHIMS
        if not job.launched and (job.has_timeout or not job.cgroup or not room):
            self.unfreeze(job)
            return
        if not (job.cgroup or job.state is State.HELD or lineage.may_stop(job.pid)):
            self._give_way(job, "a shell would see it stop")
            return
        self.paused.add(job)
        try:
            self.freezers.of(job).freeze(job, self._record_stops)
        except OSError as error:
            self._complain(f"cannot freeze job {job.pid}: {error}")
            self._give_way(job, "it cannot be frozen")

    def unfreeze(self, job: Job) -> None:
        """Thaw without a change of state."""
        self.paused.discard(job)
        with recovery.carrying_on(job.pid):
            self.freezers.of(job).thaw(job)

    def _thaw(self, job: Job) -> None:
        self.unfreeze(job)
        if not job.launched:
            self.exits.send(job, protocol.WAKE)

    def _record_stops(self, job: Job) -> None:
        self.lifeline.note(job)
        self.spool.save(job)

    def record(self, job: Job) -> bool:
        try:
            if not self.dry_run:
                self.spool.save(job)
        except OSError as error:
            self._complain(
                f"cannot write to {self.spool.jobs}: {error.strerror}; new jobs run at once"
            )
            return False
        return True

    def _complain(self, message: str) -> None:
        if time.monotonic() - self.complained_at >= COMPLAIN_EVERY_S:
            self.complained_at = time.monotonic()
            log.error("%s", message)

    def remove(self, job: Job) -> None:
        job.removed = job.pinned = True
        self.record(job)
        self.notice_launch(job)
        self.notice_departure(job)
        told = recovery.terminate(job, self.freezers.of(job), signal.SIGTERM)
        self.admit(job, "it is being removed")

        def kill() -> None:
            for process in told:
                proc.send(process.pid, process.start, signal.SIGKILL)
            if job in self:
                recovery.terminate(job, self.freezers.of(job), signal.SIGKILL)

        asyncio.get_running_loop().call_later(KILL_AFTER_S, kill)

    def finish(self, job: Job) -> None:
        """The job's process has ended. What it left behind goes back to the parent cgroup."""
        if job not in self:
            return
        del self.jobs[job.pid]
        self.per_user -= Counter([job.uid])
        self.why.pop(job, None)
        self.exits.forget(job)
        if job in self.paused:
            self.unfreeze(job)
        with recovery.carrying_on(job.pid):
            self.sensors.forget(job)
        self.freezers.trees.forget(job)
        self.policy.forget(job, time.monotonic())
        self.lifeline.forget(job)
        if job.cgroup and not freezer.remove_if_empty(job.cgroup):
            dissolving = self._dissolve(job, job.cgroup)
            dissolving.add_done_callback(lambda _: self.spool.delete(job.pid, job.start))
        else:
            self.spool.delete(job.pid, job.start)
        for listener in self.on_end:
            listener(job)

    def _dissolve(self, job: Job, folder: str) -> "asyncio.Future[None]":
        def work() -> None:
            with recovery.carrying_on(job.pid):
                freezer.dissolve(folder)

        cleanup = asyncio.get_running_loop().run_in_executor(None, work)
        self.cleanups.add(cleanup)
        cleanup.add_done_callback(self.cleanups.discard)
        return cleanup

    def close(self) -> list[Job]:
        """Give up every job as it is, so that nothing still under way here can touch one."""
        jobs = list(self.jobs.values())
        for job in jobs:
            self.exits.forget(job)
        self.jobs.clear()
        self.paused.clear()
        return jobs
