"""Making this process the daemon of a spool."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from governor import cgroup, proc, recovery
from governor.daemon import Daemon
from governor.errors import Problem
from governor.settings import Settings
from governor.spool import Spool

# The weight of 28 ordinary threads. With an equal share, the very storm that the daemon is there
# for could starve it until shims, guardian and watchdog all took it for hung.
NICE = -15


def take_spool(path: Path) -> Spool:
    spool = Spool(path)
    spool.create()
    deadline = time.monotonic() + recovery.LOCK_PATIENCE_S
    try:
        while not spool.lock(patience=0.2):
            if (pid := spool.signer()) or time.monotonic() > deadline:
                holder = f"another daemon (pid {pid})" if pid else "another process"
                raise Problem(f"{holder} holds {spool.path}/lock; stop it with `governor ctl stop`")
    except OSError as error:
        raise spool.unusable(error) from None
    return spool


def leave_job_cgroup(spool: Spool) -> None:
    """Started by one of its own jobs, the daemon would freeze itself and its guardian."""
    folder = cgroup.folder_of(os.getpid(), cgroup.mount()) or b""
    outside, inside, _ = folder.partition(b"/" + cgroup.prefix(bytes(spool.path)))
    if inside:
        try:
            cgroup.write(outside + b"/cgroup.procs", b"0")
        except OSError as error:
            raise Problem(
                f"cannot leave a job's cgroup: {error.strerror}; start the daemon outside any job"
            ) from None


def raise_priority() -> None:
    """Before any thread is started, and the guardian. A value that an admin chose stays."""
    if os.getpriority(os.PRIO_PROCESS, 0) == 0:
        with suppress(PermissionError):  # it takes CAP_SYS_NICE
            os.setpriority(os.PRIO_PROCESS, 0, NICE)


def serve(
    path: Path,
    load_settings: Callable[[], Settings],
    dry_run: bool = False,
    for_shells: bool = False,
) -> None:
    settings = load_settings()
    os.umask(0o022)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # a shell's thread starts us with some blocked
    spool = take_spool(path)
    leave_job_cgroup(spool)
    spool.start_log()
    proc.shield_from_oom_killer()
    raise_priority()

    async def main() -> None:
        await Daemon(spool, load_settings, settings, dry_run, for_shells).run()

    asyncio.run(main())
