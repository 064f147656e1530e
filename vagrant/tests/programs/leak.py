"""leak.py MIB MIB_PER_S [PASSES]: grows to that size, reads it all that many times, and ends.

A third of each page is random, so zram makes it about three times smaller.
"""

import os
import sys
import time

size, rate, passes = int(sys.argv[1]), float(sys.argv[2]), int((sys.argv[3:] or [0])[0])
block = bytearray((os.urandom(1300) + bytes(2796)) * 256)
began, held = time.monotonic(), []
for count in range(size):
    held.append(bytes(block))
    time.sleep(max(began + count / rate - time.monotonic(), 0))
for _ in range(passes):
    for each in held:
        each[::4096]  # reads every page
