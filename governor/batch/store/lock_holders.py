"""Keeping a process that is stopped or frozen from holding the store's lock for long.

Ctrl-Z is put off until the store is closed. SIGSTOP and a freeze cannot be, so whoever waits for
the lock lets its holder run until it has closed the store.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from governor.linux import pauses, proc
from governor.shim import files

STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
NUDGE = signal.SIGRTMAX - 2  # the daemon thaws a job for a moment, to let it handle a signal


def accept_nudges() -> None:
    """Handle `NUDGE`, which also marks a process as ours. Call this in the main thread."""
    signal.signal(NUDGE, lambda *_: None)


@contextmanager
def unstoppable() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def holders(path: Path) -> list[proc.Process]:
    """List the processes that have locked a file."""
    inode = b":%d" % path.stat().st_ino  # on btrfs the device numbers would not match
    locks = (line.split() for line in files.read("/proc/locks").splitlines())
    pids = {int(lock[4]) for lock in locks if lock[1] == b"POSIX" and lock[5].endswith(inode)}
    return list(filter(None, map(proc.find, pids)))


def hurry(path: Path) -> None:
    """Let those of our processes go on that have locked a file and cannot run."""
    for holder in holders(path):
        handled = proc.field(files.read(f"/proc/{holder.pid}/status"), b"SigCgt")
        if not (handled and int(handled[0], 16) & proc.bit(NUDGE)):
            continue
        if holder.stopped:  # it stops again when it leaves `unstoppable`
            proc.send(holder.pid, holder.start, signal.SIGCONT, signal.SIGTSTP)
        elif pauses.is_frozen(holder.pid) and not proc.pending_signals(holder.pid) & proc.bit(
            NUDGE
        ):
            proc.send(holder.pid, holder.start, NUDGE)
