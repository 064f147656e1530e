"""The little that the running daemon asks of systemd."""

import os
import socket
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from governor.linux import proc
from governor.linux.polling import until

if TYPE_CHECKING:
    import asyncio

PATIENCE_S = 5.0


def notify(state: str) -> None:
    """Tell systemd our state, as sd_notify(3) does."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.setblocking(False)
            manager.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)


def feed_watchdog(loop: "asyncio.AbstractEventLoop") -> None:
    """Keep telling systemd that the event loop runs, so that it restarts a hung daemon."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    if microseconds.isdecimal() and is_ours:
        notify("WATCHDOG=1")
        loop.call_later(int(microseconds) / 1e6 / 3, feed_watchdog, loop)


def enter_own_scope(purpose: str) -> None:
    """Move this process to a scope of the user's own manager, if there is one."""
    runtime = os.environ.get("XDG_RUNTIME_DIR", "/nonexistent")
    if not os.path.exists(f"{runtime}/systemd/private"):
        return
    from governor.systemd import manager

    unit = f"{purpose}-{os.getpid()}-{int(time.time())}.scope"
    with suppress(OSError):
        with manager.connect(os.geteuid(), runtime) as connection:
            # A delegated scope goes on when the OOM killer takes one of its processes.
            connection.start_scope(unit, [os.getpid()], {"DelegateControllers": ("as", [])}, {})
        await_scope(os.getpid(), unit)


def is_stopping() -> bool:
    """Whether the machine, or this user's manager, is shutting down. This call blocks."""
    if not os.path.isdir("/run/systemd/system"):
        return False
    from governor.systemd import manager

    for uid in (os.geteuid(), None):
        with suppress(OSError), manager.connect(uid) as connection:
            if connection.get(manager.MANAGER, "SystemState") == "stopping":
                return True
    return False


def is_oomd_running() -> bool:
    return os.access("/sys/fs/cgroup/system.slice/systemd-oomd.service", os.F_OK)


def await_scope(pid: int, unit: str) -> bool:
    """Wait until systemd has moved a process, and return whether it has."""
    until(lambda: unit.encode() in proc.cgroups(pid) or not proc.find(pid), PATIENCE_S)
    return unit.encode() in proc.cgroups(pid)
