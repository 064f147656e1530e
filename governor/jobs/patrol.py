"""Looking after jobs that are not running. The kernel has no event for any of this.

A frozen process cannot act on most signals, give up a lock or read a key, and its user can thaw it.
"""

import asyncio
import signal
import time
from collections import deque
from collections.abc import Callable

from governor.core.job import Job, State
from governor.jobs import job_cgroups, recovery
from governor.jobs.guardian_link import GuardianLink
from governor.jobs.registry import Observer, Registry
from governor.jobs.spool import log
from governor.linux import file_locks, proc, tty
from governor.linux.timer import Timer

ROUND_S = 0.5  # signals are promised within a second
SLOW_CHECKS_PER_ROUND = 32  # jobs take turns at the checks that no promise puts a time on
CONFIRM_S = 2.0
HANDLER_POLL_S = 0.02
CLEAN_UP_S = 5.0  # for a handler that ends the job
HANDLE_S = 0.5  # for any other handler

ENDING = sum(map(proc.bit, (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)))
# These come from timers, children and terminals by themselves, and can wait for the job's turn.
ROUTINE = sum(
    proc.bit(getattr(signal, f"SIG{name}"))
    for name in ("CHLD", "CONT", "URG", "WINCH", "IO", "ALRM", "PROF", "VTALRM")
)


def _gives_way_to_keys(job: Job) -> bool:
    return job.state is State.FROZEN or (job.state is State.QUEUED and job.heavy)


def _gives_way_to_locks(job: Job) -> bool:
    return job.state is not State.HELD and not job.out_of_room


