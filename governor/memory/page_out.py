"""Moving frozen processes' memory to swap."""

import ctypes
import os
import re
import struct

from governor.linux import proc
from governor.shim import files

SYS_PROCESS_MADVISE, MADV_PAGEOUT = 440, 21  # the same on every architecture but Alpha and MIPS
STEP = 2**30  # bytes; the kernel takes under 2 GiB in one call


def page_out(processes: list[proc.Process]) -> None:
    """Move processes' private memory to swap. It takes CAP_SYS_NICE, and it is slow."""
    if not proc.size(files.read("/proc/meminfo"), b"SwapFree"):
        return
    syscall = ctypes.CDLL(None).syscall
    for process in processes:
        if (handle := proc.open_handle(process.pid, process.start)) is None:
            continue
        maps = files.read(f"/proc/{process.pid}/maps")
        for first, last in re.findall(rb"(?m)^(\w+)-(\w+) rw.p \w+ 00:00 0 ", maps):
            for start in range(int(first, 16), int(last, 16), STEP):
                region = struct.pack("PN", start, min(STEP, int(last, 16) - start))
                numbers = map(ctypes.c_long, (1, MADV_PAGEOUT, 0))
                syscall(ctypes.c_long(SYS_PROCESS_MADVISE), ctypes.c_long(handle), region, *numbers)
        os.close(handle)
