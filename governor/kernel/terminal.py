"""Whether somebody is typing at a job."""

import fcntl
import os
import stat
import termios
import time

from governor.kernel import proc

TYPING_S = 16.0  # the kernel updates a terminal's access time only once in 8 seconds


def is_typed_at(process: proc.Process, frozen: bool = False) -> bool:
    """Whether a process has read its terminal lately or, if frozen, has input waiting there."""
    if not process.terminal or process.foreground_group != process.group:
        return False
    # Keys pressed during a build are for the shell or for make, not for each compiler.
    is_command = process.pid == process.group
    try:
        # Through a handle, so that what we open is what we checked.
        handle = os.open(f"/proc/{process.pid}/fd/0", os.O_PATH)
    except OSError:
        return False
    try:
        status = os.fstat(handle)
        if not stat.S_ISCHR(status.st_mode) or status.st_rdev != process.terminal:
            return False
        if frozen:
            return is_command and _has_input(f"/proc/self/fd/{handle}")
        by_this_job = is_command or status.st_atime > proc.epoch_of(process.start)
        return by_this_job and time.time() - status.st_atime < TYPING_S
    except OSError:  # hung up
        return False
    finally:
        os.close(handle)


def _has_input(path: str) -> bool:
    terminal = os.open(path, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
    try:
        return any(fcntl.ioctl(terminal, termios.FIONREAD, bytes(4)))
    finally:
        os.close(terminal)
