"""Whether a process is kept from running, by a signal or by a cgroup."""

import os
import signal

from governor.linux import proc
from governor.shim import cgroup, files


def is_cgroup_frozen(directory: str) -> bool:
    return b"frozen 1" in files.read(f"{directory}/cgroup.events")


def is_frozen(pid: int) -> bool:
    directory = cgroup.directory_of(pid, cgroup.mount())
    return directory is not None and is_cgroup_frozen(os.fsdecode(directory))


def is_paused(pid: int) -> bool:
    process = proc.find(pid)
    # A process whose child was stopped just after a vfork cannot act on its own SIGSTOP.
    is_stopping = bool(proc.pending_signals(pid) & proc.bit(signal.SIGSTOP))
    return (process is not None and process.stopped) or is_stopping or is_frozen(pid)
