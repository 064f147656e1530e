"""Which job each process on a GPU belongs to."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from governor.core.gpu import Gpu
from governor.linux import proc

FIRST_PID_NAMESPACE = 0xEFFFFFFC  # its inode number, which the kernel fixes
# This much may belong to no listed process on an idle GPU: the driver's own, or Windows' under WSL.
UNLISTED_SIZE = 2 * 2**30
UNLISTED_SHARE = 1 / 8


@cache
def has_the_hosts_pids() -> bool:
    """In a container the driver may give the host's pids, which here are other processes."""
    with suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino == FIRST_PID_NAMESPACE
    return False


def attribute(gpu: Gpu, owner_of: Callable[[proc.Process], int | None]) -> None:
    """Fill in what each job uses. A process that we cannot be sure of is a stranger."""
    gpu.has_strangers = gpu.unlisted > max(UNLISTED_SIZE, UNLISTED_SHARE * gpu.total)
    for pid, size in gpu.processes:
        process = proc.find(pid) if has_the_hosts_pids() else None
        if size is not None and process and (owner := owner_of(process)):
            gpu.used[owner] = gpu.used.get(owner, 0) + size
        else:
            gpu.has_strangers = True
