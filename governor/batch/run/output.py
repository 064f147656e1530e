"""Carrying the output of a supervisor's jobs to their logs.

A job writes to a pipe. If it had the file itself, `echo x > /dev/stderr` would open that again, and
empty it. The supervisor copies the pipe to the log. Its understudy takes over when the supervisor
is killed, or leaves because something that a job left behind can still write.
"""

import errno
import fcntl
import math
import os
import time
from contextlib import suppress

from governor.batch.store.directory import Directory
from governor.linux import helpers

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
RETRY_S = 1.0  # while the disk is full; the job waits once the pipe is full too
RESERVE_S = 30.0  # a command has used the reserve for this long, or has been killed
# Its standard output is a file in memory, with the name of the present log.
TAKE_OVER = 'umask 077; read name </proc/self/fd/1; cat >>"$LOGS/$name" || cat >/dev/null'


class Output:
    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.reader, writer = os.pipe()
        os.close(writer)
        self.name = os.memfd_create("log")
        path, self.logs = f"{os.defpath}:{os.environ.get('PATH', '')}", str(directory.outputs)
        self.understudy = helpers.Understudy(
            TAKE_OVER,
            stdin=self.reader,
            stdout=self.name,
            env={"PATH": path, "LOAD": "off", "LOGS": self.logs},
        )
        # Not the same open file, whose flags the understudy would share.
        self.source = os.open(f"/proc/self/fd/{self.reader}", os.O_RDONLY | os.O_NONBLOCK)
        self.log, self.is_open = -1, False

    def begin(self, number: int, keeps_earlier: bool) -> int:
        """Return the descriptor for a job's output. Call `end` when the job has ended."""
        if self.log >= 0:
            os.close(self.log)
        self.log, self.unwritten, self.full_since = -1, b"", math.inf
        self.path = f"{self.logs}/b{number}"
        if not keeps_earlier:
            with suppress(FileNotFoundError):
                os.unlink(self.path)
        self.is_mid_line = False
        self.is_wanted = True  # else it does not wait for room on the disk
        self.error: str | None = None  # why some of the output is not in the log
        os.pwrite(self.name, b"b%d\n" % number, 0)
        self.writer: int | None = os.open(f"/proc/self/fd/{self.reader}", os.O_WRONLY)
        self.is_open = True  # something may still write
        return self.writer

    def end(self) -> bool:
        """Copy the last output of a job, and return whether the log has it."""
        if self.writer is not None:
            os.close(self.writer)
        self.writer = None
        # What the job has left behind may write without end. The second look finds that out.
        return self.copy() and self.copy()

    @property
    def descriptors(self) -> list[int]:
        """What to watch for a reason to call `copy`. Call it each `RETRY_S` all the same."""
        return [self.source] if self.is_open and not self.unwritten else []

    def copy(self) -> bool:
        """Copy all that is in the pipe, and return whether the log has it."""
        if self.unwritten and self._may_try_again():
            self._write()
        if not self.unwritten and self.is_open:
            with suppress(BlockingIOError):
                self.unwritten = os.read(self.source, fcntl.fcntl(self.source, fcntl.F_GETPIPE_SZ))
                if self.unwritten:
                    self.is_mid_line = not self.unwritten.endswith(b"\n")
                    self._write()
                else:
                    self.is_open = False
        return not self.unwritten

    def remark(self, line: str) -> None:
        with suppress(OSError):
            os.write(self._log(), b"\n" * self.is_mid_line + f"governor: {line}\n".encode())

    def _log(self) -> int:
        """A job that prints nothing gets no file."""
        if self.log < 0:
            with suppress(FileExistsError):
                os.mkdir(self.logs, 0o700)  # its user may have cleared it
            self.log = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        return self.log

    def _may_try_again(self) -> bool:
        """Space that `rm` has just freed is not ours."""
        waited = time.monotonic() - self.full_since
        is_due = waited >= RESERVE_S or (waited >= RETRY_S and self.directory.reserve.exists())
        return is_due or not self.is_wanted

    def _write(self) -> None:
        try:
            while self.unwritten and (self.is_wanted or self.full_since == math.inf):
                self.unwritten = self.unwritten[os.write(self._log(), self.unwritten) :]
                self.full_since = math.inf
        except OSError as error:
            if error.errno in DISK_FULL:
                self.full_since = time.monotonic()
            if error.errno in DISK_FULL and self.is_wanted:
                return
            self.error = error.strerror
        if self.unwritten:
            self.error, self.unwritten = self.error or os.strerror(errno.ENOSPC), b""
