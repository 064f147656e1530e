"""A runner's connection to the daemon."""

import math
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from governor.api import api
from governor.api.link import Link
from governor.api.runner_messages import Orders, Report, Ticket
from governor.batch.store.directory import Directory
from governor.core.errors import Problem
from governor.shim import locate, rescue

STOPPED = "no daemon answers; `governor wait` or the next `governor submit` starts one"


class Message(msgspec.Struct):
    result: Orders


_decode, _encode_lines = msgspec.json.Decoder(Message).decode, msgspec.json.Encoder().encode_lines


class DaemonLine:
    def __init__(self, directory: Directory, poll: select.poll, may_start: bool) -> None:
        self.link = Link(api.Request("shell", store=locate.digest(bytes(directory.path)).decode()))
        self.link.may_start, self.poll = may_start, poll
        self.why_no_daemon = STOPPED
        self.descriptor = -1
        self.spool = b""
        self.told: set[str] = set()  # the labels that this daemon has tickets for
        self.unread = b""
        self.asked_at = math.inf  # of the first report that has had no answer

    @property
    def is_open(self) -> bool:
        return self.descriptor >= 0

    @property
    def spools(self) -> list[Path] | None:
        return [self.link.client.spool] if self.link.client else None

    def open(self) -> None:
        if self.is_open:
            if time.monotonic() - self.asked_at > api.TIMEOUT_S:
                self.asked_at = math.inf
                rescue.call_guardian(self.spool)
            return
        try:
            client = self.link.connect()
            self.link.status["store"]  # an earlier release takes us for a shell
        except Problem as problem:
            if self.link.may_start or self.link.client:
                self.why_no_daemon = str(problem)
            self.link.close()
            raise Problem(self.why_no_daemon) from None
        finally:
            # If a daemon cannot start, the user has to change something before we try again.
            self.link.may_start = False
        self.why_no_daemon, self.told, self.unread, self.asked_at = STOPPED, set(), b"", math.inf
        self.descriptor, self.spool = client.connection.fileno(), bytes(client.spool)
        self.poll.register(self.descriptor, select.POLLIN)

    def send(self, report: Report, ticket_for: Callable[[str], Ticket]) -> None:
        """If this fails, `hear` is about to find that the daemon has gone."""
        new = [ticket_for(label) for label in report.waiting if label not in self.told]
        self.told, self.asked_at = set(report.waiting), min(self.asked_at, time.monotonic())
        if client := self.link.client:
            try:
                client.connection.sendall(_encode_lines([*new, report]))
            except OSError:
                with suppress(OSError):
                    client.connection.shutdown(socket.SHUT_WR)

    def hear(self) -> list[Orders]:
        """Return the orders that have come. If the daemon has gone, close the line."""
        received = b""
        if client := self.link.client:
            with suppress(OSError):
                received = client.connection.recv(api.MAX_REQUEST)
        *lines, self.unread = (self.unread + received).split(b"\n")
        orders, self.asked_at = [_decode(line).result for line in lines], math.inf
        if not received or any(each.stopped is not None for each in orders):
            self.poll.unregister(self.descriptor)
            self.descriptor = -1
            self.link.lose(any(each.stopped for each in orders))
        return orders
