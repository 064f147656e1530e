"""What a process does to become the daemon of a spool."""

import os
import signal
import time
from contextlib import suppress

from governor.api.link import HANDOVER_S
from governor.core.errors import Problem
from governor.jobs import job_cgroups, recovery
from governor.jobs.spool import Spool
from governor.linux import open_file_locks, proc
from governor.shim import cgroup, files
from governor.systemd import job_tree

# The weight of 28 ordinary threads. With an equal share, the very storm that the daemon is there
# for could starve it until shims, guardian and watchdog all took it for hung.
NICE = -15


def take(spool: Spool) -> None:
    spool.create()
    deadline = time.monotonic() + recovery.LOCK_PATIENCE_S
    try:
        while not spool.lock(patience=0.2):
            if (pid := spool.signer()) or time.monotonic() > deadline:
                holder = f"another daemon (pid {pid})" if pid else "another process"
                raise Problem(f"{holder} holds {spool.path}/lock; stop it with `governor ctl stop`")
    except OSError as error:
        raise spool.unusable(error) from None


def take_over(spool: Spool) -> None:
    """Take a spool, also from a daemon that a shell has started. That leaves its jobs to us."""
    spool.create()
    daemon = proc.find(spool.signer() or 0)
    if not daemon or b"--for-shells" not in proc.arguments(daemon.pid, 4096):
        take(spool)
        return
    with (spool.path / "handover").open("wb") as turn:
        open_file_locks.take(turn.fileno())  # or its shells would start another
        proc.send(daemon.pid, daemon.start, signal.SIGTERM)
        if not spool.lock(patience=HANDOVER_S):
            take(spool)


def leave_job_cgroup(spool: Spool) -> None:
    """Leave a job's cgroup, or a daemon that a job has started would freeze itself."""
    directory = os.fsdecode(cgroup.directory_of(os.getpid(), cgroup.mount()) or b"")
    outside, inside, _ = directory.partition("/" + job_cgroups.prefix(spool.path))
    if inside:
        try:
            job_tree.send_back(outside, lambda: [os.getpid()])
        except OSError as error:
            raise Problem(
                f"cannot leave a job's cgroup: {error.strerror}; start the daemon outside any job"
            ) from None


def use_every_cpu() -> None:
    """Drop the affinity mask of the shell that started us, since later shells may have another."""
    os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))


def raise_priority() -> None:
    """Lower our nice value, unless an admin chose one. Threads and the guardian inherit it."""
    if os.getpriority(os.PRIO_PROCESS, 0) == 0:
        with suppress(PermissionError):  # it takes CAP_SYS_NICE
            os.setpriority(os.PRIO_PROCESS, 0, NICE)
        if os.getsid(0) == os.getpid():  # between sessions only the autogroup's value counts
            with suppress(OSError):
                files.write("/proc/self/autogroup", b"%d" % NICE)
