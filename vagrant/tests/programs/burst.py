"""burst.py PID...: competes with those processes in short bursts, and prints its share of the CPU.

The share is of the time that both sides got, so other work in the guest or on the host does not
change it. It is the median of the bursts.
"""

import os
import sys
import time

BURSTS = 3
BURST_S = 1.0  # after 2 s of this, jobs would compete as equals
PAUSE_S = 3.0


def cpu_seconds(pid: str) -> float:
    with open(f"/proc/{pid}/stat") as file:
        fields = file.read().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def start_spinning(cpu: int, end: float) -> int:
    if pid := os.fork():
        return pid
    os.sched_setaffinity(0, {cpu})
    while time.monotonic() < end:
        pass
    os._exit(0)


def burst(rivals: list[str]) -> float:
    """Use every CPU: a single process might get one to itself, whatever the priorities."""
    before = sum(map(cpu_seconds, rivals))
    end = time.monotonic() + BURST_S
    children = [start_spinning(cpu, end) for cpu in os.sched_getaffinity(0)]
    usages = [os.wait4(child, 0)[2] for child in children]
    ours = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    return ours / (ours + sum(map(cpu_seconds, rivals)) - before)


shares = []
for _ in range(BURSTS):
    time.sleep(PAUSE_S)
    shares.append(burst(sys.argv[1:]))
print(f"share={sorted(shares)[BURSTS // 2]:.2f}")
