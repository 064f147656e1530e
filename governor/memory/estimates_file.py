"""Keeping the estimates in the state directory, so that they survive a reboot."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from governor.jobs.spool import replace
from governor.memory.estimates import Estimates, Program, Run

Programs = list[tuple[Program, list[int]]]


class Stored(msgspec.Struct):
    version: int
    programs: Programs
    commands: dict[str, Run]


class EstimatesFile:
    """A home directory may be on NFS, so loading and saving need a thread."""

    def __init__(self, state: Path, spool: Path) -> None:
        self.path = state / "estimates"
        self.first_format = spool / "peaks"  # it has only the programs

    def load(self, estimates: Estimates) -> None:
        programs: Programs = []
        with suppress(OSError, msgspec.DecodeError):  # what is lost is soon learnt again
            programs += msgspec.json.decode(self.first_format.read_bytes(), type=Programs)
            estimates.changed = True
        with suppress(OSError, msgspec.DecodeError):
            stored = msgspec.json.decode(self.path.read_bytes(), type=Stored)
            programs += stored.programs
            estimates.commands.update(stored.commands)
        has_changed = estimates.changed
        for program, sizes in programs:
            estimates.set_sizes(program, sizes)
        estimates.changed = has_changed

    def prepare(self, estimates: Estimates) -> Callable[[], None] | None:
        """Return what saves the estimates as they are now, if they have changed."""
        if not estimates.changed:
            return None
        estimates.changed = False
        stored = Stored(1, list(estimates.programs.items()), dict(estimates.commands))
        return partial(self._save, stored)

    def _save(self, stored: Stored) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        replace(self.path, msgspec.json.encode(stored))
        self.first_format.unlink(missing_ok=True)
