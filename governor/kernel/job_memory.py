"""How much memory a job really holds, and paging it out."""

import ctypes
import math
import os
import re
import struct
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from governor.core.job import Job
from governor.kernel import proc
from governor.shim import files

SHARING_MATTERS = 2**23  # bytes, in all of a job's processes but the biggest
PSS_SHARE = 0.02  # of a CPU, for each job
# Which of a job's processes is growing is judged by about this much of its latest growth.
LATEST_BYTES, LATEST_S = 2**26, 2.0
SYS_PROCESS_MADVISE, MADV_PAGEOUT = 440, 21  # the same on every architecture but Alpha and MIPS
PAGE_OUT_STEP = 2**30  # bytes; the kernel takes under 2 GiB in one call


def _bytes(content: bytes, *names: bytes) -> int:
    return sum(int(kib) for name in names for kib in proc.field(content, name)[:1]) * 1024


def held_by(pid: int) -> int:
    """Return a process's bytes, also in swap, but without mapped files, which can be dropped."""
    return _bytes(files.read(f"/proc/{pid}/status"), b"RssAnon", b"RssShmem", b"VmSwap")


class Shared(NamedTuple):
    """A reading of how much some processes hold, and of what their sum overstates."""

    sizes: dict[int, int]  # by pid
    pss: int
    due: float  # when the next reading may be taken


def read_shared(pids: list[int]) -> Shared:
    """Read how much memory some processes share. It walks page tables, so it needs a thread."""
    began = time.thread_time()
    sizes, pss = {}, 0
    for pid in pids:
        sizes[pid], rollup = held_by(pid), files.read(f"/proc/{pid}/smaps_rollup")
        pss += _bytes(rollup, b"Pss_Anon", b"Pss_Shmem", b"SwapPss") if rollup else sizes[pid]
    return Shared(sizes, pss, time.monotonic() + (time.thread_time() - began) / PSS_SHARE)


def _charged(cgroup: str) -> int | None:
    if not (stats := files.read(f"{cgroup}/memory.stat")):
        return None
    counted = re.findall(rb"(?m)^(anon|shmem|swapcached) (\d+)", stats)
    in_memory = sum(int(size) * (-1 if kind == b"swapcached" else 1) for kind, size in counted)
    return in_memory + int(files.read(f"{cgroup}/memory.swap.current") or 0)


class Gains:
    """How much each of a job's processes has grown lately."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.weights: dict[int, float] = {}
        self.grew_at = -math.inf

    def note(self, sizes: dict[int, int], now: float) -> None:
        steps = {pid: max(size - self.sizes.get(pid, 0), 0) for pid, size in sizes.items()}
        self.sizes = sizes
        if total := sum(steps.values()):
            kept = math.exp(-total / LATEST_BYTES - (now - self.grew_at) / LATEST_S)
            self.weights = {pid: self.weights.get(pid, 0) * kept + steps[pid] for pid in steps}
            self.grew_at = now


class Sizes:
    """Counts shared pages once: by the cgroup's own figure if it has one, and else by PSS.

    The job None stands for the processes that are in no job.
    """

    def __init__(self) -> None:
        self.last: dict[Job | None, Shared] = {}
        self.readings: dict[Job | None, Future[Shared]] = {}
        self.unsure: set[Job | None] = set()  # they have changed since their last reading
        self.gains: dict[Job | None, Gains] = {}
        self.reader = ThreadPoolExecutor(1)

    def of(self, job: Job | None, pids: list[int], now: float) -> int:
        sizes = {pid: held_by(pid) for pid in pids}
        total, largest = sum(sizes.values()), max(sizes.values(), default=0)
        if job:
            self.gains.setdefault(job, Gains()).note(sizes, now)
        self.unsure.discard(job)
        if total - largest < SHARING_MATTERS:
            return total
        # A cgroup is not charged for what was held before the move, as most of a heavy job was.
        if job and job.cgroup and not job.heavy and (charged := _charged(job.cgroup)) is not None:
            return max(largest, charged)
        if job in self.readings and self.readings[job].done():
            self.last[job] = self.readings.pop(job).result()
        last = self.last.get(job, Shared({}, 0, now))
        if job not in self.readings and now >= last.due:
            self.readings[job] = self.reader.submit(read_shared, pids)
        if sizes.keys() != last.sizes.keys():
            self.unsure.add(job)
        # What a process has gained is its own. A new one may be a fork, so counts from now on.
        gained = sum(size - last.sizes.get(pid, size) for pid, size in sizes.items())
        gained -= sum(size for pid, size in last.sizes.items() if pid not in sizes)
        return max(largest, min(total, last.pss + gained))

    def growth(self, job: Job, pid: int) -> float:
        """Return a weight for one process's part in a job's latest growth."""
        return self.gains[job].weights.get(pid, 0.0) if job in self.gains else 0.0

    def forget(self, job: Job) -> None:
        for table in (self.last, self.readings, self.gains):
            table.pop(job, None)
        self.unsure.discard(job)


def page_out(processes: list[proc.Process]) -> None:
    """Move frozen processes' private memory to swap. It takes CAP_SYS_NICE, and it is slow."""
    if not _bytes(files.read("/proc/meminfo"), b"SwapFree"):
        return
    syscall = ctypes.CDLL(None).syscall
    for process in processes:
        if (handle := proc.open_handle(process.pid, process.start)) is None:
            continue
        maps = files.read(f"/proc/{process.pid}/maps")
        for first, last in re.findall(rb"(?m)^(\w+)-(\w+) rw.p \w+ 00:00 0 ", maps):
            for start in range(int(first, 16), int(last, 16), PAGE_OUT_STEP):
                region = struct.pack("PN", start, min(PAGE_OUT_STEP, int(last, 16) - start))
                numbers = map(ctypes.c_long, (1, MADV_PAGEOUT, 0))
                syscall(ctypes.c_long(SYS_PROCESS_MADVISE), ctypes.c_long(handle), region, *numbers)
        os.close(handle)
