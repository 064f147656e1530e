"""The little that the running daemon asks of systemd."""

import os
import socket
import subprocess
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from governor.kernel import proc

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
    """Move this process to a delegated scope of the user's own manager, if there is one."""
    if not os.path.exists(f"{os.environ.get('XDG_RUNTIME_DIR', '/nonexistent')}/systemd/private"):
        return
    unit = f"{purpose}-{os.getpid()}-{int(time.time())}.scope"
    manager = [
        "org.freedesktop.systemd1",
        "/org/freedesktop/systemd1",
        "org.freedesktop.systemd1.Manager",
    ]
    properties = f"3 PIDs au 1 {os.getpid()} Delegate b true CollectMode s inactive-or-failed"
    call = ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", *properties.split(), "0"]
    with suppress(OSError, subprocess.SubprocessError):
        command = ["busctl", "--user", "call", *manager, *call]
        subprocess.run(
            command, check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=PATIENCE_S
        )
        await_scope(os.getpid(), unit)  # the call only queues the move


def set_user_property(unit: str, setting: str) -> None:
    command = ["systemctl", "--user", "set-property", "--runtime", "--", unit, setting]
    with suppress(OSError, subprocess.SubprocessError):
        subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=PATIENCE_S)


def is_oomd_running(cgroup_root: bytes) -> bool:
    return os.access(cgroup_root + b"/system.slice/systemd-oomd.service", os.F_OK)


def await_scope(pid: int, unit: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while unit.encode() not in proc.cgroups(pid):
        if not proc.find(pid) or time.monotonic() > deadline:
            return
        time.sleep(0.01)
