"""Hearing of new programs: from the kernel's process connector, from inotify, or by polling."""

import ctypes
import math
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress

import psutil

from governor.linux import proc
from governor.linux.new_processes import NewProcesses
from governor.linux.timer import Reader, Timer

SUBSCRIBE_S = 2.0  # in a container the kernel never replies
BATCH_S = 0.005  # the pause after a batch of other events, which bounds their cost
MAX_BATCH = 2000
BUFFER_SIZE = 2**22  # bytes
POLL_S = 0.04
YOUNG_S = 1.0  # a process is looked at again for this long, since its exec follows its fork
ALERT_S = 10.0  # after a program of interest, since one brings more
RESCAN_S = 0.25
RESCAN_SHARE, RESTING_RESCAN_SHARE = 0.005, 0.0003  # of one CPU
# Every dynamically linked glibc program opens this file as it starts.
LOADER_CACHE = b"/etc/ld.so.cache"
IN_ATTRIB, IN_OPEN, IN_DELETE_SELF = 0x4, 0x20, 0x400
INOTIFY_EVENT = struct.Struct("=4x I 8x")

# linux/netlink.h, connector.h and cn_proc.h
NLMSG_DONE, CN_IDX_PROC, CN_VAL_PROC, PROC_CN_MCAST_LISTEN, PROC_EVENT_EXEC = 3, 1, 1, 1, 2
SO_RCVBUFFORCE = 33
FILTER_REQUEST = struct.Struct("=IHHII IIIIHH II")
EVENT = struct.Struct("=36x I 12x 4x I")  # what happened, and to which thread group

Heard = Callable[[Iterable[int]], bool]  # whether any was of interest


def subscribe() -> socket.socket | None:
    """Open a socket that hears every exec, if the kernel allows that. This call blocks."""
    from pyroute2.netlink.connector.cn_proc import ProcEventSocket

    result: Future[socket.socket | None] = Future()

    def attempt() -> None:
        try:
            with ProcEventSocket() as source:
                source.bind()
                source.control(listen=True)
                result.set_result(socket.socket(fileno=os.dup(source.fileno())))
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

    def __init__(self, events: socket.socket, heard: Heard) -> None:
        self.events = events
        self.heard = heard
        self.reader = Reader(events.fileno(), self._drain)

    def _drain(self) -> float:
        pids: dict[int, None] = {}
        dropped = False
        for _ in range(MAX_BATCH):
            try:
                message, (sender, _) = self.events.recvfrom(256)
            except BlockingIOError:
                break
            except OSError:  # ENOBUFS
                dropped = True
                continue
            if sender == 0 and len(message) >= EVENT.size:
                kind, pid = EVENT.unpack_from(message)
                if kind == PROC_EVENT_EXEC:
                    pids[pid] = None
        return 0 if self.heard(psutil.pids() if dropped else pids) else BATCH_S  # one brings more

    def close(self) -> None:
        self.reader.close()
        self.events.close()


class FileOpens:
    """Tells that a file has been opened: by default the loader's, so a program has started."""

    def __init__(
        self, path: bytes = LOADER_CACHE, kinds: int = IN_OPEN | IN_ATTRIB | IN_DELETE_SELF
    ) -> None:
        self.path, self.kinds = path, kinds
        self.libc = ctypes.CDLL(None)
        self.descriptor: int = self.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def watch(self) -> bool:
        return bool(self.libc.inotify_add_watch(self.descriptor, self.path, self.kinds) >= 0)

    def drain(self) -> bool:
        """Read the events, and return whether more will come. ldconfig replaces the file."""
        with suppress(BlockingIOError):
            events = INOTIFY_EVENT.iter_unpack(os.read(self.descriptor, 2**16))
            if any(kind != IN_OPEN for (kind,) in events):
                return self.watch()
        return True

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


class Poller:
    """Looks for new programs when inotify says so, and polls for the static ones.

    While no process starts, a poll reads only the number of the newest one. Even an idle desktop
    starts threads and processes, so it polls only each `resting_period` until one is of interest.
    """

    def __init__(
        self, heard: Heard, is_job: Callable[[int], bool], resting_period: Callable[[], float]
    ) -> None:
        self.heard, self.is_job, self.resting_period = heard, is_job, resting_period
        self.found_at, self.rescanned_at = -math.inf, time.monotonic()
        self.rescan_cost = 0.0  # seconds of CPU
        self.new = NewProcesses()
        self.events = FileOpens()
        self.method = "inotify" if self.events.watch() else "polling"
        self.young: dict[int, float] = {}
        self.names = {pid: proc.short_name(pid) for pid in self.new.find(self.rescanned_at)}
        self.reader = self.method == "inotify" and Reader(self.events.descriptor, self._started)
        self.timer = Timer(self._poll)
        self.timer.within(POLL_S)

    def _started(self) -> float:
        now = time.monotonic()
        if not self.events.drain():
            self.method = "polling"
        self.timer.within(POLL_S)
        is_found = self._look(now, ())
        if now - self.new.forked_at > YOUNG_S:  # so an old process has made this exec
            self.found_at = now
        return 0 if is_found else BATCH_S

    def _poll(self) -> None:
        now = time.monotonic()
        is_alert = now < self.found_at + ALERT_S
        share = RESCAN_SHARE if is_alert else RESTING_RESCAN_SHARE
        if now < self.rescanned_at + max(RESCAN_S, self.rescan_cost / share):
            self._look(now, ())
        else:
            began, pids = time.thread_time(), psutil.pids()
            self.names = {pid: self.names[pid] for pid in pids if pid in self.names}
            self._look(now, pids)  # for an exec that came long after its fork
            self.rescanned_at, self.rescan_cost = now, time.thread_time() - began
        self.timer.within(POLL_S if is_alert or self.young else self.resting_period())

    def _look(self, now: float, older: Iterable[int]) -> bool:
        """Report the processes that are new, or whose name has changed."""
        for pid in self.new.find(now):
            self.young[pid] = now
            self.names.pop(pid, None)
        changed = []
        for pid in [*self.young, *older]:
            name = b"" if self.is_job(pid) else proc.short_name(pid)
            if not name or now - self.young.get(pid, now) > YOUNG_S:
                self.young.pop(pid, None)
            if name and self.names.get(pid) != name:
                if pid in self.young and proc.arguments(pid, 1) == [b""]:
                    continue  # its exec is still under way
                self.names[pid] = name
                changed.append(pid)
        if is_found := bool(changed) and self.heard(changed):
            self.found_at = now
        return is_found

    def close(self) -> None:
        self.timer.cancel()
        if self.reader:
            self.reader.close()
        self.events.close()
