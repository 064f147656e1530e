"""Finding and ending a job's processes."""

import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from governor.core.job import KILL_AFTER_S

GIVE_UP_S = 2.0  # on a process that is stuck in the kernel, or runs as another user
POLL_S = 0.05
SERVERS = re.compile(r"-m governor( runner| daemon|\.jobs\.anchor)\b")


def _is_alive(process: psutil.Process) -> bool:
    try:
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not is_zombie
    except psutil.NoSuchProcess:
        return False


def below(top: psutil.Process, job: int) -> list[psutil.Process]:
    """List a process's descendants, but for a runner, daemon or anchor that started among them."""
    found = top.children(recursive=True)
    spared: set[psutil.Process] = set()
    for process in found:
        with suppress(psutil.Error):
            if process.pid != job and SERVERS.match(" ".join(process.cmdline()[2:5])):
                spared.update([process, *process.children(recursive=True)])
    return [process for process in found if process not in spared]


def of_session(job: int) -> set[psutil.Process]:
    """Find the processes in a job's Unix session, which its orphans keep, and those below them."""
    inside: dict[psutil.Process, int] = {}  # with their parents
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == job:
                inside[process] = process.ppid()
    found, pids = set(inside), {process.pid for process in inside}
    for process, parent in inside.items():
        with suppress(psutil.Error):
            found.update(() if parent in pids else below(process, job))
    return found


def end(members: Callable[[], list[psutil.Process]]) -> None:
    """Send SIGTERM to these processes, and later SIGKILL to those that are left or new."""

    def alive() -> list[psutil.Process]:
        return [process for process in members() if _is_alive(process)]

    def send(*numbers: int) -> None:
        for process in alive():
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                for number in numbers:
                    process.send_signal(number)

    send(signal.SIGTERM, signal.SIGCONT)
    deadline = time.monotonic() + KILL_AFTER_S
    while alive() and time.monotonic() < deadline + GIVE_UP_S:
        if time.monotonic() >= deadline:
            send(signal.SIGKILL)
        time.sleep(POLL_S)
