"""Reading the GPUs through a helper process.

A thread would not do: a call into a driver that hangs cannot be interrupted, and the daemon could
then not even exit. And once the helper has gone, nothing keeps the devices open.
"""

import asyncio
import socket
import time
from contextlib import suppress
from functools import cache

import msgspec

from governor.core.gpu import Reading
from governor.linux import helpers

HANG_S = 20.0  # without persistence mode, the first reading takes a second or two for each GPU
HANGS = "the NVIDIA driver does not answer; see `nvidia-smi`"
MAX_READING = 2**18  # bytes


@cache
def is_installed() -> bool:
    """Whether NVML is there. Loading it does not yet touch the driver."""
    import ctypes

    with suppress(OSError):
        return bool(ctypes.CDLL("libnvidia-ml.so.1"))
    return False


class Driver:
    def __init__(self) -> None:
        self._helper: helpers.Helper | None = None
        self._line: socket.socket | None = None

    async def read(self) -> Reading:
        try:
            reading = await self._ask()
        except TimeoutError:
            reading = Reading(problem=HANGS)
        except (OSError, msgspec.DecodeError):
            reading = Reading(problem="the process that reads the NVIDIA driver has died")
        if reading.problem:  # the next helper loads the library afresh
            self.close()
        reading.at = time.monotonic()
        return reading

    async def _ask(self) -> Reading:
        async with asyncio.timeout(HANG_S):
            # A helper that is stuck in the kernel outlives its SIGKILL. They must not pile up.
            while self._line is None and self._helper and self._helper.poll() is None:
                await asyncio.sleep(0.05)
            line = self._line or self._start()
            line.send(b"?")
            answer = await asyncio.get_running_loop().sock_recv(line, MAX_READING)
        return msgspec.json.decode(answer, type=Reading)

    def _start(self) -> socket.socket:
        self._line, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._line.setblocking(False)
        with theirs:
            self._helper = helpers.start(helpers.python("governor.gpus.nvml"), stdin=theirs)
        return self._line

    def close(self) -> None:
        if self._line:
            self._line.close()
            self._line = None
        if self._helper:
            self._helper.kill()
            self._reap(self._helper)

    def _reap(self, helper: helpers.Helper) -> None:
        if helper.poll() is None:
            asyncio.get_running_loop().call_later(1, self._reap, helper)
