"""Waiting on the event loop: for a time, for a condition, or for something to read."""

import asyncio
from collections.abc import Callable

from governor.linux import polling


async def until(is_done: Callable[[], object], seconds: float) -> None:
    for pause in polling.pauses(seconds):
        if is_done():
            return
        await asyncio.sleep(pause)


class Timer:
    """Calls a function at the earliest time that has been asked for since it last did."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._loop = asyncio.get_running_loop()
        self._handle: asyncio.TimerHandle | None = None

    @property
    def is_set(self) -> bool:
        return self._handle is not None

    def by(self, when: float) -> None:
        """Go off no later than this time on the monotonic clock."""
        if self._handle is None or when < self._handle.when():
            self.cancel()
            self._handle = self._loop.call_at(when, self._go_off)

    def within(self, seconds: float) -> None:
        self.by(self._loop.time() + seconds)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
            self._handle = None

    def _go_off(self) -> None:
        self._handle = None
        self._function()


class Reader:
    """Calls a function when there is something to read. It may return a time to rest for."""

    def __init__(self, descriptor: int, read: Callable[[], float | None]) -> None:
        self._descriptor, self._read, self._loop = descriptor, read, asyncio.get_running_loop()
        self._rest = Timer(lambda: self._loop.add_reader(descriptor, self._ready))
        self._loop.add_reader(descriptor, self._ready)

    def _ready(self) -> None:
        if seconds := self._read():
            self.close()
            self._rest.within(seconds)

    def close(self) -> None:
        self._rest.cancel()
        self._loop.remove_reader(self._descriptor)
