"""grow.py MIB MIB_PER_S CPU_S [listen]: grows to that size, and then computes for that long."""

import socket
import sys
import time

size, rate, cpu = int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
server = socket.create_server(("127.0.0.1", 0)) if sys.argv[4:] == ["listen"] else None
held = []
for _ in range(size):
    due = time.monotonic() + 1 / rate
    held.append(b"x" * 2**20)
    if (pause := due - time.monotonic()) > 0:
        time.sleep(pause)
end = time.process_time() + cpu
while time.process_time() < end:
    pass
