"""Hearing that a job's process has ended."""

import asyncio
import os
import resource
from collections.abc import Callable
from contextlib import suppress

from governor.core.job import Job, State
from governor.kernel import pidfd, proc

SPARE_DESCRIPTORS = 400  # for connections, and for jobs that start to run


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

    def send(self, job: Job, number: int) -> None:
        """As `proc.send`, but cheaper where we hold the pidfd already."""
        if job not in self.handles:
            proc.send(job.pid, job.start, number)
            return
        with suppress(ProcessLookupError, PermissionError):
            pidfd.send_signal(self.handles[job], number)

    def forget(self, job: Job) -> None:
        if (handle := self.handles.pop(job, None)) is not None:
            asyncio.get_running_loop().remove_reader(handle)
            os.close(handle)
