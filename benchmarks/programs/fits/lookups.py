"""lookups.py COUNT MIB: asks for COUNT missing files, which the kernel caches, and takes MIB."""

import os
import sys
import time

count, size = (int(word) for word in sys.argv[1:])
for number in range(count):
    os.path.exists(f"a-name-that-is-too-long-to-fit-in-a-dentry-{number}")
held = []
while len(held) < size:
    held.append(b"x" * 2**20)
    time.sleep(0.01)
