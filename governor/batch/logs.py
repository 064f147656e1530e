"""Reading jobs' logs."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from governor.batch import inside
from governor.batch.store import store
from governor.batch.store.directory import Directory
from governor.batch.store.job import BatchJob, State

POLL_S = 0.1
CHUNK = 2**16  # bytes


def _start_of_tail(log: BinaryIO, lines: int) -> int:
    """Return where the last lines of a file begin."""
    end = log.seek(0, os.SEEK_END)
    if not lines:
        return end
    end -= 1  # a newline there ends the last line, and begins none
    while end > 0:
        start = log.seek(max(end - CHUNK, 0))
        chunk = log.read(end - start)
        if (found := chunk.count(b"\n")) >= lines:
            return start + len(chunk.rsplit(b"\n", lines)[0]) + 1
        lines, end = lines - found, start
    return 0


def copy(
    directory: Directory,
    number: int,
    write: Callable[[bytes], object],
    tail: int | None = None,
    follow: bool = False,
) -> tuple[BatchJob, bool]:
    """Pass a job's output to `write`. Returns the job, and whether it has started."""
    position, check_wait = None, inside.WaitCheck()
    while True:
        with store.opened(directory) as jobs:
            [job] = jobs.named([number])
            is_running = job.state is State.OFFERED and jobs.attempt(job).has_started()
            if follow and not job.result:
                check_wait(jobs, [number], ())
        has_started = bool(is_running or job.failed_tries or (job.result and job.result.began))
        if has_started:  # else the log is an earlier run's
            with suppress(FileNotFoundError), directory.output(number).open("rb") as log:
                if position is None:
                    position = 0 if tail is None else _start_of_tail(log, tail)
                log.seek(position)
                while chunk := log.read(CHUNK):
                    write(chunk)
                position = log.tell()
        if job.result or not follow:
            return job, has_started
        position = position or 0
        time.sleep(POLL_S)
        directory.resume(b"")
