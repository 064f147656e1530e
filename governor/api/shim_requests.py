"""Answering shims."""

import math
import os
from contextlib import suppress
from typing import Any

from cachetools import TTLCache

from governor.api.listener import Listener, Peer
from governor.core import programs
from governor.core.job import Job, Origin, State
from governor.core.workspace import Budget
from governor.gpus.watch import GpuWatch
from governor.jobs import intake
from governor.jobs.intake import Intake
from governor.jobs.registry import Registry
from governor.linux import proc
from governor.shim import protocol
from governor.slurm.overflow import Overflow
from governor.workspaces.shells import Shells

NOTICE_EVERY_S = 60.0


class ShimRequests:
    def __init__(
        self,
        registry: Registry,
        intake: Intake,
        overflow: Overflow,
        shells: Shells,
        gpus: GpuWatch,
    ) -> None:
        self.registry = registry
        self.intake = intake
        self.overflow = overflow
        self.shells = shells
        self.gpus = gpus
        self.noticed: TTLCache[tuple[int, int], bool] = TTLCache(math.inf, NOTICE_EVERY_S)
        self.listener = Listener(self._read)

    def _read(self, peer: Peer) -> None:
        message = peer.connection.recv(protocol.MAX_MESSAGE)
        if peer.received:
            raise ConnectionError("it has hung up, or says more than its request")
        peer.received, request = message, protocol.Request.decode(message)
        with suppress(BlockingIOError):
            peer.connection.recv(1)
            raise ConnectionError("it has given up waiting, so it may be the program by now")
        process, who = proc.find(peer.pid), proc.credentials(peer.pid)
        if not self.registry.is_open:
            self._answer(peer, protocol.POLL)
        elif process is None or who is None or who.effective != peer.uid:
            self._answer(peer, protocol.RUN, b"0")  # not a process that we can see and verify
        elif self._is_becoming_a_job(process, request):
            self._answer(peer, protocol.POLL)
        elif request.gpus and (cause := self.gpus.inner_refusal(request, process)):
            self._answer(peer, protocol.TERMINATE, cause.encode())
        elif (job := self.registry.jobs.get(peer.pid)) and job.start == process.start:
            if job.state is State.REMOTE and self.overflow.hear(job, request.report):
                self.intake.take_back(job)
            self._reply(peer, job, request)
        elif self._is_no_job(process, request):
            self._answer(peer, protocol.RUN, b"0")
        elif self.intake.is_over_quota(peer.uid):
            cause = f"you have reached the limit of {intake.MAX_JOBS_PER_USER:,} jobs for one user"
            self._answer(peer, protocol.TERMINATE, f"{cause}; start fewer at once".encode())
        elif cause := self._over_budget(request, who):
            self._answer(peer, protocol.TERMINATE, cause.encode())
        elif request.gpus and self.gpus.is_about_to_know():
            self._answer(peer, protocol.POLL)
        else:
            origin = Origin.BATCH if request.is_batch() else Origin.SHIM
            job = self.intake.describe(process, who, request, origin)
            job.gpu_ask = self.gpus.ask_of(request, process)
            self._take(peer, job, request)

    def _over_budget(self, request: protocol.Request, who: proc.Credentials) -> str:
        """`submit` has checked a batch job, which is not to be lost if a budget shrinks."""
        settings, name = self.intake.settings, programs.name_of(request.argv)
        if not settings.budgets or request.is_batch():
            return ""
        if settings.may_overflow([name], who.effective, who.groups):
            return ""
        needs = Budget.needed(request.memory, request.centi_cpus / 100, request.gpus)
        return self.intake.workspaces.most_for(who.effective, who.groups).refusal(needs)

    def _take(self, peer: Peer, job: Job, request: protocol.Request) -> None:
        if job.terms.exempt and not job.gpu_ask:
            self._answer(peer, protocol.RUN, b"0")
        else:
            self.intake.take(job, lambda: self._reply(peer, job, request), lambda: bool(peer.timer))

    def _is_becoming_a_job(self, process: proc.Process, request: protocol.Request) -> bool:
        """It has hung up and asks again, or it is in a batch job that has only just started."""
        is_adopted = not request.is_batch() and self.intake.is_about_to_be_adopted(process)
        return is_adopted or process.pid in self.intake.moving

    def _is_no_job(self, process: proc.Process, request: protocol.Request) -> bool:
        was_let_go = request.report.startswith(protocol.STARTED)  # by a guardian, while in Slurm
        name = programs.name_of(request.argv)
        # Only `governor run` states these, so it was meant for this very command.
        stated = request.gpus, request.memory, request.max_memory, request.centi_cpus
        is_meant = any(stated) or request.has_timeout
        return was_let_go or (not is_meant and self.shells.runs_as_interpreter(process, name))

    def _reply(self, peer: Peer, job: Job, request: protocol.Request) -> None:
        cgroup = os.fsencode(job.cgroup or "") if request.joins else b""
        if job.removed:
            self._answer(peer, protocol.TERMINATE, protocol.REMOVED_CAUSE)
        elif job.refusal:
            self._answer(peer, protocol.TERMINATE, job.refusal.encode())
        elif job.state is State.REMOTE:
            self._answer(peer, protocol.OVERFLOW, self.overflow.terms(job), cgroup)
        elif job.launched or not (job.lacks_gpus or self.registry.freezer.stops(job)):
            self.registry.launch(job)
            gpus = self.gpus.shown_to(job)
            self._answer(peer, protocol.RUN, b"%d" % job.nice, cgroup, bool(job.max_memory), gpus)
        else:
            notice = protocol.NOTICE if self._should_notify(job, request) else b""
            self._answer(peer, protocol.QUEUED, notice, cgroup)

    def _should_notify(self, job: Job, request: protocol.Request) -> bool:
        if self.intake.settings.policy == "classic":  # as in 1984
            return True
        if not request.on_terminal or (job.uid, job.build) in self.noticed:
            return False
        self.noticed[job.uid, job.build] = True
        return True

    def _answer(self, peer: Peer, verdict: bytes, detail: bytes = b"", *rest: Any) -> None:
        with suppress(OSError):
            peer.connection.send(protocol.encode_answer(verdict, detail, *rest))
        self.listener.drop(peer)
