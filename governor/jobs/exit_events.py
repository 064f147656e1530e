"""Hearing that a job's process has ended, and how."""

import asyncio
import fcntl
import os
import resource
import struct
from collections.abc import Callable

from governor.core.job import Job, State
from governor.linux import proc
from governor.shim import files

SPARE_DESCRIPTORS = 400  # for connections, and for jobs that start to run

# From linux/pidfd.h. The ioctl is _IOWR(0xFF, 11, struct pidfd_info), in its first size.
PIDFD_GET_INFO = 0xC040FF0B
PIDFD_INFO_EXIT = 1 << 3
PIDFD_INFO = struct.Struct("=Q52xi")  # mask, and exit_code


def _status_of_zombie(job: Job) -> int | None:
    """Read the wait status of a process that its parent has yet to collect."""
    fields = files.read(f"/proc/{job.pid}/stat").rpartition(b")")[2].split()
    if not fields or fields[0] not in b"ZX" or int(fields[19]) != job.start:
        return None
    status, wchan = int(fields[49]), int(fields[32])
    # Both are shown as 0 to a reader who may not trace the process.
    return status if (status or wchan) and int(fields[17]) <= 1 else None


def _status_of_collected(handle: int) -> int | None:
    """Ask a pidfd for the wait status, which it keeps since Linux 6.15."""
    try:
        answer = fcntl.ioctl(handle, PIDFD_GET_INFO, PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0))
    except OSError:
        return None
    mask, status = PIDFD_INFO.unpack(answer)
    return int(status) if mask & PIDFD_INFO_EXIT else None


class ExitEvents:
    """Holds a pidfd for each job. If descriptors run short, the patrol polls waiting jobs."""

    def __init__(self, ended: Callable[[Job], None]) -> None:
        self.ended = ended
        self.handles: dict[Job, int] = {}
        _, self.most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self.most, self.most))

    def watch(self, job: Job) -> None:
        spare = SPARE_DESCRIPTORS // (2 if job.state is State.RUNNING else 1)
        if job in self.handles or len(self.handles) >= self.most - spare:
            return
        loop = asyncio.get_running_loop()
        handle = proc.open_handle(job.pid, job.start)
        if handle is None:
            loop.call_soon(self.ended, job)
        else:
            self.handles[job] = handle
            loop.add_reader(handle, self.ended, job)

    def status(self, job: Job) -> int | None:
        """Return an ended job's exit status, negative for a signal, if the kernel offers it."""
        status = _status_of_zombie(job)
        if status is None and job in self.handles:
            status = _status_of_collected(self.handles[job])
        return None if status is None else os.waitstatus_to_exitcode(status)

    def forget(self, job: Job) -> None:
        if (handle := self.handles.pop(job, None)) is not None:
            asyncio.get_running_loop().remove_reader(handle)
            os.close(handle)
