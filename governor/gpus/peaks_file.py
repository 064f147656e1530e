"""Keeping the GPU peaks in the state directory. That may be on NFS, so it takes a thread."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from governor.core.job import Job
from governor.gpus.peaks import GpuPeaks
from governor.jobs.background_file import BackgroundFile
from governor.jobs.spool import replace

SAVE_AFTER_S = 5.0


class StoredPeaks(GpuPeaks):
    def __init__(self, state: Path) -> None:
        super().__init__()
        self._path = state / "gpu-peaks"
        self._file = BackgroundFile(self._prepare, SAVE_AFTER_S, "GPU peaks will not be kept")
        self._is_loaded = self._has_changed = False

    async def load(self) -> None:
        if not self._is_loaded:
            with suppress(OSError, msgspec.DecodeError):  # what is lost is soon learnt again
                stored = await asyncio.to_thread(self._path.read_bytes)
                self.runs = msgspec.json.decode(stored, type=dict[str, list[int]]) | self.runs
            self._is_loaded = True

    def learn(self, job: Job, now: float) -> None:
        super().learn(job, now)
        self._has_changed = True
        self._file.changed()

    async def close(self) -> None:
        await self._file.close()

    def _prepare(self) -> Callable[[], None] | None:
        if not (self._is_loaded and self._has_changed):
            return None
        self._has_changed = False
        return partial(self._save, dict(self.runs))

    def _save(self, runs: dict[str, list[int]]) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        replace(self._path, msgspec.json.encode(runs))
