"""Waiting on the event loop: for a time, or for a condition."""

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
