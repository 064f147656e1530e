"""How much memory can still be taken: from the machine, and within a cgroup's hard limit."""

import re
from pathlib import Path
from typing import NamedTuple

from governor.core import text
from governor.core.policy.model import MACHINE, Headroom
from governor.kernel import cgroup_limits, proc
from governor.shim import files

# A grower is stopped this far from the end.
KEPT_SHARE = 0.015
LEAST_KEPT, MOST_KEPT = 2**23, 2**29  # bytes
LEAST_KEPT_OF_MACHINE = 2**26  # bytes; with less, every program's code is dropped from memory
MARGIN_SHARE = 2 / 3  # of what is kept, which smaller jobs and a runaway's last try may use
OVER_LIMIT_SHARE = 0.1  # the same for `memory_limit`, beyond which there is real memory
ZRAM_BENEFIT = 2**26  # bytes that are assumed to compress to nothing, until zram has been used


class MachineMemory(NamedTuple):
    total: int
    available: int
    swap: int  # the memory that swapping could still free


def read(root: Path) -> MachineMemory:
    meminfo = b"\n" + files.read(f"{root}/meminfo")
    total, available, swap = (
        sum(map(int, proc.field(meminfo, name)[:1])) * 1024
        for name in (b"MemTotal", b"MemAvailable", b"SwapFree")
    )
    # ZFS gives up its cache under pressure, down to a minimum, but MemAvailable leaves it out.
    arc = files.read(f"{root}/spl/kstat/zfs/arcstats")
    if sizes := dict(re.findall(rb"(?m)^(size|c_min) +\d+ +(\d+)", arc)):
        available += max(int(sizes[b"size"]) - int(sizes[b"c_min"]), 0)
    return MachineMemory(total, available, swap and max(swap - _zram_cost(root), 0))


def _zram_cost(root: Path) -> int:
    """Return the memory that zram would take for itself, if it filled up with more of the same."""
    cost = 0.0
    swaps = files.read(f"{root}/swaps").decode(errors="replace")
    for name, size, used in re.findall(r"(?m)^/dev/(zram\d+)\s+\w+\s+(\d+)\s+(\d+)", swaps):
        if stats := files.read(f"{root.parent}/sys/block/{name}/mm_stat").split():
            share = int(stats[2]) / (int(stats[0]) + ZRAM_BENEFIT)  # taken, over stored
            cost += (int(size) - int(used)) * 1024 * min(share, 1)
    return int(cost)


def _kept(pool: str, size: int, share: float = 1.0) -> float:
    least = LEAST_KEPT_OF_MACHINE if pool == MACHINE else LEAST_KEPT
    return max(share * min(KEPT_SHARE * size, MOST_KEPT), least)


def never_given(pool: str, size: int) -> float:
    """Return the bytes that a runaway does not get even on its last try."""
    return _kept(pool, size, 1 - MARGIN_SHARE)


def _short_of_the_end(pool: str, name: str, size: int, left: int) -> Headroom:
    kept = _kept(pool, size)
    last_try = kept - never_given(pool, size)
    return Headroom(pool, name, int(left - kept), int(kept * MARGIN_SHARE), int(last_try))


def of_machine(memory: MachineMemory) -> Headroom:
    left = memory.available + memory.swap
    return _short_of_the_end(MACHINE, "the machine's memory", memory.total, left)


def of_limit(limit: int, held: int) -> Headroom:
    name = f"the memory_limit of {text.size(limit)}"
    return Headroom(MACHINE, name, limit - held, int(limit * OVER_LIMIT_SHARE))


def of_cgroup(directory: str, memory: cgroup_limits.Memory, swap: int) -> Headroom | None:
    """Return None if it has only `memory.high`, which slows a job but never kills it."""
    if memory.hard_limit is None:
        return None
    left = (
        memory.hard_limit - memory.used + (swap and min(swap, cgroup_limits.swap_left(directory)))
    )
    name = f"its cgroup's limit of {text.size(memory.hard_limit)}"
    return _short_of_the_end(directory, name, memory.hard_limit, int(left))
