"""How much memory some processes really hold.

That includes swap. It counts shared pages once, and leaves out what the kernel can drop: mapped
files, and pages that an allocator has freed lazily.

A quick reading cannot tell which pages are shared or freed, and an exact one walks page tables. So
a size is the last exact reading, plus the changes that quick ones make certain. The changes that
they leave in doubt say when to take the next exact reading.
"""

import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from governor.linux import proc
from governor.shim import files

LEAST_DOUBT, DOUBT_SHARE = 2**24, 1 / 16  # bytes, and of the size; with less, no reading is due
LAZY_SHARE = 1 / 4  # of a change in private memory; so a job is read again as it grows by a quarter
READING_SHARE, URGENT_READING_SHARE = 0.02, 0.25  # of a CPU, for each job

Key = tuple[int, int]  # a pid and its image, since an exec starts afresh
READER = ThreadPoolExecutor(1)


class Quick(NamedTuple):
    private: int  # for a fork, with the pages that it still shares with its parent
    shared: int  # the shared memory that it has touched
    faulted: int  # a fork can have made no more than this its own
    is_fork: bool

    @property
    def held(self) -> int:
        return self.private + self.shared

    @property
    def made(self) -> int:
        """The private bytes that the process has not inherited."""
        return min(self.private, self.faulted) if self.is_fork else self.private


def read_quickly(processes: list[proc.Process]) -> dict[Key, Quick]:
    # A parent in vfork sleeps in this state, while its child borrows its memory.
    lenders = {(each.pid, each.image) for each in processes if each.state == "D"}
    found = {}
    for process in processes:
        is_borrower = process.is_fork and (process.parent, process.image) in lenders
        status = b"" if is_borrower else files.read(f"/proc/{process.pid}/status")
        if b"\nRssAnon:" in status:  # else it is exiting
            found[process.pid, process.image] = Quick(
                proc.size(status, b"RssAnon", b"VmSwap"),
                proc.size(status, b"RssShmem"),
                process.faults * proc.PAGE_SIZE,
                process.is_fork,
            )
    return found


def most_shared(quick: dict[Key, Quick]) -> int:
    """A fork most likely touches shared memory that is there already, and so adds none."""
    return max((each.shared for each in quick.values() if not each.is_fork), default=0)


class Exact(NamedTuple):
    size: int = 0  # if the processes changed as they were read, the least that it can be
    largest: int = 0  # of the processes that are not forks
    shared: int = 0  # the part of the size that is shared memory
    unsure: int = 0  # bytes that may change with no sign of it
    quick: dict[Key, Quick] = {}  # noqa: RUF012  (it is never changed)
    own: dict[Key, int] = {}  # noqa: RUF012  (what each process's exit would free)
    ended_at: float = 0.0
    cost: float = 0.0  # CPU seconds
    their_cpu: float = 0.0  # the seconds that the processes had used before it


def read_exactly(processes: list[proc.Process]) -> Exact:
    """It takes about 10 ms for each GiB that each process maps, so it needs a thread."""

    def look() -> dict[Key, Quick]:
        return read_quickly([p for each in processes if (p := proc.find(each.pid, each.start))])

    began, before = time.thread_time(), look()
    rollups = {key: files.read(f"/proc/{key[0]}/smaps_rollup") for key in before}
    after, quick, own = look(), {}, {}
    size = largest = shared = unsure = 0
    for key in before.keys() & after.keys():
        rollup, old, new = rollups[key], before[key], after[key]
        quick[key] = max(old, new)  # so that what changed meanwhile is not counted twice
        if not rollup:  # we may not trace it
            size, own[key] = size + old.made, old.made
            continue
        lazy = proc.size(rollup, b"LazyFree")
        part = max(proc.size(rollup, b"Pss_Anon", b"Pss_Shmem", b"SwapPss") - lazy, 0)
        # A page that it mapped meanwhile may have been counted in full for an earlier process.
        overlap = abs(new.shared - old.shared) if len(before) > 1 else 0
        size, unsure = (
            size + part - overlap,
            unsure + lazy + overlap + abs(new.private - old.private),
        )
        shared += proc.size(rollup, b"Pss_Shmem")
        own[key] = min(part, proc.size(rollup, b"Private_Dirty", b"SwapPss"))
        largest = max(largest, 0 if old.is_fork else min(old.held, new.held) - lazy)
    if len(before) > 1 and before != after:
        size = max(size, largest)
    cost, their_cpu = time.thread_time() - began, sum(each.cpu for each in processes)
    return Exact(size, largest, shared, unsure, quick, own, time.monotonic(), cost, their_cpu)


