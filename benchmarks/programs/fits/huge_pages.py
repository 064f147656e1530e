"""huge_pages.py FIRST THEN: takes FIRST MiB in huge pages, gives most of each back, and takes THEN.

The kernel frees the rest of a huge page only when it needs memory, so MemAvailable leaves it out.
"""

import mmap
import sys
import time

first, then = (int(word) for word in sys.argv[1:])
heap = mmap.mmap(-1, first << 20, flags=mmap.MAP_PRIVATE)
heap.madvise(mmap.MADV_HUGEPAGE)
for _ in range(first):
    heap.write(b"x" * 2**20)
for start in range(0, first << 20, 2**19):
    heap.madvise(mmap.MADV_DONTNEED, start + 2**16, 2**19 - 2**16)
held = []
for _ in range(then):
    held.append(b"x" * 2**20)
    time.sleep(0.007)
