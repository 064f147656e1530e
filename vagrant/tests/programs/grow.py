"""grow.py MIB SECONDS: grows to that size in that time, and uses it until the file `go` exists."""

import os
import sys
import time

size, seconds = int(sys.argv[1]), float(sys.argv[2])
blocks = []
for _ in range(size):
    blocks.append(b"x" * (1 << 20))
    time.sleep(seconds / size)
while not os.path.exists("go"):
    for block in blocks:
        block[::4096]  # reads every page
