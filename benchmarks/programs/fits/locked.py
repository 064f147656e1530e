"""locked.py MIB MIB_PER_S: grows to that size with all its pages locked, so none can be swapped."""

import ctypes
import sys
import time

MCL_CURRENT, MCL_FUTURE = 1, 2

if ctypes.CDLL(None).mlockall(MCL_CURRENT | MCL_FUTURE):
    sys.exit("it may not lock its memory")
held = []
for _ in range(int(sys.argv[1])):
    held.append(b"x" * 2**20)
    time.sleep(1 / float(sys.argv[2]))
