"""work.py MIB SECONDS: fills that much memory, spins for that much CPU time, prints its share."""

import sys
import time

memory = b"x" * (int(sys.argv[1]) << 20)
began, used = time.monotonic(), time.process_time()
while time.process_time() < used + float(sys.argv[2]):
    pass
print(f"share={(time.process_time() - used) / (time.monotonic() - began):.2f}")
