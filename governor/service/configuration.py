"""The daemon's settings while it runs: reloading them, and `ctl set`."""

import asyncio
import dataclasses
from collections.abc import Callable
from typing import Any

from governor.core.errors import Problem
from governor.core.settings import Settings
from governor.jobs.spool import log
from governor.service.life import Life


class Configuration:
    def __init__(
        self, life: Life, load: Callable[[], Settings], first: Settings, pass_on: Callable[[], None]
    ) -> None:
        self.life, self.load, self.settings, self.pass_on = life, load, first, pass_on
        self.changed: dict[str, Any] = {}  # by `ctl set`

    def set(self, changes: dict[str, Any]) -> None:
        self.changed |= changes
        self.settings = dataclasses.replace(self.settings, **changes)
        self.pass_on()

    async def reload(self) -> None:
        try:
            # In a thread: the file may be on NFS, and names are looked up.
            settings = await asyncio.to_thread(self.load)
        except Problem as problem:
            raise Problem(f"{problem}; the old settings stay") from None
        if not self.life.is_ending:
            self.changed, self.settings = {}, settings
            self.pass_on()

    def reload_soon(self) -> None:
        """Reload for a signal, which has nobody to report a problem to but the log."""

        async def reload() -> None:
            await self.life.ready.wait()
            try:
                await self.reload()
            except Problem as problem:
                log.error("%s", problem)

        self.reloading = asyncio.create_task(reload())
