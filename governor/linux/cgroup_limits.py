"""The CPU and memory limits that enclose a process, on cgroup v2 or v1."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from governor.shim import cgroup, files

POOL_RESERVE = 0.05  # of a cgroup's limit: page tables, and growth between two readings


def _words(path: Path | str) -> list[bytes]:
    return files.read(str(path)).split()


def table(path: Path | str) -> dict[bytes, int]:
    words = _words(path)
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


class Hierarchy:
    """The cgroups of one controller."""

    def __init__(self, controller: bytes) -> None:
        self.controller = controller if cgroup.mount(controller) else b""
        self.mount = cgroup.mount(self.controller)

    def directory_of(self, pid: int) -> str | None:
        directory = cgroup.directory_of(pid, self.mount, self.controller)
        return None if directory is None else os.fsdecode(directory)

    def upwards(self, directory: str | None) -> Iterator[Path]:
        if directory and self.mount:
            top = Path(os.fsdecode(self.mount[0]))
            yield from (
                p for p in (Path(directory), *Path(directory).parents) if p.is_relative_to(top)
            )


def cpu_quota(directory: Path) -> float | None:
    """Return a number of CPUs."""
    words = _words(directory / "cpu.max") or [
        *_words(directory / "cpu.cfs_quota_us"),
        *_words(directory / "cpu.cfs_period_us"),
    ]
    return int(words[0]) / int(words[1]) if words and words[0].isdigit() else None


def cpu_used(directory: Path | str) -> float | None:
    """Return the CPU seconds used. On v1 that needs cpuacct mounted together with cpu."""
    if (words := _words(f"{directory}/cpu.stat"))[:1] == [b"usage_usec"]:
        return int(words[1]) / 1e6
    return next((int(each) / 1e9 for each in _words(f"{directory}/cpuacct.usage")), None)


def _lowest(directory: Path | str, *names: str) -> int | None:
    words = (word for name in names for word in _words(f"{directory}/{name}"))
    return min((int(word) for word in words if word.isdigit()), default=None)


def memory_limit(directory: Path | str) -> int | None:
    return _lowest(directory, "memory.max", "memory.high", "memory.limit_in_bytes")


class Memory(NamedTuple):
    used: int  # without what the kernel can drop
    slab: int  # caches that are left out of that, but that the kernel may be unable to drop
    swapped: int
    free: int  # under its lowest limit, less the reserve
    hard_limit: int | None  # at which the kernel kills


def memory(directory: str) -> Memory | None:
    limit = memory_limit(directory)
    used = _lowest(directory, "memory.current", "memory.usage_in_bytes")
    if limit is None or used is None:
        return None
    stats = table(f"{directory}/memory.stat")
    names = (b"active_file", b"inactive_file", b"slab_reclaimable", b"swap")
    *cache, slab, swapped = (stats.get(b"total_" + name, stats.get(name, 0)) for name in names)
    used -= sum(cache) + slab
    swapped = swapped or _lowest(directory, "memory.swap.current") or 0
    hard_limit = _lowest(directory, "memory.max", "memory.limit_in_bytes")
    return Memory(used, slab, swapped, int(limit * (1 - POOL_RESERVE)) - used, hard_limit)


def swap_left(directory: str) -> float:
    """Return how much more a cgroup may put in swap. On v1 the limit is on memory and swap."""

    def left(limit: str, used: str) -> float:
        most = _lowest(directory, limit)
        return math.inf if most is None else most - (_lowest(directory, used) or 0)

    if (together := left("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")) < math.inf:
        return together - left("memory.limit_in_bytes", "memory.usage_in_bytes")
    return left("memory.swap.max", "memory.swap.current")