class Patrol(Observer):
    def __init__(
        self, registry: Registry, guardian: GuardianLink, then: Callable[[], None]
    ) -> None:
        """`then` is called after each round."""
        self.registry, self.guardian, self.then = registry, guardian, then
        self.loop = asyncio.get_running_loop()
        self.timer = Timer(self.round)
        self.rotation: deque[Job] = deque()
        self.suspended: set[Job] = set()
        self.pending: dict[Job, dict[int, int]] = {}  # signals already acted on, by pid
        self.handling: set[Job] = set()
        self.unconfirmed: dict[Job, float] = {}  # since when
        self.lock_check: asyncio.Task[None] | None = None

    def changed(self, job: Job) -> None:
        if job.suspended:
            self.suspended.add(job)
        if job.state is State.RUNNING:
            self.ended(job)
        self.timer.within(ROUND_S)

    def ended(self, job: Job) -> None:
        self.pending.pop(job, None)
        self.unconfirmed.pop(job, None)
        self.handling.discard(job)
        self.suspended.discard(job)

    def round(self) -> None:
        """Visit every frozen job, and a few of the others."""
        registry = self.registry
        waiting = len(registry.jobs) > len(registry.running)
        again = waiting or registry.needs_polling()
        self.timer.cancel()
        if again:
            self.timer.within(ROUND_S)
        if waiting or self.guardian.pulse.armed:
            self.guardian.beat(armed=waiting)
        for job in list(registry.paused):
            with recovery.logging_errors(job.pid):
                self._visit(job)
        if not self.rotation and again:
            self.rotation.extend(registry.jobs.values())
        for _ in range(min(SLOW_CHECKS_PER_ROUND, len(self.rotation))):
            if (job := self.rotation.popleft()) in registry:
                with recovery.logging_errors(job.pid):
                    self._slow_check(job)
        for job in [job for job in self.suspended if not registry.is_stopped_by_user(job)]:
            self.suspended.remove(job)
            registry.set_suspended(job, False)
        may_thaw = any(map(_gives_way_to_locks, registry.paused))
        if may_thaw and (self.lock_check is None or self.lock_check.done()):
            self.lock_check = asyncio.create_task(self._free_locks())
        self.then()

    def _visit(self, job: Job) -> None:
        processes = self.registry.processes_of(job)
        pids = [process.pid for process in processes]
        if job.cgroup and job.pid not in pids:
            self.registry.freeze(job)  # it has ended, or moved to another cgroup
            return
        self._move_out_other_jobs(job, pids)
        # A blocked signal stays pending, so only one that is new earns a thaw.
        known = self.pending.get(job, {})
        # Under signals a pending SIGSTOP is ours, or one that needs no thaw to take effect.
        ignored = ROUTINE if job.cgroup else ROUTINE | proc.bit(signal.SIGSTOP)
        self.pending[job] = {pid: proc.pending_signals(pid) & ~ignored for pid in pids}
        fresh = 0
        for pid, signals in self.pending[job].items():
            fresh |= signals & ~known.get(pid, 0)
        if job.out_of_room and fresh & ENDING:  # it must be watched, since it may go on growing
            self.registry.spare(job, "it has a signal to handle")
        elif job.out_of_room:
            self._confirm(job)
        elif fresh:
            self._thaw_for_signal(job, CLEAN_UP_S if fresh & ENDING else HANDLE_S)
        elif _gives_way_to_keys(job) and any(map(tty.has_input_waiting, processes)):
            self.registry.spare(job, "it is being typed at")
        else:
            self._confirm(job)

    def _move_out_other_jobs(self, job: Job, pids: list[int]) -> None:
        """A shim enters its cgroup by itself, which it cannot do while the one it is in is frozen.

        It would count as running meanwhile, and the frozen job might be waiting for its end.
        """
        for other in filter(None, map(self.registry.jobs.get, pids)) if job.cgroup else ():
            if other is not job and other.cgroup:
                job_cgroups.write(other.cgroup, "cgroup.procs", b"%d" % other.pid)

    def _slow_check(self, job: Job) -> None:
        if not proc.find(job.pid, job.start):
            self.registry.finish(job)
        elif job.state is not State.RUNNING and not job.launched:
            self.registry.notice_launch(job)
            self.registry.freeze(job)
        elif job in self.registry.paused and not self.registry.freezer.may_stop(job):
            self.registry.freeze(job)  # which lets it run, unless it is held

    def _confirm(self, job: Job) -> None:
        """Freeze again what has been thawed behind our back; roll back a freeze that never ends."""
        if self.registry.freezer.is_frozen(job):
            self.unconfirmed.pop(job, None)
            return
        now = time.monotonic()
        overdue = now - self.unconfirmed.setdefault(job, now) >= CONFIRM_S
        # Such a process may be waiting for a frozen one, as on FUSE. A hold stands all the same.
        stuck = any(
            "D" in proc.thread_states(process) for process in self.registry.processes_of(job)
        )
        if overdue and stuck and job.state is State.FROZEN:
            log.warning("job %d is in uninterruptible sleep and will not freeze", job.pid)
            self.registry.spare(job, "it would not freeze")
        else:
            self.registry.freeze(job)

    def _thaw_for_signal(self, job: Job, seconds: float) -> None:
        """Thaw a job for long enough to act on a signal. It keeps its state and its place."""
        self.handling.add(job)
        self.registry.unfreeze(job)
        self.loop.call_later(
            HANDLER_POLL_S, self._freeze_after_signal, job, time.monotonic() + seconds
        )

    def _freeze_after_signal(self, job: Job, deadline: float) -> None:
        if job not in self.handling or job not in self.registry:
            return
        processes = self.registry.processes_of(job)
        if time.monotonic() < deadline and not all(process.stopped for process in processes):
            self.loop.call_later(HANDLER_POLL_S, self._freeze_after_signal, job, deadline)
            return
        self.handling.remove(job)
        known = self.pending[job]
        self.pending[job] = {pid: known[pid] & proc.pending_signals(pid) for pid in known}
        self.registry.settle(job)
        if job.state is not State.RUNNING and self.registry.is_stopped_by_user(job):
            self.registry.set_suspended(job, True)

    async def _free_locks(self) -> None:
        """Thaw a job that holds a lock which something waits for.

        A whole build can inherit one lock, and then one of its jobs at work is enough.
        """
        files = await asyncio.to_thread(file_locks.contended)
        for job in [*self.registry.running, *sorted(self.registry.paused, key=lambda j: j.order)]:
            if not files or job.suspended or not _gives_way_to_locks(job):
                continue
            processes = self.registry.processes_of(job)
            is_running = job.state is State.RUNNING
            if is_running and not any("R" in proc.thread_states(p) for p in processes):
                continue
            held = {file for process in processes for file in file_locks.held(process.pid, files)}
            files -= held
            if held and not is_running:
                self.registry.spare(job, "it holds a lock that another process waits for")
