"""How much memory a job really holds, paging it out, and offering it to the OOM killer."""

import ctypes
import os
import re
import struct
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from governor.core.job import Job
from governor.kernel import proc
from governor.shim import files

SHARING_MATTERS = 2**23  # bytes, in all of a job's processes but the biggest
PSS_SHARE = 0.02  # of a CPU, for each job
OOM_FIRST = b"1000"
SYS_PROCESS_MADVISE, MADV_PAGEOUT = 440, 21  # the same on every architecture but Alpha and MIPS
PAGE_OUT_STEP = 2**30  # bytes; the kernel takes under 2 GiB in one call


def _bytes(content: bytes, *names: bytes) -> int:
    return sum(int(kib) for name in names for kib in proc.field(content, name)[:1]) * 1024


def resident(pid: int) -> int:
    """Return a process's bytes without mapped files, whose pages the kernel can drop."""
    return _bytes(files.read(f"/proc/{pid}/status"), b"RssAnon", b"RssShmem")


class Shared(NamedTuple):
    """A reading of how much some processes hold, and of what their sum overstates."""

    pids: list[int]
    total: int
    pss: int
    due: float  # when the next reading may be taken


def read_shared(pids: list[int]) -> Shared:
    """Read how much memory some processes share. It walks page tables, so it needs a thread."""
    began = time.thread_time()
    total = pss = 0
    for pid in pids:
        size, rollup = resident(pid), files.read(f"/proc/{pid}/smaps_rollup")
        total += size
        pss += _bytes(rollup, b"Pss_Anon", b"Pss_Shmem") if rollup else size
    return Shared(pids, total, pss, time.monotonic() + (time.thread_time() - began) / PSS_SHARE)


class Sizes:
    """Counts shared pages once: by the cgroup's own figure if it has one, and else by PSS."""

    def __init__(self) -> None:
        self.last: dict[Job, Shared] = {}
        self.readings: dict[Job, Future[Shared]] = {}
        self.unsure: set[Job] = set()  # they have changed since their last reading
        self.reader = ThreadPoolExecutor(1)

    def of(self, job: Job, processes: list[proc.Process], now: float) -> int:
        pids = [process.pid for process in processes]
        sizes = [resident(pid) for pid in pids]
        total, largest = sum(sizes), max(sizes, default=0)
        self.unsure.discard(job)
        if total - largest < SHARING_MATTERS:
            return total
        # A cgroup is not charged for what was held before the move, as most of a heavy job was.
        if job.cgroup and not job.heavy and (stats := files.read(f"{job.cgroup}/memory.stat")):
            counted = re.findall(rb"(?m)^(?:anon|shmem) (\d+)", stats)
            return max(largest, sum(map(int, counted)))
        if job in self.readings and self.readings[job].done():
            self.last[job] = self.readings.pop(job).result()
        last = self.last.get(job, Shared([], 0, 0, now))
        if job not in self.readings and now >= last.due:
            self.readings[job] = self.reader.submit(read_shared, pids)
        if pids == last.pids:  # then what has been added since is not from a fork
            return max(largest, last.pss + total - last.total)
        self.unsure.add(job)
        return max(largest, min(total, last.pss))

    def forget(self, job: Job) -> None:
        self.last.pop(job, None)
        self.readings.pop(job, None)
        self.unsure.discard(job)


def offer_to_oom_killer(pid: int) -> None:
    with suppress(OSError):
        files.write(f"/proc/{pid}/oom_score_adj", OOM_FIRST)


def oom_score_adj(pid: int) -> int:
    return int(files.read(f"/proc/{pid}/oom_score_adj") or 0)


def withdraw_from_oom_killer(pid: int, before: int) -> None:
    if oom_score_adj(pid) == int(OOM_FIRST):  # else it has chosen another value since
        with suppress(OSError):
            files.write(f"/proc/{pid}/oom_score_adj", b"%d" % before)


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
