"""Keeping the estimates in the state directory, so that they survive a reboot."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from governor.jobs.spool import read_json, save_state
from governor.memory.estimates import Estimates, Program, Run

Programs = list[tuple[Program, list[int]]]


class Stored(msgspec.Struct):
    version: int
    programs: Programs
    commands: dict[str, Run]


NONE = Stored(1, [], {})


class EstimatesFile:
    """A home directory may be on NFS, so loading and saving need a thread."""

    def __init__(self, state: Path, spool: Path) -> None:
        self.path = state / "estimates"
        self.first_format = spool / "peaks"  # it has only the programs

    def load(self, estimates: Estimates) -> bool:
        """Return whether they should be saved again. What is lost is soon learnt afresh."""
        first, stored = (
            read_json(self.first_format, Programs, []),
            read_json(self.path, Stored, NONE),
        )
        estimates.commands.update(stored.commands)
        for program, sizes in first + stored.programs:
            estimates.set_sizes(program, sizes)
        return bool(first)

    def prepare(self, estimates: Estimates) -> Callable[[], None]:
        """Return what saves the estimates as they are now."""
        stored = Stored(1, list(estimates.programs.items()), dict(estimates.commands))
        return partial(self._save, stored)

    def _save(self, stored: Stored) -> None:
        save_state(self.path, stored)
        self.first_format.unlink(missing_ok=True)
