"""Which job each process on a GPU belongs to."""

from collections.abc import Callable

from governor.core.gpu import Gpu
from governor.linux import proc

# This much may belong to no listed process on any GPU, and be the driver's own.
UNLISTED_SIZE = 2 * 2**30
UNLISTED_SHARE = 1 / 8
# Under WSL, Windows may hold this much of an idle GPU, or half of it.
WINDOWS_SIZE = 8 * 2**30


def attribute(gpu: Gpu, owner_of: Callable[[proc.Process], int | None]) -> None:
    """Fill in what each job uses. A process that we cannot be sure of is a stranger."""
    windows = 0 if gpu.is_busy else min(WINDOWS_SIZE, gpu.total / 2)
    gpu.has_strangers = gpu.unlisted > max(UNLISTED_SIZE, UNLISTED_SHARE * gpu.total, windows)
    for pid, size in gpu.processes:
        # In a container the driver may give the host's pids, which here are other processes.
        process = proc.find(pid) if proc.is_in_first_pid_namespace() else None
        if size is not None and process and (owner := owner_of(process)):
            gpu.used[owner] = gpu.used.get(owner, 0) + size
        else:
            gpu.has_strangers = True
