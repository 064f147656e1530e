"""Serving a batch runner's lasting connection."""

import asyncio
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from governor.api import api, control
from governor.api.backlogs import Backlogs
from governor.api.listener import Peer
from governor.api.runner_messages import Orders, Report, Ticket
from governor.api.runners import Runner, Runners
from governor.linux import proc
from governor.report.metrics import Metrics
from governor.report.usage import Usage
from governor.report.usage_file import Amounts

MAX_RUNNERS_PER_USER = 64

_decode = msgspec.json.Decoder(Ticket | Report).decode


@dataclass
class RunnerRequests:
    runners: Runners
    backlogs: Backlogs
    metrics: Metrics
    usage: Usage

    def adopt(self, request: api.Request, supervisor: Peer) -> None:
        process = proc.find(request.ids[0]) if request.ids else None
        if request.ticket and process:
            self.runners.adopt(process, supervisor, request.ticket, request.place)

    async def serve(self, peer: Peer, store: str) -> None:
        """Return when the runner has hung up, or makes no sense."""
        process, who = proc.find(peer.pid), proc.credentials(peer.pid)
        others = sum(runner.uid == peer.uid for runner in self.runners.open)
        if not (process and who and who.effective == peer.uid) or others >= MAX_RUNNERS_PER_USER:
            return

        def send(orders: Orders) -> None:
            try:
                peer.connection.sendall(msgspec.json.encode(api.Reply(orders)) + b"\n")
            except OSError:  # if it has only stopped reading, it joins again and starts afresh
                with suppress(OSError):
                    peer.connection.shutdown(socket.SHUT_RDWR)

        self.runners.add(runner := Runner(process, who, store, send))
        try:
            with suppress(OSError, ValueError, msgspec.DecodeError):
                await self._read(peer, runner)
        finally:
            self.backlogs.forget(runner)
            self.runners.remove(runner)

    async def _read(self, peer: Peer, runner: Runner) -> None:
        loop, rest = asyncio.get_running_loop(), b""
        while len(rest) < api.MAX_REQUEST:
            if not (received := await loop.sock_recv(peer.connection, api.MAX_REQUEST)):
                return
            began, (*lines, rest) = time.thread_time(), (rest + received).split(b"\n")
            for message in map(_decode, lines):
                self.runners.hear(runner, message)
                if isinstance(message, Report):
                    self.backlogs.hear(runner, message)
                    self.metrics.count_brief(runner.uid, message.finished, message.failed)
                    for each in message.used:
                        amounts = Amounts(each.brief, each.cpu, waited=each.waited)
                        self.usage.add(runner.uid, each.program, amounts)
            self.runners.answer()
            factor = 0 if peer.uid in (0, os.geteuid()) else control.REST_FACTOR
            await asyncio.sleep(factor * (time.thread_time() - began))
