"""Hearing of new programs: from the kernel's process connector, or else by polling."""

import asyncio
import errno
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress

import psutil

from governor.kernel.new_pids import PidPoller

SUBSCRIBE_S = 2.0  # in a container the kernel never replies
BATCH_S = 0.015  # the pause after a batch of other events, which bounds their cost
MAX_BATCH = 2000
BUFFER_SIZE = 2**22  # bytes
POLL_S = 0.04
IDLE_POLL_S = 0.25
YOUNG_S = 1.0  # a process is looked at again for this long, since its exec follows its fork
RESCAN_S = 5.0

# linux/netlink.h, connector.h and cn_proc.h
NLMSG_DONE, CN_IDX_PROC, CN_VAL_PROC, PROC_CN_MCAST_LISTEN, PROC_EVENT_EXEC = 3, 1, 1, 1, 2
SO_RCVBUFFORCE = 33
FILTER_REQUEST = struct.Struct("=IHHII IIIIHH II")
EVENT = struct.Struct("=36x I 12x 4x I")  # what happened, and to which thread group

Heard = Callable[[Iterable[int]], bool]  # whether any was of interest


def _subscribe() -> socket.socket:
    from pyroute2.netlink.connector.cn_proc import ProcEventSocket

    with ProcEventSocket() as source:
        source.bind()
        source.control(listen=True)
        return socket.socket(fileno=os.dup(source.fileno()))


def subscribe() -> socket.socket | None:
    """Open a socket that hears every exec, if the kernel allows that. This call blocks."""
    import pyroute2  # noqa: F401  (the slow part, which the time-out is not meant for)

    result: Future[socket.socket | None] = Future()

    def attempt() -> None:
        try:
            result.set_result(_subscribe())
        except Exception:  # pyroute2 raises its own kinds, and whatever its parser does
            result.set_result(None)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        events = result.result(SUBSCRIBE_S)
    except TimeoutError:
        return None
    if events:
        events.setblocking(False)
        with suppress(OSError):
            events.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, BUFFER_SIZE)
        # From Linux 6.6 this leaves out forks and exits; earlier kernels ignore it.
        header = FILTER_REQUEST.size, NLMSG_DONE, 0, 0, 0, CN_IDX_PROC, CN_VAL_PROC, 0, 0, 8, 0
        events.sendto(FILTER_REQUEST.pack(*header, PROC_CN_MCAST_LISTEN, PROC_EVENT_EXEC), (0, 0))
    return events


class Connector:
    """Reads the kernel's exec events. pyroute2's parser is too slow for 1,000 a second."""

    method = "connector"

    def __init__(self, events: socket.socket, heard: Heard, broken: Callable[[], None]) -> None:
        self.events = events
        self.heard = heard
        self.broken = broken
        self.loop = asyncio.get_running_loop()
        self.timer = self.loop.call_soon(self._listen)

    def _listen(self) -> None:
        self.loop.add_reader(self.events.fileno(), self._drain)

    def _drain(self) -> None:
        self.loop.remove_reader(self.events.fileno())
        self.timer = self.loop.call_later(BATCH_S, self._listen)
        pids: dict[int, None] = {}
        dropped = False
        for _ in range(MAX_BATCH):
            try:
                message, (sender, _) = self.events.recvfrom(256)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    self.broken()
                    return
                dropped = True
                continue
            if sender == 0 and len(message) >= EVENT.size:
                kind, pid = EVENT.unpack_from(message)
                if kind == PROC_EVENT_EXEC:
                    pids[pid] = None
        if self.heard(psutil.pids() if dropped else pids):  # one match brings more, so no pause
            self.timer.cancel()
            self._listen()

    def close(self) -> None:
        self.timer.cancel()
        self.loop.remove_reader(self.events.fileno())
        self.events.close()


class Poller:
    method = "polling"

    def __init__(self, heard: Heard) -> None:
        self.heard = heard
        self.loop = asyncio.get_running_loop()
        self.pids = PidPoller()
        self.rescanned_at = time.monotonic()
        self.pids.poll(self.rescanned_at)
        self.young: dict[int, float] = {}
        self.timer = self.loop.call_later(POLL_S, self._poll)

    def _poll(self) -> None:
        now = time.monotonic()
        new, gone = self.pids.poll(now)
        is_idle = now - self.pids.forked_at > RESCAN_S
        self.timer = self.loop.call_later(IDLE_POLL_S if is_idle else POLL_S, self._poll)
        self.young = {
            pid: at for pid, at in self.young.items() if now - at < YOUNG_S and pid not in gone
        }
        self.young |= dict.fromkeys(sorted(new), now)
        if now - self.rescanned_at > RESCAN_S:  # for an exec that came long after its fork
            self.rescanned_at = now
            self.heard(sorted(self.pids.known))
        else:
            self.heard(self.young)

    def close(self) -> None:
        self.timer.cancel()
