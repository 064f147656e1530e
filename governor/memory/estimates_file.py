"""Keeping the estimates in the state directory, so that they survive a reboot."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from governor.jobs.background_file import BackgroundFile
from governor.jobs.spool import read_json, save_state
from governor.memory.estimates import Estimates, Program, Run

Programs = list[tuple[Program, list[int]]]


class Stored(msgspec.Struct):
    version: int
    programs: Programs
    commands: dict[str, Run]
    gpus: dict[str, list[int]] = {}


class EstimatesFile(BackgroundFile):
    def __init__(self, estimates: Estimates, state: Path, spool: Path) -> None:
        super().__init__(self._snapshot, "estimates will end with the daemon")
        self.estimates, self.path = estimates, state / "estimates"
        self.first_format = spool / "peaks"  # it has only the programs
        self.gpu_peaks = state / "gpu-peaks"  # where an earlier release kept `gpus`

    async def load(self) -> None:
        """What is lost is soon learnt afresh."""
        first = read_json(self.first_format, Programs, [])
        stored = await asyncio.to_thread(read_json, self.path, Stored, Stored(1, [], {}))
        gpus = await asyncio.to_thread(read_json, self.gpu_peaks, dict[str, list[int]], {})
        self.estimates.commands.update(stored.commands)
        self.estimates.gpus.update(gpus | stored.gpus)
        for program, sizes in first + stored.programs:
            self.estimates.set_sizes(program, sizes)
        self.estimates.after_change = self.changed
        if first or gpus:
            self.changed()

    def _snapshot(self) -> Callable[[], None]:
        stored = Stored(1, list(self.estimates.programs.items()), dict(self.estimates.commands))
        stored.gpus = dict(self.estimates.gpus)
        return partial(self._save, stored)

    def _save(self, stored: Stored) -> None:
        save_state(self.path, stored)
        self.first_format.unlink(missing_ok=True)
        self.gpu_peaks.unlink(missing_ok=True)
