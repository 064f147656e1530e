"""A job as commands see it, wherever it is kept. The fields are those of `--json`."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from governor.api import api
from governor.core import text
from governor.core.gpu import GpuUse
from governor.core.job import Delay


class View(Struct, kw_only=True):
    """Times are in seconds. The first release's history lacks some fields that have a default."""

    id: int | str  # a pid, or for a batch job "b7", or "alice/b7" if it is another user's
    pid: int | None = None
    uid: int
    user: str
    program: str
    argv: list[str]
    folder: str | None
    started: float
    build: int | None = None
    heavy: bool = False
    waited: float
    ran: float = 0.0
    frozen: float = 0.0
    cpu: float = 0.0
    peak_memory: int = 0
    slurm_id: int | None = None
    batch: str | None = None  # the daemon gives the label of the attempt, and the store the id
    name: str | None = None
    reason: str = ""
    gpu: GpuUse | UnsetType = UNSET
    # Only its owner's store has these, for a batch job.
    values: dict[str, str] | UnsetType = UNSET
    tries: int | UnsetType = UNSET
    time_limit: float | UnsetType | None = UNSET
    replaced_by: str | UnsetType | None = UNSET
    held: float = 0.0  # the part of `frozen` that someone asked for
    terminal: int = 0
    shell: str = ""
    cause: str = ""
    oom_killed: bool = False
    delay: Delay | None = None
    workspace: str | None = None
    crowd: tuple[int, int] | None = (
        None  # the most compilers that ran beside it, and were asked for
    )

    @property
    def is_own_batch_job(self) -> bool:
        return bool(self.batch) and self.uid == os.geteuid()

    @property
    def gpu_text(self) -> str:
        """Its GPUs, and its peak and its share where it has those, as in `0,1: 3.2 GiB`."""
        if self.gpu is UNSET or not self.gpu.indices:
            return ""
        sizes = " of ".join(map(text.size, filter(None, (self.gpu.peak_memory, self.gpu.memory))))
        return ",".join(map(str, self.gpu.indices)) + (sizes and f": {sizes}")

    @property
    def title(self) -> str:
        """Its command, after its name unless that is in the place of its id."""
        name = f"[{text.printable(self.name)}] " if self.name and self.name != self.id else ""
        return name + text.command([self.argv[0].rpartition("/")[2], *self.argv[1:]])


class Pending(View, kw_only=True):
    state: str
    load: float = 0.0
    cgroup: str | None = None
    held_by_admin: bool = False

    @property
    def age(self) -> str:
        return text.duration(max(0, time.time() - self.started))

    @property
    def remark(self) -> str:
        return "" if self.state == "running" else self.reason


class Group(Pending, kw_only=True):
    """The batch jobs of one name. The name is its id, and most fields are its first job's."""

    @property
    def remark(self) -> str:
        return self.reason


class Ended(View, kw_only=True):
    outcome: str
    ended: float
    exit_status: int | None = None
    signal: int | None = None


def queue(among: list[Path] | None = None) -> list[Pending]:
    """Return the daemon's jobs, or none if there is no daemon."""
    with suppress(api.NoDaemon):
        return msgspec.convert(api.ask(api.Request("queue"), among), list[Pending])
    return []


def history(last: int | None = None) -> list[Ended]:
    """Return the daemon's ended jobs. That of a shell has gone just when its user looks back."""
    try:
        return ended(api.ask(api.Request("history", last=last)))
    except api.NoDaemon:
        from governor.api import answers
        from governor.report.history import find, read

        spools = api.spools()[::-1]
        if path := next(filter(None, map(find, spools)), None):
            return ended(read(path, last))
        return ended(answers.read(spools[-1]).history)  # what root's daemon has left for us


def ended(entries: list[dict[str, Any]]) -> list[Ended]:
    """Read the entries of a history, but for any that are damaged."""
    views = []
    for entry in entries:
        with suppress(msgspec.ValidationError):
            views.append(msgspec.convert(entry, Ended))
    return views
