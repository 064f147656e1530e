"""lazy_free.py MIB ROUNDS: fills MIB again and again, and lets the kernel drop each earlier lot."""

import mmap
import sys
import time

size, rounds = (int(word) for word in sys.argv[1:])
lots = [mmap.mmap(-1, size << 20, flags=mmap.MAP_PRIVATE) for _ in range(rounds)]
for lot in lots:
    while lot.tell() < len(lot):
        lot.write(b"x" * 2**20)
    time.sleep(0.2)
    lot.madvise(mmap.MADV_FREE)
