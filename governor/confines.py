"""The CPU and memory limits that enclose a process, on cgroup v2 or v1."""

import os
from collections.abc import Iterator
from pathlib import Path

from governor import cgroup, proc

POOL_RESERVE = 0.05  # of a cgroup's limit: page tables, and growth between two readings


def _words(path: Path | str) -> list[bytes]:
    return proc.read(str(path), 16384).split()


def _table(path: Path | str) -> dict[bytes, int]:
    words = _words(path)
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


class Hierarchy:
    """The cgroups of one controller."""

    def __init__(self, controller: bytes) -> None:
        self.controller = controller if cgroup.mount(controller) else b""
        self.mount = cgroup.mount(self.controller)

    def folder_of(self, pid: int) -> str | None:
        try:
            folder = cgroup.folder_of(pid, self.mount, self.controller)
        except (FileNotFoundError, ProcessLookupError):
            return None
        return None if folder is None else os.fsdecode(folder)

    def upwards(self, folder: str | None) -> Iterator[Path]:
        if folder and self.mount:
            top = Path(os.fsdecode(self.mount[0]))
            yield from (p for p in (Path(folder), *Path(folder).parents) if p.is_relative_to(top))


def cpu_quota(folder: Path) -> float | None:
    """In CPUs."""
    words = _words(folder / "cpu.max") or [
        *_words(folder / "cpu.cfs_quota_us"),
        *_words(folder / "cpu.cfs_period_us"),
    ]
    return int(words[0]) / int(words[1]) if words and words[0].isdigit() else None


def cpu_used(folder: Path) -> float | None:
    """In seconds. On v1 it is known only where cpuacct is mounted together with cpu."""
    if nanoseconds := _words(folder / "cpuacct.usage"):
        return int(nanoseconds[0]) / 1e9
    microseconds = _table(folder / "cpu.stat").get(b"usage_usec")
    return None if microseconds is None else microseconds / 1e6


def memory_limit(folder: Path | str) -> int | None:
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    words = (word for name in names for word in _words(f"{folder}/{name}"))
    return min((int(word) for word in words if word.isdigit()), default=None)


def memory_free(folder: str) -> int | None:
    limit = memory_limit(folder)
    used = _words(f"{folder}/memory.current") or _words(f"{folder}/memory.usage_in_bytes")
    if limit is None or not used:
        return None
    stats = _table(f"{folder}/memory.stat")
    names = (b"active_file", b"inactive_file", b"slab_reclaimable")
    reclaimable = sum(stats.get(b"total_" + name, stats.get(name, 0)) for name in names)
    return int(limit * (1 - POOL_RESERVE)) - int(used[0]) + reclaimable
