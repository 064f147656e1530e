"""How much memory can still be taken: from the machine, and within a cgroup's hard limit.

These figures are estimates. They may make a job wait, but the kernel decides when memory is gone.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from governor.core import text
from governor.core.workspace import whose
from governor.linux import cgroup_limits, pressure, proc
from governor.policy.model import MACHINE, SHORT_SHARE, Headroom
from governor.shim import files

# A job that grows is frozen this far from the end.
KEPT_SHARE = 0.015
LEAST_KEPT, MOST_KEPT = 2**23, 2**29  # bytes
LEAST_KEPT_OF_MACHINE = 2**26  # bytes; with less, every program's code is dropped from memory
MARGIN_SHARE = 2 / 3  # of what is kept, for a job that the kernel could not kill alone
OVER_LIMIT_SHARE = 0.25  # of a limit of ours, for the jobs that run while others are frozen
ZRAM_BENEFIT = 2**26  # bytes that are assumed to compress to nothing, until zram has been used
LEAST_SWAP = 2**22  # bytes; with less, swap is full
THRASHING_S = 10.0  # the span of the kernel's `avg10`
THRASHING_SHARE = 0.5  # of that span; jobs that fit can stall for a second or two


class Figures(NamedTuple):
    total: int
    available: int
    surely_available: int  # without the kernel's own caches, which can be pinned
    swap: int  # the memory that swapping could still free
    used: int  # with swap


def read(root: Path) -> Figures:
    meminfo = b"\n" + files.read(f"{root}/meminfo")
    names = b"MemTotal", b"MemAvailable", b"SReclaimable", b"SwapTotal", b"SwapFree"
    total, available, slab, all_swap, swap = (proc.size(meminfo, name) for name in names)
    surely_available, available = available - slab, available + _zfs_cache(root)
    in_zram, zram_cost = _zram(root) if all_swap else (0, 0)
    used = total - available + all_swap - swap - in_zram
    return Figures(total, available, surely_available, max(swap - zram_cost, 0), used)


def _zfs_cache(root: Path) -> int:
    """Return what ZFS would give up under pressure, which MemAvailable leaves out."""
    arc = files.read(f"{root}/spl/kstat/zfs/arcstats")
    sizes = dict(re.findall(rb"(?m)^(size|c_min) +\d+ +(\d+)", arc))
    # LXC mounts a container's own figures over meminfo, and the cache is then the host's.
    if not sizes or os.stat(root / "meminfo").st_dev != os.stat(root).st_dev:
        return 0
    return max(int(sizes[b"size"]) - int(sizes[b"c_min"]), 0)


def _zram(root: Path) -> tuple[int, int]:
    """Return the memory that zram has taken, and would take to fill up with more of the same."""
    taken, cost = 0, 0.0
    swaps = files.read(f"{root}/swaps").decode(errors="replace")
    for name, size, used in re.findall(r"(?m)^/dev/(zram\d+)\s+\w+\s+(\d+)\s+(\d+)", swaps):
        if stats := files.read(f"{root.parent}/sys/block/{name}/mm_stat").split():
            share = int(stats[2]) / (int(stats[0]) + ZRAM_BENEFIT)  # taken, over stored
            taken += int(stats[2])
            cost += (int(size) - int(used)) * 1024 * min(share, 1)
    return taken, int(cost)


def _of_kernel(
    pool: str, name: str, memory: Figures, stalls: str, recent_pressure: float
) -> Headroom:
    least = LEAST_KEPT_OF_MACHINE if pool == MACHINE else LEAST_KEPT
    share = min(KEPT_SHARE * memory.total, MOST_KEPT)
    kept, never_given = max(share, least), max(share * (1 - MARGIN_SHARE), least)
    is_used_up = memory.surely_available < SHORT_SHARE * memory.total and memory.swap < LEAST_SWAP
    return Headroom(
        pool,
        name,
        size=memory.total,
        used=memory.used,
        left=int(memory.available + memory.swap - kept),
        surely_left=memory.surely_available,
        margin=int(kept - never_given),
        pressure=recent_pressure,
        thrashes=is_used_up and pressure.share(stalls, b"full") >= THRASHING_SHARE,
    )


def of_machine(
    memory: Figures, root: Path, recent_pressure: float, without_swap_for: float
) -> Headroom:
    """Stalls from swapping, perhaps at our own `memory.high`, are no sign of thrashing."""
    stalls = f"{root}/pressure/memory"
    room = _of_kernel(MACHINE, "the machine's memory", memory, stalls, recent_pressure)
    return room._replace(thrashes=room.thrashes and without_swap_for >= THRASHING_S)


def of_cgroup(directory: str, inside: cgroup_limits.Memory, swap: int) -> Headroom | None:
    """Return None if it has only `memory.high`, which slows a job but never kills it."""
    if (limit := inside.hard_limit) is None:
        return None
    free, stalls = limit - inside.used, f"{directory}/memory.pressure"
    swap = swap and int(min(swap, cgroup_limits.swap_left(directory)))
    memory = Figures(limit, free, free - inside.slab, swap, inside.used + inside.swapped)
    name = f"its cgroup's limit of {text.size(limit)}"
    return _of_kernel(directory, name, memory, stalls, pressure.share(stalls, b"some"))


def of_limit(pool: str, limit: int, held: int) -> Headroom:
    """Describe `memory_limit`, or a budget."""
    what = "the memory_limit" if pool == MACHINE else f"its {whose(pool)}'s budget"
    name, left = f"{what} of {text.size(limit)}", limit - held
    return Headroom(pool, name, limit, held, left, left, int(limit * OVER_LIMIT_SHARE), False)
