"""Writing a line where another process's output goes, without disturbing it."""

import os
import select
import signal
import socket
import stat
import termios
from contextlib import suppress

from governor.core import text
from governor.linux import job_control, pidfd, proc, tty

MAX_LINE = 1000  # characters; a pipe takes that many in one piece
KINDS = ("pipe:", "socket:", "/dev/pts/", "/dev/tty")  # as the links in /proc begin
TERMINAL_MASTER = os.makedev(5, 2)  # what is written to it counts as typed
TO_WRITE = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY


def is_stream(process: proc.Process, number: int) -> bool:
    return proc.link(process.pid, f"fd/{number}").startswith(KINDS)


def borrow(process: proc.Process, number: int) -> int | None:
    """Return a copy of a process's descriptor. Under Yama only root and its ancestors get one."""
    if is_stream(process, number) and (handle := proc.open_handle(process.pid, process.start)):
        try:
            with suppress(OSError):
                return pidfd.copy_descriptor(handle, number)
        finally:
            os.close(handle)
    return None


def reopen(process: proc.Process, number: int) -> int | None:
    """Open a process's pipe or terminal anew, with our own rights. A socket cannot be opened."""
    if is_stream(process, number) and proc.find(process.pid, process.start):
        with suppress(OSError):
            return os.open(f"/proc/{process.pid}/fd/{number}", TO_WRITE)
    return None


def open_terminal(process: proc.Process) -> int | None:
    """Open the terminal that a process was started from. An agent's commands have none."""
    for each in (process, *proc.ancestors(process)):
        for number in (2, 1, 0):
            if stream := tty.reach(each, number, lambda path: os.open(path, TO_WRITE)):
                return stream
    return None


def is_taken_over(stream: int, process: proc.Process) -> bool:
    """Whether a program draws on a terminal. It waits for single keys, but is no shell's prompt."""
    if not tty.is_raw(stream):
        return False
    alive = filter(None, (proc.find(process.pid, process.start), *proc.ancestors(process)))
    user = next((each for each in alive if each.terminal == os.fstat(stream).st_rdev), None)
    front = proc.find(user.foreground_group) if user else None
    if front is None or front.name not in job_control.SHELLS:
        return True
    children = filter(None, map(proc.find, proc.children(front.pid)))
    return any(child.group == front.group for child in children)


def write(stream: int, process: proc.Process, line: str) -> None:
    """Write a line to one of a process's streams, if that has room now, and close it.

    The open file may be shared, so its flags stay as they are.
    """
    data = os.fsencode(f"governor: {text.printable(line)[:MAX_LINE]}")
    # With `stty tostop`, a write from the background would stop us.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU, signal.SIGPIPE])
    with suppress(OSError, termios.error):
        status, room = os.fstat(stream), select.poll()
        room.register(stream, select.POLLOUT)
        if room.poll(0) != [(stream, select.POLLOUT)]:
            pass
        elif stat.S_ISFIFO(status.st_mode):
            os.write(stream, data + b"\n")
        elif stat.S_ISSOCK(status.st_mode):
            with socket.socket(fileno=os.dup(stream)) as connection:
                connection.send(data + b"\n", socket.MSG_DONTWAIT)
        elif status.st_rdev != TERMINAL_MASTER and not is_taken_over(stream, process):
            os.write(stream, data + b"\r\n")
    os.close(stream)
