"""leak.py MIB MIB_PER_S [AT_ONCE_MIB]: grows to that size, which is its cap, and stays there."""

import sys
import time

cap, rate, at_once = int(sys.argv[1]), float(sys.argv[2]), int((sys.argv[3:] or [0])[0])
held = [b"x" * 2**20 for _ in range(at_once)]
due = time.monotonic()
while len(held) < cap:
    held.append(b"x" * 2**20)
    due = max(due + 1 / rate, time.monotonic() - 0.01)  # it does not catch up after a freeze
    time.sleep(max(due - time.monotonic(), 0))
print("it has reached its cap", flush=True)
time.sleep(3600)
