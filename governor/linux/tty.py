"""Whether somebody is typing at a process."""

import fcntl
import os
import stat
import termios
import time
from collections.abc import Callable
from typing import TypeVar

from governor.linux import proc, sockets
from governor.shim import files

TYPING_S = 16.0  # the kernel updates a terminal's access time only once in 8 seconds
# Where the kernel keeps a process that waits for a line. The second is also for a TCP socket.
READING, WAITING = b"n_tty_read", b"wait_woken"
LOCAL_MODES = 3  # in the list that tcgetattr returns

T = TypeVar("T")


def is_typed_at(process: proc.Process) -> bool:
    """Whether a process has read its terminal lately."""
    return _ask_terminal(process, lambda path: _was_read(process, path))


def is_interactive(process: proc.Process) -> bool:
    """Whether it is also waiting for single keys, as an editor or a shell's prompt does."""
    return _ask_terminal(process, lambda path: _was_read(process, path) and _open(path, is_raw))


def is_attended(process: proc.Process) -> bool:
    """Whether a process waits for a line or for keys, as an agent, an editor or a REPL does."""

    def reads(path: str) -> bool:
        sleeps_in = files.read(f"/proc/{process.pid}/wchan")
        is_reading = sleeps_in == READING or (sleeps_in == WAITING and not sockets.of(process.pid))
        return is_reading or _open(path, is_raw)

    return _ask_terminal(process, reads)


def has_input_waiting(process: proc.Process) -> bool:
    """Whether keys wait for a command. Those pressed during a build are not for each compiler."""

    def has_input(terminal: int) -> bool:
        return any(fcntl.ioctl(terminal, termios.FIONREAD, bytes(4)))

    return process.pid == process.group and _ask_terminal(process, lambda p: _open(p, has_input))


def is_raw(terminal: int) -> bool:
    return not termios.tcgetattr(terminal)[LOCAL_MODES] & termios.ICANON


def _was_read(process: proc.Process, path: str) -> bool:
    read_at = os.stat(path).st_atime
    by_this_process = process.pid == process.group or read_at > proc.epoch_of(process.start)
    return by_this_process and time.time() - read_at < TYPING_S


def _open(path: str, ask: Callable[[int], bool]) -> bool:
    terminal = os.open(path, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
    try:
        return ask(terminal)
    finally:
        os.close(terminal)


def _ask_terminal(process: proc.Process, ask: Callable[[str], bool]) -> bool:
    """Ask about a foreground process's standard input, if that is its terminal."""
    return process.foreground_group == process.group and bool(reach(process, 0, ask))


def reach(process: proc.Process, number: int, use: Callable[[str], T]) -> T | None:
    """Call `use` with a path to a process's descriptor, but only if that is its terminal."""
    # Looking at a file on NFS could block.
    if not (process.terminal and proc.link(process.pid, f"fd/{number}").startswith("/dev/")):
        return None
    try:
        # So that what we open is what we checked.
        handle = os.open(f"/proc/{process.pid}/fd/{number}", os.O_PATH)
        try:
            status = os.fstat(handle)
            is_terminal = stat.S_ISCHR(status.st_mode) and status.st_rdev == process.terminal
            return use(f"/proc/self/fd/{handle}") if is_terminal else None
        finally:
            os.close(handle)
    except (OSError, termios.error):  # gone, or hung up
        return None