class Charged(NamedTuple):
    size: int
    shared: int  # with the files in a tmpfs


def charged_to(cgroup: str) -> Charged | None:
    """Return the kernel's own count for a cgroup, if that has the memory controller."""
    if not (content := files.read(f"{cgroup}/memory.stat")):
        return None
    names = rb"anon|shmem|swapcached|active_anon|inactive_anon|unevictable"
    found = {name: int(size) for name, size in re.findall(rb"(?m)^(%s) (\d+)" % names, content)}
    # The first includes lazily freed pages, and the second the freed parts of huge pages.
    mapped = found[b"anon"] + found[b"shmem"]
    listed = found[b"active_anon"] + found[b"inactive_anon"] + found[b"unevictable"]
    swap = int(files.read(f"{cgroup}/memory.swap.current") or 0)
    return Charged(min(mapped, listed - found.get(b"swapcached", 0)) + swap, found[b"shmem"])


class Gauge:
    """Follows the size of one set of processes."""

    def __init__(self) -> None:
        self.exact = Exact()
        self.reading: Future[Exact] | None = None
        self.is_unsure = False  # an exact reading is due, or under way

    def start_reading(self, processes: list[proc.Process]) -> Future[Exact]:
        self.reading = READER.submit(read_exactly, processes)
        return self.reading

    def size(self, processes: list[proc.Process], quick: dict[Key, Quick], room: float) -> int:
        """`room` is how much more they may take. The less that is, the more reading is worth."""
        if self.reading and self.reading.done():
            self._take_in(self.reading.result(), quick)
        size, doubt = self._estimate(quick)
        if sum(each.cpu for each in processes) != self.exact.their_cpu:  # else they have slept
            doubt += self.exact.unsure
        self.is_unsure = bool(self.reading) or doubt > max(
            LEAST_DOUBT, min(DOUBT_SHARE * size, room)
        )
        share = URGENT_READING_SHARE if 4 * doubt > room else READING_SHARE
        is_allowed = time.monotonic() >= self.exact.ended_at + self.exact.cost / share
        if self.is_unsure and is_allowed and not self.reading:
            self.start_reading(processes)
        return size

    def _take_in(self, exact: Exact, quick: dict[Key, Quick]) -> None:
        # A fork that came just before the reading has taken a share that nobody read.
        if any(each.is_fork for key, each in quick.items() if key not in exact.quick):
            exact = exact._replace(size=max(exact.size, exact.largest))
        self.exact, self.reading = exact, None

    def _estimate(self, quick: dict[Key, Quick]) -> tuple[int, float]:
        """Return the size, and by how much that may be wrong."""
        exact = self.exact
        size = exact.size + max(most_shared(quick) - most_shared(exact.quick), 0)
        doubt = 0.0
        has_forks = any(each.is_fork for each in quick.values())
        for key, new in quick.items():
            old = exact.quick.get(key)
            step = new.private - old.private if old else new.made
            size += step
            doubt += LAZY_SHARE * abs(step) + abs(new.shared - (old.shared if old else 0))
            if not old:
                doubt += new.private - step
            elif has_forks:  # a write to a shared page makes a copy, with no sign but a fault
                doubt += min(max(new.faulted - old.faulted - max(step, 0), 0), new.private)
        for key in exact.quick.keys() - quick.keys():
            freed = exact.own.get(key, 0)
            size -= freed
            doubt += exact.quick[key].held - freed
        return max(size, 0), doubt
