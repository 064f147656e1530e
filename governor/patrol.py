"""Looking after jobs that are not running. The kernel has no event for any of this.

A frozen process cannot act on most signals, give up a lock or read a key, and its user can thaw it.
"""

import asyncio
import signal
import time
from collections import deque
from collections.abc import Callable

from governor import locks, proc, recovery, terminal
from governor.job import Job, State
from governor.registry import Registry
from governor.spool import log

ROUND_S = 0.5  # signals are promised within a second
SLOW_CHECKS_PER_ROUND = 32  # of shims, in rotation, for what no promise puts a time on
CONFIRM_S = 2.0
REPRIEVE_POLL_S = 0.02
CLEAN_UP_S = 5.0  # for a handler that ends the job
HANDLE_S = 0.5  # for any other handler

ENDING = sum(map(proc.bit, (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)))
# These come from timers, children and terminals by themselves, and can wait for the job's turn.
ROUTINE = sum(
    proc.bit(getattr(signal, f"SIG{name}"))
    for name in ("CHLD", "CONT", "URG", "WINCH", "IO", "ALRM", "PROF", "VTALRM")
)


class Patrol:
    def __init__(self, registry: Registry, decide: Callable[[], None]) -> None:
        self.registry = registry
        self.decide = decide
        self.loop = asyncio.get_running_loop()
        self.timer: asyncio.TimerHandle | None = None
        self.rotation: deque[Job] = deque()
        self.suspended: set[Job] = set()
        self.pending: dict[Job, dict[int, int]] = {}  # signals already acted on, by pid
        self.reprieved: set[Job] = set()
        self.unconfirmed: dict[Job, float] = {}  # since when
        self.lock_check: asyncio.Task[None] | None = None
        registry.on_change.append(self._changed)
        registry.on_end.append(self._forget)

    def _changed(self, job: Job) -> None:
        if job.suspended:
            self.suspended.add(job)
        if job.state is State.RUNNING:
            self._forget(job)
        if self.timer is None:
            self.timer = self.loop.call_later(ROUND_S, self._round)

    def _forget(self, job: Job) -> None:
        self.pending.pop(job, None)
        self.unconfirmed.pop(job, None)
        self.reprieved.discard(job)
        self.suspended.discard(job)

    def _round(self) -> None:
        registry = self.registry
        waiting = len(registry.jobs) > len(registry.policy.running)
        unwatched = len(registry.jobs) > len(registry.exits.handles)
        self.timer = self.loop.call_later(ROUND_S, self._round) if waiting or unwatched else None
        if waiting or registry.lifeline.pulse.armed:
            registry.lifeline.beat(armed=waiting)
        for job in list(registry.paused):
            with recovery.carrying_on(job.pid):
                self._visit(job)
        if not self.rotation and self.timer:
            self.rotation.extend(registry.jobs.values())
        for _ in range(min(SLOW_CHECKS_PER_ROUND, len(self.rotation))):
            if (job := self.rotation.popleft()) in registry:
                with recovery.carrying_on(job.pid):
                    self._slow_check(job)
        for job in [job for job in self.suspended if not registry.is_suspended(job)]:
            self.suspended.remove(job)
            with registry.changing(job):
                job.suspended = False
        if self._frozen() and (self.lock_check is None or self.lock_check.done()):
            self.lock_check = asyncio.create_task(self._free_locks())
        self.decide()

    def _frozen(self) -> list[Job]:
        jobs = self.registry.paused
        return [job for job in jobs if job.launched and job.state is not State.HELD]

    def _visit(self, job: Job) -> None:
        is_new = job not in self.pending
        processes = self.registry.freezers.of(job).processes(job) if job.launched else []
        pids = [process.pid for process in processes] or [job.pid]
        if job.launched and job.cgroup and all(p.pid != job.pid for p in processes):
            self.registry.freeze(job)  # it has ended, or moved to another cgroup
            return
        # A blocked signal stays pending, so only one that is new earns a thaw.
        known = self.pending.get(job, {})
        # Under signals a pending SIGSTOP is ours, or one that needs no thaw to take effect.
        unheeded = ROUTINE if job.cgroup else ROUTINE | proc.bit(signal.SIGSTOP)
        self.pending[job] = {pid: proc.pending_signals(pid) & ~unheeded for pid in pids}
        fresh = 0
        for pid, signals in self.pending[job].items():
            fresh |= signals & ~known.get(pid, 0)
        if fresh:
            self._reprieve(job, CLEAN_UP_S if fresh & ENDING else HANDLE_S)
        elif job.state is State.FROZEN and any(terminal.is_typed_at(p, True) for p in processes):
            self._let_run(job, "it is being typed at")
        elif job.launched or is_new or job in self.unconfirmed:
            self._confirm(job)

    def _slow_check(self, job: Job) -> None:
        if not proc.find(job.pid, job.start):
            self.registry.finish(job)
        elif job.state is not State.RUNNING and not job.launched and job not in self.reprieved:
            self.registry.notice_launch(job)
            if job in self.registry.paused:
                self._confirm(job)
            elif job.launched:
                self.registry.freeze(job)

    def _confirm(self, job: Job) -> None:
        """Freeze again what has been thawed behind our back; roll back a freeze that never ends."""
        freezer = self.registry.freezers.of(job)
        if freezer.is_frozen(job):
            self.unconfirmed.pop(job, None)
            return
        now = time.monotonic()
        overdue = now - self.unconfirmed.setdefault(job, now) >= CONFIRM_S
        # Such a process may be waiting for a frozen one, as on FUSE. A hold stands all the same.
        stuck = any("D" in proc.thread_states(process) for process in freezer.processes(job))
        if overdue and stuck and job.state is State.FROZEN:
            log.warning("job %d is in uninterruptible sleep and will not freeze", job.pid)
            self._let_run(job, "it would not freeze")
        else:
            self.registry.freeze(job)

    def _let_run(self, job: Job, reason: str) -> None:
        self.registry.admit(job, reason)
        self.registry.policy.protect(job, time.monotonic())

    def _reprieve(self, job: Job, seconds: float) -> None:
        """Thaw a job for long enough to act on a signal. It keeps its state and its place."""
        self.reprieved.add(job)
        self.registry.unfreeze(job)
        self.loop.call_later(REPRIEVE_POLL_S, self._end_reprieve, job, time.monotonic() + seconds)

    def _end_reprieve(self, job: Job, deadline: float) -> None:
        if job not in self.reprieved or job not in self.registry:
            return
        processes = self.registry.freezers.of(job).processes(job)
        if time.monotonic() < deadline and not all(process.stopped for process in processes):
            self.loop.call_later(REPRIEVE_POLL_S, self._end_reprieve, job, deadline)
            return
        self.reprieved.remove(job)
        known = self.pending[job]
        self.pending[job] = {pid: known[pid] & proc.pending_signals(pid) for pid in known}
        self.registry.settle(job)
        if job.state is not State.RUNNING and self.registry.is_suspended(job):
            with self.registry.changing(job):
                job.suspended = True

    async def _free_locks(self) -> None:
        """A whole build can inherit one lock, so one of its jobs at work is enough."""
        files = await asyncio.to_thread(locks.contended)
        policy = self.registry.policy
        for job in [*policy.running.values(), *sorted(self._frozen(), key=lambda job: job.rank)]:
            is_running = job.state is State.RUNNING
            if not files or job.suspended or (is_running and not policy.demand(job)):
                continue
            processes = self.registry.freezers.of(job).processes(job)
            held = {file for process in processes for file in locks.held(process.pid, files)}
            files -= held
            if held and not is_running:
                self._let_run(job, "it holds a lock that another process waits for")
