"""Keeping a file up to date from a thread, since its disk may be busy or on NFS."""

import asyncio
from collections.abc import Callable

from governor.jobs.spool import complain
from governor.linux.timer import Timer

Write = Callable[[], object]


class BackgroundFile:
    def __init__(self, prepare: Callable[[], Write | None], loss: str, pause: float = 5.0) -> None:
        """`prepare` runs on the event loop, and returns what the thread is to do, if anything.

        A write follows a change by up to `pause` seconds. `loss` says what a failed one means.
        """
        self._prepare = prepare
        self._pause = pause
        self._loss = loss
        self._timer = Timer(self._begin)
        self._writing: asyncio.Future[None] | None = None
        self._is_closed = False

    def changed(self, at_once: bool = False) -> None:
        if not self._is_closed:
            self._timer.within(0 if at_once else self._pause)

    def _begin(self) -> None:
        if self._writing and not self._writing.done():
            self.changed()
        elif write := self._prepare():
            self._writing = asyncio.get_running_loop().run_in_executor(None, self._write, write)

    def _write(self, write: Write) -> None:
        try:
            write()
        except OSError as error:
            complain(f"{self._loss} ({error})")

    async def close(self) -> None:
        self._is_closed = True
        await self.flush()

    async def flush(self) -> None:
        """Write the last change, if there is one."""
        has_changed = self._timer.is_set
        self._timer.cancel()
        if self._writing:
            await self._writing
        if has_changed and (write := self._prepare()):
            await asyncio.to_thread(self._write, write)
