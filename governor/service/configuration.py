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
    def __init__(self, life: Life, load: Callable[[], Settings], settings: Settings) -> None:
        self.life = life
        self.load = load
        self.settings = settings
        self.changed: dict[str, Any] = {}  # by `ctl set`
        self.on_change: list[Callable[[Settings], None]] = []

    def apply(self, settings: Settings) -> None:
        self.settings = settings
        for observer in self.on_change:
            observer(settings)

    def set(self, changes: dict[str, Any]) -> None:
        self.changed |= changes
        self.apply(dataclasses.replace(self.settings, **changes))

    async def reload(self) -> None:
        try:
            # In a thread: the file may be on NFS, and names are looked up.
            settings = await asyncio.to_thread(self.load)
        except Problem as problem:
            raise Problem(f"{problem}; the old settings stay") from None
        if not self.life.is_ending:
            self.changed = {}
            self.apply(settings)

    def reload_soon(self) -> None:
        """Reload for a signal, which has nobody to report a problem to but the log."""

        async def reload() -> None:
            await self.life.ready.wait()
            try:
                await self.reload()
            except Problem as problem:
                log.error("%s", problem)

        self.reloading = asyncio.create_task(reload())
