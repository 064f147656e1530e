"""Keeping this process's code in memory.

At the end of memory the kernel drops every page of code, again and again. The daemon would then
take seconds for one reading, and its page faults would slow everything else.
"""

import ctypes
import re

from governor.shim import files

MLOCK_ONFAULT = 1  # so only the pages that we use are kept


def lock() -> None:
    """Lock as much as RLIMIT_MEMLOCK allows, which is commonly 8 MiB."""
    mapped = re.findall(rb"(?m)^(\w+)-(\w+) r-.p \S+ \S+ \d+ +(/.*)", files.read("/proc/self/maps"))
    program = [each for each in mapped if each[2] == mapped[0][2]]
    libc = ctypes.CDLL(None)
    # Libraries are mapped from the top down, and the first ones loaded are the most used.
    for start, end, _ in [*program, *reversed(mapped[len(program) :])]:
        size = int(end, 16) - int(start, 16)
        libc.mlock2(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(size), MLOCK_ONFAULT)
