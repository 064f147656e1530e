"""The daemon's side of GPUs: reading them while someone cares, and giving them to jobs."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from governor.core.gpu import AUTO, FRESH_S, NO_DRIVER, NO_MIG, WHOLE, Ask, Gpu, Grant, Reading
from governor.core.job import Job, State
from governor.gpus import gpu_driver, gpu_users
from governor.gpus.allocation import UNREAD, Gpus
from governor.gpus.fit import Card
from governor.gpus.gpu_marks import Marks
from governor.gpus.leases import Lease, Leases
from governor.gpus.waits import GpuWaits, Wait
from governor.jobs.registry import Observer, Registry
from governor.jobs.scheduler import Scheduler
from governor.jobs.spool import Spool, complain
from governor.linux import proc
from governor.shim import protocol

READ_EVERY_S = 1.0
RETRY_S = 10.0  # after the driver has failed, since each try starts a process
LINGER_S = 5.0  # after the last question, so that `top` or a loop of submits keeps the helper
ANSWER_WITHIN_S = 2.0  # a shim waits this long for a first reading, and is then queued
ASK_OUTSIDE = "the job around this one lacks these GPUs; ask for them in its `run` or `submit`"


class GpuWatch(Observer):
    def __init__(
        self,
        spool: Spool,
        registry: Registry,
        scheduler: Scheduler,
        job_around: Callable[[proc.Process], Job | None],
    ) -> None:
        self._registry, self._scheduler, self._job_around = registry, scheduler, job_around
        self._driver, self._marks, self._leases = gpu_driver.Driver(), Marks(), Leases(spool)
        self._reading = Reading(problem=UNREAD, at=-math.inf)
        self._promised: dict[str, int] = {}  # by other daemons, as of that reading
        self._unlisted: dict[Job, dict[str, int]] = {}  # on each GPU, when a job was given it
        self._waits = GpuWaits()
        self._jobs: set[Job] = set()  # that have asked for GPUs
        self._accepted: set[Job] = set()  # those that could once have had them, and so may wait
        self._task: asyncio.Task[None] | None = None
        self._wake = asyncio.Event()
        self._wanted_until = 0.0
        self._asked_at = math.inf  # when the reading that is under way began
        self._is_active = False
        self.after_change: Callable[[], None] = lambda: None
        registry.give_gpus = self._give

    @property
    def _resource(self) -> Gpus:
        return self._scheduler.policy.queue.gpus

    def start(self) -> None:
        self._is_active = True
        self._leases.drop_ended()
        self._publish()
        if self._leases.by_pid or self._wake.is_set():
            self._look_now()

    async def close(self) -> None:
        self._is_active = False
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    # Questions

    def fresh_reading(self) -> Reading | None:
        """Return the reading if it is recent. Otherwise one is on its way."""
        now = time.monotonic()
        self._wanted_until = now + LINGER_S
        is_hung = self._reading.problem == gpu_driver.HANGS  # the next reading will take as long
        if now - self._reading.at <= FRESH_S + is_hung * (RETRY_S + gpu_driver.HANG_S):
            self._keep_watching()
            return self._reading
        self._look_now()
        return None

    def is_about_to_know(self) -> bool:
        return not self.fresh_reading() and time.monotonic() - self._asked_at < ANSWER_WITHIN_S

    def _lenders(self, request: protocol.Request, process: proc.Process) -> tuple[int, ...]:
        return () if request.is_batch() else self._holders_around(process)

    def _around(self, process: proc.Process) -> tuple[int, ...]:
        """Return a process's batch job, and those with a lease on the way there, nearest first.

        A batch job is below whichever command started its runner, but is no part of that.
        """
        found: tuple[int, ...] = ()
        for each in (process, *proc.ancestors(process)):
            if (job := self._registry.jobs.get(each.pid)) and job.batch:
                return (*found, each.pid)
            if self._leases.of(each):
                found += (each.pid,)
        return found

    def _holders_around(self, process: proc.Process) -> tuple[int, ...]:
        return tuple(pid for pid in self._around(process) if pid in self._leases.by_pid)

    def _stranded(self, uid: int) -> list[Job]:
        """Return a user's jobs that can only start when GPUs come free here."""
        return [
            job
            for job in self._resource.waiting.get(uid, ())
            if job.stays_local or job.terms.overflow_after is None
            if job.gpu_ask and not self._reading.refusal(job.gpu_ask)
        ]

    def hear_wait(
        self, process: proc.Process, uid: int, ask: Ask | None, started: list[int]
    ) -> bool | None:
        """Say whether a process waits in vain for batch jobs, as the job around it has their GPUs.

        The jobs are those that have `started`, and one that has this ask. None means that the
        process is in no batch job, and has been given no GPU.
        """
        if not (around := self._around(process)):
            return None
        stranded, ask = self._stranded(uid), ask and self.unhidden(ask)
        asks = ((job, job.gpu_ask) for job in stranded if job.batch)
        alike = (job for job, its in asks if its and msgspec.structs.replace(its, group=0) == ask)
        running = (job for job in map(self._registry.jobs.get, started) if job and job.uid == uid)
        wait = Wait(around, {*islice(alike, 1), *running})
        self._waits.note((process.pid, ask), wait, time.monotonic())
        if not stranded or self._leases.by_pid.keys().isdisjoint(around):
            return False
        inner = [Wait(tuple(each.pid for each in j.outers), [j]) for j in stranded if not j.batch]
        return self._waits.give_up_if_endless(wait, inner, self._resource)

    def ask_of(self, request: protocol.Request, process: proc.Process) -> Ask | None:
        if not request.gpus:
            return None
        visible = None if request.visible is None else request.visible.decode(errors="replace")
        lenders, memory = self._lenders(request, process), request.gpu_memory
        if lenders and memory == AUTO:
            memory = self._leases.by_pid[lenders[0]].grant.share or AUTO
        return self.unhidden(Ask(request.gpus, memory, visible, request.gpu_group, lenders))

    def inner_refusal(self, request: protocol.Request, process: proc.Process) -> str:
        """Say why a job cannot ask for these GPUs from inside another.

        Two jobs that have GPUs and wait for more could wait for each other. And after an exec the
        outer job is the same process, which has started and cannot be queued again.
        """
        if lenders := self._lenders(request, process):
            lent, memory = self._leases.by_pid[lenders[0]].grant, request.gpu_memory
            is_covered = lent.share == WHOLE or WHOLE != memory <= lent.share
            return "" if is_covered and request.gpus <= len(lent.uuids) else ASK_OUTSIDE
        job = self._registry.jobs.get(process.pid)
        return ASK_OUTSIDE if job and job.start == process.start and job.launched else ""

    def shown_to(self, job: Job) -> bytes:
        """Return what a job's shim is to put in CUDA_VISIBLE_DEVICES, if anything."""
        if job.gpus:
            # CUDA counts a GPU in MIG mode in a way of its own, so an index would be unsafe.
            has_mig = any(NO_MIG in gpu.unusable for gpu in self._reading.gpus)
            return ",".join(job.gpus.uuids if has_mig else map(str, job.gpus.indices)).encode()
        process = proc.find(job.pid) if self._scheduler.settings.hide_gpus else None
        return protocol.NO_GPU if process and not self._holders_around(process) else b""

    def unhidden(self, ask: Ask) -> Ask:
        """A job from which we have hidden the GPUs may still ask for some for another."""
        is_hidden = ask.visible == "" and self._scheduler.settings.hide_gpus
        return msgspec.structs.replace(ask, visible=None) if is_hidden else ask

    def figures(self, is_asked: bool, however_old: bool = False) -> dict[str, Any]:
        """Return what `status` and the metrics show. `gpus` is None until they have been read.

        A reading wakes a sleeping GPU, so it needs a job that has one or wants one, or `is_asked`.
        """
        is_wanted = is_asked or self._jobs or self._leases.by_pid
        if not (is_wanted and (self._reading.gpus or gpu_driver.is_installed())):
            return {}
        if not (self.fresh_reading() or however_old):
            return {"gpus": None}
        reading = self._reading
        if reading.problem:
            return {} if reading.problem == NO_DRIVER else {"gpu_problem": reading.problem}
        return {"gpus": [_describe(card) for card in self._resource.cards().values()]}

    # Jobs

    def changed(self, job: Job) -> None:
        if job.gpu_ask:
            self._jobs.add(job)
            if job.gpus:  # the spool may have been deleted, and made again without its lease
                self._leases.by_pid[job.pid] = Lease(job.start, job.gpus)
            if self.fresh_reading():
                self._vet(job)

    def ended(self, job: Job) -> None:
        if job.gpu_ask:
            self._jobs.discard(job)
            self._accepted.discard(job)
        if job.gpus:
            seconds = job.time_in(State.RUNNING, time.monotonic())
            self._scheduler.estimates.learn_gpu_peak(job, seconds)
            self._unlisted.pop(job, None)
            self._look_now()

    def _vet(self, job: Job) -> None:
        """Refuse a job that cannot have its GPUs here, unless it may yet go to Slurm.

        One that has been accepted waits instead, so that a driver's bad moment loses no queue.
        `submit` has accepted a batch job, if no rule lets it overflow.
        """
        if not (job.gpu_ask and job.lacks_gpus) or job in self._accepted:
            return
        cause, has_rule = self._reading.refusal(job.gpu_ask), job.terms.overflow_after is not None
        if not cause or (job.batch and not has_rule):
            self._accepted.add(job)
        elif job.state is State.QUEUED and (job.stays_local or not has_rule):
            local = f"; it cannot go to Slurm, as {job.stays_local}" if job.stays_local else ""
            self._registry.refuse(job, cause + local)

    def _give(self, job: Job) -> Grant | None:
        """Make a job's offer its own. Other daemons and the next one know before the job does."""
        if not (grant := self._resource.take(job)):
            return None
        grant = msgspec.structs.replace(grant, since=time.monotonic())
        self._publish({job.pid: grant})
        # Of two daemons that mark a GPU at once, at least one sees the other's mark here.
        promised = self._marks.of_others()
        if any(promised.get(uuid, -1) > self._promised.get(uuid, -1) for uuid in grant.uuids):
            self._publish()
            self._look_now()
            return None
        try:
            self._leases.add(job, grant)
        except OSError as error:
            complain(f"cannot write to the spool: {error.strerror}; jobs get no GPUs")
            self._publish()
            return None
        self._unlisted[job] = {gpu.uuid: gpu.unlisted for gpu in self._reading.gpus}
        return grant

    def _publish(self, also: dict[int, Grant] | None = None) -> None:
        grants = {pid: lease.grant for pid, lease in self._leases.by_pid.items()} | (also or {})
        used = {gpu.uuid: gpu.used for gpu in self._reading.gpus}
        promised: dict[str, int] = {}
        for pid, grant in grants.items():
            for uuid in grant.uuids:
                unused = grant.share - used.get(uuid, {}).get(pid, 0) if grant.share else 2**50
                promised[uuid] = promised.get(uuid, 0) + max(unused, 0)
        self._marks.publish(promised)

    # Reading

    def _look_now(self) -> None:
        self._asked_at = min(self._asked_at, time.monotonic())
        self._wake.set()
        self._keep_watching()

    def _keep_watching(self) -> None:
        if self._is_active and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        try:
            while self._jobs or self._leases.by_pid or time.monotonic() < self._wanted_until:
                # Marks first: memory that is taken in between then counts twice.
                promised = self._marks.of_others()
                reading = await self._driver.read()
                self._wake.clear()
                self._asked_at = math.inf
                asyncio.get_running_loop().call_soon(self._take_in, reading, promised)
                with suppress(TimeoutError):
                    async with asyncio.timeout(RETRY_S if reading.problem else READ_EVERY_S):
                        await self._wake.wait()
        finally:
            self._driver.close()

    def _take_in(self, reading: Reading, promised: dict[str, int]) -> None:
        self._leases.drop_ended()
        for gpu in reading.gpus:
            gpu_users.attribute(gpu, self._owner_of)
            gpu.promised = promised.get(gpu.uuid)
            self._note_peaks(gpu)
        known = {job.pid for job in self._jobs if job.gpus or job.lacks_gpus}
        leases = self._leases.by_pid.items()
        reading.orphans = {pid: lease.grant for pid, lease in leases if pid not in known}
        is_news = reading.gpus != self._reading.gpus
        self._reading, self._promised = reading, promised
        self._publish()
        for job in list(self._jobs):
            self._vet(job)
        self._resource.see(reading)
        self._scheduler.decide()
        if is_news:
            self.after_change()

    def _owner_of(self, process: proc.Process) -> int | None:
        if leased := self._holders_around(process):
            return leased[0]
        job = self._job_around(process)
        return job.pid if job and job.gpus else None

    def _note_peaks(self, gpu: Gpu) -> None:
        """A job's use includes that of the jobs inside it.

        Strangers on a GPU that it has to itself may be its own processes, as in a container. The
        driver lists managed memory under no process, so what has appeared unlisted counts too,
        unless it may be another user's.
        """
        holders = [job for job in self._jobs if job.gpus and gpu.uuid in job.gpus.uuids]
        used = Counter(gpu.used)
        for job in holders:
            for lender in job.gpu_ask.lenders if job.gpu_ask else ():
                used[lender] += gpu.used.get(job.pid, 0)
        for job in holders:
            is_all = gpu.has_strangers and job.gpus and job.gpus.share == WHOLE
            before = self._unlisted.setdefault(job, {}).setdefault(gpu.uuid, gpu.unlisted)
            is_alone = all(each.uid == job.uid for each in holders)
            size = used[job.pid] + max(gpu.unlisted - before, 0) * is_alone
            if (size := gpu.total - gpu.free if is_all else size) > job.peak_gpu_memory:
                job.peak_gpu_memory = size
                self._registry.record(job)


def _describe(card: Card) -> dict[str, Any]:
    gpu = card.gpu
    reserved = min(card.reserved() + (gpu.promised or 0), gpu.free)
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "memory_total": gpu.total,
        "memory_used": gpu.total - gpu.free,
        "memory_reserved": reserved,
        "jobs": len(card.grants),
        "other_work": gpu.promised is not None or gpu.has_strangers,
        "unusable": gpu.unusable,
    }
