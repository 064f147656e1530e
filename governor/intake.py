"""Answering shims."""

import asyncio
import os
import socket
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

from governor import newjob, proc, protocol, recovery
from governor.job import Job, State
from governor.newjob import JobMaker, move
from governor.overflow import Overflow
from governor.peers import Door, Peer

NOTICE_EVERY_S = 60.0
SWEEP_AFTER_S = 1.0


class Intake:
    def __init__(self, maker: JobMaker, overflow: Overflow, decide: Callable[[Job], None]) -> None:
        self.maker = maker
        self.registry = maker.registry
        self.overflow = overflow
        self.decide = decide
        self.recovering = True
        self.answered: dict[Peer, Job | None] = {}
        self.noticed: OrderedDict[tuple[int, int], float] = OrderedDict()  # by user and build
        self.tasks: set[asyncio.Task[None]] = set()
        self.sweep_due = False

    def listen(self, listener: socket.socket) -> None:
        self.door = Door(listener, self._read, self._left)

    def _read(self, peer: Peer) -> None:
        message = peer.connection.recv(protocol.MAX_MESSAGE)
        if not message or peer in self.answered:
            self.door.drop(peer)
            return
        request = protocol.Request.decode(message)
        with suppress(BlockingIOError):
            peer.connection.recv(1)
            # The shim has tired of waiting and hung up, so it may be the program by now.
            self.door.drop(peer)
            return
        self.answered[peer] = None
        process, who = proc.find(peer.pid), proc.credentials(peer.pid)
        if self.recovering:
            self._answer(peer, protocol.POLL)
        elif process is None or who is None or who.effective != peer.uid:
            self._answer(peer, protocol.RUN, b"0")  # not a process that we can see and vouch for
        elif (job := self.registry.jobs.get(peer.pid)) and job.start == process.start:
            if job.state is State.REMOTE and self.overflow.hear(job, request.report):
                self._decide_on(job, self.registry.take_back)
            self._reply(peer, job, request)
        elif request.report.startswith(protocol.STARTED):  # a guardian has let it go since
            self._answer(peer, protocol.RUN, b"0")
        elif self.maker.is_over_quota(peer.uid):
            cause = f"you have reached the limit of {newjob.MAX_JOBS_PER_USER:,} jobs for one user"
            self._answer(peer, protocol.TERMINATE, f"{cause}; start fewer at once".encode())
        else:
            self._take(peer, self.maker.describe(process, who, request.argv), process, request)

    def _take(self, peer: Peer, job: Job, process: proc.Process, request: protocol.Request) -> None:
        if job.terms.exempt:
            self._answer(peer, protocol.RUN, b"0")
            return
        job.shim_image, job.has_timeout = process.image, request.has_timeout
        job.shell = request.shell[:32].decode(errors="replace")
        folder, joined = self.maker.folder_for(job) or (None, False)
        if folder and not joined and os.geteuid() == 0:
            task = asyncio.create_task(self._move(peer, job, folder, request))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)
            return
        if folder and joined:
            self.maker.claim_cgroup(job, folder)
        self._enter(peer, job, request)

    async def _move(self, peer: Peer, job: Job, folder: bytes, request: protocol.Request) -> None:
        moved = await asyncio.to_thread(move, job, folder)
        known = self.registry.jobs.get(job.pid)
        if peer in self.answered and not (known and known.start == job.start):
            if moved:
                self.maker.claim_cgroup(job, folder)
            self._enter(peer, job, request, moved)
        else:  # it has hung up, and perhaps asked again, meanwhile
            self.door.drop(peer)
            job = known or job
        if moved and not job.cgroup:
            await self.maker.discard_cgroup(job, folder)

    def _enter(self, peer: Peer, job: Job, request: protocol.Request, moved: bool = False) -> None:
        self._decide_on(job, self.maker.register)
        self.registry.rehearse_wait(job)
        self._reply(peer, job, request, moved)

    def _decide_on(self, job: Job, line_up: Callable[[Job], None]) -> None:
        """Put in the queue a job whose shim is waiting for its answer, and record the outcome."""
        self.registry.asking = job.pid
        try:
            line_up(job)
            self.decide(job)
            if job.state is not State.RUNNING:
                self.registry.secure(job)
            else:
                job.shim_image = None
                self.registry.record(job)
        finally:
            self.registry.asking = None

    def _reply(self, peer: Peer, job: Job, request: protocol.Request, moved: bool = False) -> None:
        # In a pid namespace a shim names its cgroup wrongly, and we move it out of that one.
        keep_cgroup = job.cgroup is not None and not moved
        if job.removed:
            self._answer(peer, protocol.TERMINATE, protocol.REMOVED_CAUSE)
        elif job.state is State.REMOTE:
            self._answer(peer, protocol.OVERFLOW, self.overflow.terms(job), keep_cgroup)
        elif job.state is State.RUNNING or job.launched or self.registry.dry_run:
            job.shim_image = None
            nice = 0 if self.registry.dry_run else job.terms.nice
            self._answer(peer, protocol.RUN, b"%d" % nice, keep_cgroup)
        else:
            self.answered[peer] = job
            notice = protocol.NOTICE if self._is_noticed(job, request) else b""
            self._answer(peer, protocol.QUEUED, notice, keep_cgroup)

    def _is_noticed(self, job: Job, request: protocol.Request) -> bool:
        if self.maker.settings.policy == "classic":
            return True
        now = time.monotonic()
        while self.noticed and next(iter(self.noticed.values())) < now - NOTICE_EVERY_S:
            self.noticed.popitem(last=False)
        if not request.on_terminal or (job.uid, job.build) in self.noticed:
            return False
        self.noticed[job.uid, job.build] = now
        return True

    def _answer(
        self, peer: Peer, verdict: bytes, detail: bytes = b"", keep_cgroup: bool = False
    ) -> None:
        with suppress(OSError):
            peer.connection.send(protocol.encode_answer(verdict, detail, keep_cgroup))
        # A queued shim hangs up when it has printed its notice; frozen before, it could not.
        if verdict != protocol.QUEUED:
            self.door.drop(peer)

    def _left(self, peer: Peer) -> None:
        job = self.answered.pop(peer, None)
        if job and job in self.registry:
            self.registry.freeze(job)
        elif peer.pid not in self.registry.jobs and not self.sweep_due:
            # A shim that dies before it is a job leaves a cgroup that only its tag can find.
            self.sweep_due = True
            asyncio.get_running_loop().call_later(SWEEP_AFTER_S, self._sweep)

    def _sweep(self) -> None:
        self.sweep_due = False
        keep = {job.cgroup for job in self.registry.jobs.values()}
        loop = asyncio.get_running_loop()
        loop.run_in_executor(None, recovery.sweep, self.registry.spool, keep, True)
