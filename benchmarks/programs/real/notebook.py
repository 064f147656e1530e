"""A Jupyter kernel loads data in one cell, and works on it in the next ones."""

import os
import signal
import time

from jupyter_client.manager import KernelManager

CELLS = [
    "rows = [bytes([n % 256]) * 10_000 for n in range(24_000)]",
    "import zlib; sums = [zlib.crc32(row) for row in rows]",
    "tails = [row[-1000:] for row in rows]",
    "assert len(set(sums)) == len(set(tails)) == 256",
]

manager = KernelManager(transport="ipc", ip="kernel")
manager.start_kernel()
signal.signal(signal.SIGCHLD, lambda *_: os._exit(1))  # the kernel has died
client = manager.client()
client.start_channels()
client.wait_for_ready(timeout=120)
for cell in CELLS:
    assert client.execute_interactive(cell, timeout=20)["content"]["status"] == "ok"
    time.sleep(0.5)
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
manager.shutdown_kernel(now=True)
