"""stalls.py MIB: an editor of that size, which reads a page of it for a key every 50 ms.

It makes the file `ready`. Once the file `report` exists, it prints its longest stall and ends.
"""

import os
import random
import sys
import time

PAUSE_S = 0.05

memory = b"x" * (int(sys.argv[1]) << 20)
open("ready", "w").close()
longest, swapped, last = 0.0, 0, time.monotonic()
while not os.path.exists("report"):
    time.sleep(PAUSE_S)
    memory[random.randrange(len(memory))]
    with open("/proc/self/status") as status:
        swapped = max(swapped, int(status.read().partition("VmSwap:")[2].split()[0]))
    longest, last = max(longest, time.monotonic() - last - PAUSE_S), time.monotonic()
print(f"stall={longest:.2f} swapped={swapped >> 10}")
