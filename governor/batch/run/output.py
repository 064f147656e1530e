"""Carrying a job's output to its log.

The job writes to a pipe. If it had the file itself, `echo x > /dev/stderr` would open that again,
and empty it. A thread of the supervisor copies the pipe to the log. Its understudy takes over
when the supervisor is killed, or has ended before something that the job left behind.
"""

import errno
import fcntl
import os
import select
import threading
from contextlib import suppress

from governor.batch.store.directory import Directory
from governor.linux import helpers

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
RETRY_S = 1.0  # while the disk is full; the job waits once the pipe is full too
RESERVE_TRIES = 30  # a command has used the reserve for this many seconds, or has been killed


class Output:
    def __init__(self, directory: Directory, number: int, keeps_earlier: bool) -> None:
        self.reserve, path = directory.reserve, directory.output(number)
        path.parent.mkdir(0o700, exist_ok=True)  # its user may have cleared it
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if keeps_earlier else os.O_TRUNC)
        self.log = os.open(path, flags, 0o600)
        self.reader, self.writer = os.pipe()
        self.is_mid_line = False
        self.error: str | None = None  # why some of the output is not in the log
        self.is_unwanted = threading.Event()  # set it to stop waiting for room on the disk
        self.understudy = helpers.Understudy(
            "cat || cat >/dev/null",
            stdin=self.reader,
            stdout=self.log,
            env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}", "LOAD": "off"},
        )

    def start(self) -> None:
        """Begin to copy. Call this once the job's process has been forked."""
        os.close(self.writer)
        self._job_ended = os.eventfd(0)
        threading.stack_size(2**18)  # not by `ulimit -s`, which may be huge
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def finish(self, seconds: float) -> bool:
        """Wait for the last output of a job that has ended, and return whether it is in the log."""
        os.eventfd_write(self._job_ended, 1)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def remark(self, line: str) -> None:
        with suppress(OSError):
            os.write(self.log, b"\n" * self.is_mid_line + f"governor: {line}\n".encode())

    def _copy(self) -> None:
        is_last = False
        while not is_last:
            ready = select.select([self.reader, self._job_ended], [], [])[0]
            is_last = self._job_ended in ready
            if select.select([self.reader], [], [], 0)[0]:
                chunk = os.read(self.reader, fcntl.fcntl(self.reader, fcntl.F_GETPIPE_SZ))
                if not chunk:  # nothing can write any more, so there is nothing to take over
                    self.understudy.close()
                    return
                self.is_mid_line = not chunk.endswith(b"\n")
                self._write(chunk)

    def _await_room(self) -> bool:
        """Pause, and return whether to try again. Space that `rm` has just freed is not ours."""
        for _ in range(RESERVE_TRIES):
            if self.is_unwanted.wait(RETRY_S):
                return False
            if self.reserve.exists():
                break
        return True

    def _write(self, chunk: bytes) -> None:
        while chunk and not (self.error and self.is_unwanted.is_set()):
            try:
                chunk = chunk[os.write(self.log, chunk) :]
            except OSError as error:
                if error.errno not in DISK_FULL or not self._await_room():
                    self.error = error.strerror
                    return
