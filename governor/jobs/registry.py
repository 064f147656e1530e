"""Every job, and the one place where a change to a job reaches the spool and the freezer.

The order is what makes a crash safe: the record is written before a freeze, and after a thaw.
"""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from governor.core.gpu import Grant
from governor.core.job import Aim, Event, Job, State
from governor.freezer import Freezer
from governor.jobs import job_cgroups, recovery
from governor.jobs.exit_events import ExitEvents
from governor.jobs.guardian_link import GuardianLink
from governor.jobs.spool import Spool, complain
from governor.linux import proc
from governor.linux.endings import KILL_AFTER_S
from governor.memory import oom_score
from governor.priority import niceness
from governor.shim import protocol

SPARE_S = 1.0


class Observer:
    """Hears of every job. What it does must not depend on whether another has heard yet."""

    def changed(self, job: Job) -> None:
        """This is also called for a new job."""

    def ended(self, job: Job) -> None:
        self.changed(job)


class Registry:
    def __init__(self, spool: Spool, freezer: Freezer, guardian: GuardianLink) -> None:
        self._spool = spool
        self._processes = freezer.processes
        self._guardian = guardian
        self._exits = ExitEvents(self.finish)
        self._cleanups: set[asyncio.Future[None]] = set()
        self._asking: Job | None = None  # its shim waits for our answer, so it needs no waking
        self.is_open = False  # from when the spool's jobs are restored, until the daemon ends
        self.freezer = freezer
        self.jobs: dict[int, Job] = {}
        self.running: set[Job] = set()
        self.paused: set[Job] = set()  # told to freeze
        self.per_user: Counter[int] = Counter()
        self.observers: list[Observer] = []
        self.before_end: Callable[[Job], None] = lambda job: None  # it settles how a job has ended
        self.after_end: Callable[[], None] = lambda: None  # it may start other jobs
        self.give_gpus: Callable[[Job], Grant | None] = lambda job: None

    def __contains__(self, job: Job) -> bool:
        return self.jobs.get(job.pid) is job

    # Questions

    def with_inner(self, jobs: list[Job]) -> list[Job]:
        """Return these jobs and those started inside them, at any depth, in queue order."""
        return sorted(set(jobs).union(*(job.inner for job in jobs)), key=lambda job: job.order)

    def processes_of(self, job: Job) -> list[proc.Process]:
        return self._processes.of(job)

    def is_stopped_by_user(self, job: Job) -> bool:
        if (job.pid, job.start) in job.stopped_by_us or job is self._asking:
            return False
        process = proc.find(job.pid, job.start)
        return process is not None and process.stopped

    def needs_polling(self) -> bool:
        """Whether some job could end without our hearing of it."""
        return len(self.jobs) > len(self._exits.handles)

    # Arriving

    def add(self, job: Job) -> None:
        """Take in a job. Unless it is then admitted, `settle` must follow."""
        if job.pid in self.jobs:  # the pid has been reused before we heard of the exit
            self.finish(self.jobs[job.pid])
        outer = self.jobs.get(job.outer or 0)
        if outer and outer.seniority == job.seniority and not job.batch:  # else the pid is reused
            job.put_inside(outer, *outer.outers)
        self.jobs[job.pid] = job
        self.per_user[job.uid] += 1
        self._processes.track(job)
        job.preemptible = self.freezer.may_stop(job)
        self._exits.watch(job)
        self._changed(job)

    def restore(self, job: Job) -> None:
        """Take over a job from an earlier daemon, which may have died at any step."""
        if not proc.find(job.pid, job.start):
            job.removed = False
            recovery.release(job)
            self._spool.delete(job.pid, job.start)
            return
        self.lower_aim(job)
        self.add(job)
        self.notice_launch(job)
        self.notice_departure(job)
        if job.removed:
            self.remove(job)
        elif job.state in (State.RUNNING, State.REMOTE):
            self._thaw(job)
        else:
            self._guardian.arm()
            self._guardian.note(job)
            job.reason = "memory has run out" if job.out_of_room else ""
            (self.freeze if job.launched else self.unfreeze)(job)  # earlier releases froze shims

    @contextmanager
    def answering(self, job: Job) -> Iterator[None]:
        """Surround the decision on a job whose shim waits for its answer; record the outcome."""
        self._asking = job
        try:
            yield
            if job.state is State.RUNNING:
                self.launch(job)
                self.record(job)
            else:
                self._secure(job)
        finally:
            self._asking = None

    # Changes of state

    def admit(self, job: Job, reason: str, pin: bool = False) -> None:
        """Let a job run. A pinned one then runs to its end, whatever the load.

        Every way to start a job comes through here. One that cannot have its GPUs goes on waiting.
        """
        if job.lacks_gpus:
            job.gpus = self.give_gpus(job)
        if job.lacks_gpus:
            if job.state is State.HELD:
                self.end_hold(job)
            return
        if pin and job.state is not State.REMOTE:
            job.pinned = True
        if job.can(Event.ADMIT):
            self._apply(job, Event.ADMIT, reason)
            self._exits.watch(job)
        if job is not self._asking:
            self._thaw(job)
            self.record(job)
            self._guardian.forget(job)

    def spare(self, job: Job, reason: str, seconds: float = SPARE_S) -> None:
        """Let a frozen job run, and keep the policy from freezing it again at once."""
        job.spared_until = time.monotonic() + seconds
        self.admit(job, reason)

    def preempt(self, job: Job, reason: str) -> None:
        self._pause(job, Event.PREEMPT, reason)

    def stop_for_memory(self, job: Job, cause: str) -> None:
        """Freeze a job that memory has run out for."""
        job.out_of_room = job.state is not State.HELD
        self._pause(job, Event.PREEMPT, cause[0].lower() + cause[1:].removesuffix("."))

    def hold(self, job: Job, by_owner: bool = False) -> bool:
        """Hold a job, and return whether that worked."""
        job.note_holder(by_owner)
        return self._pause(job, Event.HOLD, "it is held")

    def end_hold(self, job: Job) -> None:
        """Let a held job wait for its turn again."""
        self._pause(job, Event.RELEASE if job.has_run else Event.REQUEUE, "its hold has ended")

    def overflow(self, job: Job) -> None:
        """Wake the job's shim, which asks again and is told to go to Slurm."""
        self._apply(job, Event.OVERFLOW, "it is being submitted to Slurm")
        self.record(job)
        self._thaw(job)

    def take_back(self, job: Job) -> None:
        """Queue a job again that Slurm did not start."""
        self._apply(job, Event.RETURN, "")

    def refuse(self, job: Job, cause: str) -> None:
        """Wake the shim of a job that can never start. It asks again, and is told why."""
        job.refusal = cause
        if job is not self._asking:
            self._thaw(job)

    def remove(self, job: Job) -> None:
        job.removed = job.pinned = True
        self.record(job)
        self.notice_launch(job)
        self.notice_departure(job)
        ending = recovery.end(job, lambda: self._processes.of(job) if job in self else [])
        self.admit(job, "it is being removed")
        asyncio.get_running_loop().call_later(KILL_AFTER_S, ending.send, signal.SIGKILL)

    def _pause(self, job: Job, event: Event, reason: str) -> bool:
        if job.can(event):
            self._apply(job, event, reason)
        return self.settle(job)

    def _apply(self, job: Job, event: Event, reason: str) -> None:
        job.reason = reason
        job.apply(event, time.monotonic())
        job.suspended = False
        self._changed(job)

    # Other changes

    def launch(self, job: Job) -> None:
        """Note that the job's shim is being told to become the program."""
        job.shim_image = None

    def notice_launch(self, job: Job) -> None:
        """Check for a shim that got no answer, and so has run its program by itself."""
        if not job.launched and not recovery.is_shim(job):
            self.launch(job)
            self._changed(job)
            if job.state is State.REMOTE:
                self.take_back(job)
            if job.state is State.QUEUED:
                self.admit(job, "it started while no daemon answered")

    def notice_departure(self, job: Job) -> None:
        """Check for a job that has moved to another cgroup, as a snap does. It gets signals."""
        directory = job.cgroup
        if not directory or any(each.pid == job.pid for each in self._processes.of(job)):
            return
        if proc.find(job.pid, job.start):
            self.unfreeze(job)
            job.cgroup = None
            job.preemptible = self.freezer.may_stop(job)
            self.dissolve(job, directory)
            self.record(job)

    def note_change(self, job: Job) -> None:
        """Call this after changing a field that is not the registry's."""
        if job in self:
            self._changed(job)
            self.record(job)

    def set_suspended(self, job: Job, suspended: bool) -> None:
        job.suspended = suspended
        self._changed(job)

    def note_ending(self, job: Job, outcome: str) -> None:
        job.ended_as = outcome
        self.note_change(job)

    def aim_at(self, job: Job, processes: list[proc.Process]) -> None:
        """Make some of a job's processes the OOM killer's first choice."""
        if fresh := oom_score.to_raise(job, processes):
            job.aim = job.aim or Aim(proc.ticks_now(), [])
            job.aim.scores += [each for each in fresh if each not in job.aim.scores]
            self._guardian.note(job)
            self.record(job)
            oom_score.raise_for(fresh)

    def lower_aim(self, job: Job) -> None:
        if job.aim:
            oom_score.give_back(job, self.jobs.values())
            job.aim = None
            if job in self:
                self.record(job)
            if job.state is State.RUNNING:
                self._guardian.forget(job)

    def note_in_use(self, job: Job, in_use: bool = True) -> None:
        job.in_use = in_use

    def _changed(self, job: Job) -> None:
        if job.state is State.RUNNING:
            self.running.add(job)
        else:
            self.running.discard(job)
        for observer in self.observers:
            observer.changed(job)

    # The spool

    def settle(self, job: Job) -> bool:
        """Record a job that is to wait, and freeze it. If either fails, it runs instead."""
        if self._secure(job):
            self.freeze(job)
        return job.state is not State.RUNNING

    def _secure(self, job: Job) -> bool:
        """Make sure that a job about to wait can be found again, or else let it run."""
        self._guardian.arm()
        self._guardian.note(job)
        if self.record(job):
            return True
        self._give_way(job, "its record cannot be written")
        return False

    def _give_way(self, job: Job, reason: str) -> None:
        job.preemptible = False
        self.admit(job, reason)

    def record(self, job: Job) -> bool:
        try:
            self._spool.save(job)
        except OSError as error:
            complain(f"cannot write to {self._spool.jobs}: {error.strerror}; new jobs run at once")
            return False
        return True

    def _record_stops(self, job: Job) -> None:
        self._guardian.note(job)
        self._spool.save(job)

    # The freezer

    def freeze(self, job: Job) -> None:
        """Freeze a job that is recorded as waiting. A shim sleeps by itself until it is woken."""
        if job.state in (State.RUNNING, State.REMOTE) or not job.launched:
            return
        self.notice_departure(job)
        if not (job.state is State.HELD or self.freezer.may_stop(job)):
            self._give_way(job, "it is not safe to stop it with a signal")
            return
        self.paused.add(job)
        try:
            self.freezer.freeze(job, self._record_stops)
        except OSError as error:
            complain(f"cannot freeze a job: {error.strerror}")
            self._give_way(job, "it cannot be frozen")

    def unfreeze(self, job: Job) -> None:
        """Thaw a job without changing its state."""
        self.paused.discard(job)
        with recovery.logging_errors(job.pid):
            self.freezer.thaw(job)

    def _thaw(self, job: Job) -> None:
        self.unfreeze(job)
        if not job.launched:
            proc.send(job.pid, job.start, protocol.WAKE)

    # Ending

    def release(self, job: Job) -> None:
        """Make a job an ordinary process again."""
        job.released = True
        self.finish(job)

    def finish(self, job: Job) -> None:
        """Drop a job whose process has ended. What it left behind returns to the parent cgroup."""
        if job not in self:
            return
        del self.jobs[job.pid]
        self.running.discard(job)
        self.per_user[job.uid] -= 1
        job.leave_tree()
        job.exit_status = self._exits.status(job)
        self._exits.forget(job)
        if job in self.paused:
            self.unfreeze(job)
        if job.nice:
            niceness.give_back(job, self._processes.of(job))
        self.lower_aim(job)
        self._processes.forget(job)
        self._guardian.forget(job)
        try:
            self.before_end(job)  # it may still read the job's cgroup
            for observer in self.observers:
                observer.ended(job)
            self.after_end()
        finally:
            if job.cgroup and not job_cgroups.remove_if_empty(job.cgroup):
                dissolving = self.dissolve(job, job.cgroup)
                dissolving.add_done_callback(lambda _: self._spool.delete(job.pid, job.start))
            else:
                self._spool.delete(job.pid, job.start)

    def dissolve(self, job: Job, directory: str) -> "asyncio.Future[None]":
        """Remove a job's cgroup, in a thread."""

        def work() -> None:
            with recovery.logging_errors(job.pid):
                job_cgroups.dissolve(directory)

        cleanup = asyncio.get_running_loop().run_in_executor(None, work)
        self._cleanups.add(cleanup)
        cleanup.add_done_callback(self._cleanups.discard)
        return cleanup

    async def close(self) -> list[Job]:
        """Give up every job as it is, so that nothing still under way here can touch one."""
        await asyncio.gather(*self._cleanups, return_exceptions=True)
        jobs = list(self.jobs.values())
        for job in jobs:
            self.lower_aim(job)
            self._exits.forget(job)
        self.jobs.clear()
        self.running.clear()
        self.paused.clear()
        return jobs
