"""The jobs that have ended lately. Kept in the spool, a line of JSON each.

A reboot empties the spool, so the daemon's state directory has a copy.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from governor.config import paths
from governor.config.machine import Machines
from governor.core import text
from governor.core.gpu import Ask
from governor.core.job import OUT_OF_MEMORY, Job, State
from governor.jobs.spool import replace
from governor.linux import proc, users
from governor.shim import locate

MAX_ENTRIES = 5000
MAX_KEPT_LONGER = 200  # entries that a night of compiles must not push out
FREEZING_S = 0.25  # a process may exit by itself this soon after it is told to freeze
MAX_ARGUMENTS = 400  # characters of each job's arguments


def _gpu_use(job: Job, ask: Ask) -> dict[str, Any]:
    return {
        "count": ask.count,
        "indices": job.gpus.indices if job.gpus else (),
        "memory": (job.gpus.share if job.gpus else max(ask.memory, 0)) or None,
        "peak_memory": job.peak_gpu_memory,
    }


def id_of(job: Job) -> int | str:
    """A batch job keeps the id that its owner knows, also before it has a process."""
    return f"{users.name(job.uid)}/{job.batch.partition('.')[0]}" if job.batch else job.pid


def describe(job: Job, now: float) -> dict[str, Any]:
    """Return the fields that `queue` and `history` share."""
    remote = job.time_in(State.REMOTE, now)
    return {
        "id": id_of(job),
        "pid": None if job.is_ticket else job.pid,
        "uid": job.uid,
        "user": users.name(job.uid),
        "program": job.program,
        "argv": job.argv,
        "folder": job.directory,
        "started": round(proc.epoch_of(job.start), 2),
        "build": None if job.is_ticket else job.build,
        "heavy": job.heavy,
        "waited": round(job.time_in(State.QUEUED, now) + (0 if job.slurm_id else remote), 3),
        "ran": round(job.time_in(State.RUNNING, now) + (remote if job.slurm_id else 0), 3),
        "frozen": round(job.time_in(State.FROZEN, now) + job.time_in(State.HELD, now), 3),
        "cpu": round(job.cpu, 3),
        "peak_memory": job.peak_memory,
        "slurm_id": job.slurm_id,
        "batch": job.batch,
        "name": job.name or None,
        **({"gpu": _gpu_use(job, job.gpu_ask)} if job.gpu_ask else {}),
        "held": round(job.time_in(State.HELD, now), 3),
        "terminal": job.typed_in,
        "shell": job.shell,
        "cause": job.cause,
        "oom_killed": job.oom_killed,
        "delay": job.delay,
        "workspace": job.place.workspace or None,
        "crowd": job.crowd,
    }


def _has_exited_by_itself(job: Job) -> bool:
    """Whether a job that was to wait got to its end first, or handled a signal and succeeded."""
    is_early = job.launched and time.monotonic() - job.since < FREEZING_S
    return job.exit_status == 0 or (is_early and 0 <= (job.exit_status or 0) < 128)


def outcome(job: Job) -> str:
    """Say how a job ended. The daemon is not its parent, so may not know its exit status."""
    if job.removed:
        return "removed"
    if job.ended_as:
        return job.ended_as
    if job.refusal:
        return "refused"
    if job.released:
        return "left alone"
    if job.oom_killed and job.exit_status != 0:  # the victim is a guess, by size
        return OUT_OF_MEMORY
    if job.state is State.RUNNING or (not job.slurm_id and _has_exited_by_itself(job)):
        return {0: "finished", None: "ended"}.get(job.exit_status, "failed")
    if job.slurm_id:
        return "remote"
    if job.has_timeout and not job.launched:
        return "gave up while waiting"
    return f"killed while {job.state}"


def entry_of(job: Job) -> dict[str, Any]:
    """Describe a job that has just ended."""
    entry = describe(job, time.monotonic()) | {"exit_status": job.exit_status, "signal": None}
    if job.exit_status and job.exit_status < 0:
        entry.update(exit_status=None, signal=-job.exit_status)
    entry.update(argv=text.shortened(job.argv, MAX_ARGUMENTS), outcome=outcome(job))
    entry.update(folder=job.directory[-text.MAX_PATH :], ended=round(time.time(), 2))
    return entry


def has_gone_back(job: Job) -> bool:
    """Whether a job has left the daemon only to wait in its user's batch queue again."""
    return bool(job.batch) and not (job.launched or job.slurm_id or job.removed or job.ended_as)


def copy_of(spool: Path) -> Path:
    """Return where a spool's history outlasts a reboot. Hosts may share a state directory."""
    spool = Path(os.path.realpath(spool))
    state = paths.state_for(spool)
    return state / f"history-{Machines(state).name()}-{locate.digest(bytes(spool)).decode()}"


def find(spool: Path) -> Path | None:
    """Return the file with a spool's history, if there is one that we may read."""
    places = (spool / "history", copy_of(spool))
    return next((path for path in places if os.access(path, os.R_OK)), None)


def _is_kept_longer(entry: dict[str, Any]) -> bool:
    return bool(entry.get("cause")) or entry.get("outcome") == OUT_OF_MEMORY


def read(path: Path, last: int | None = None) -> list[dict[str, Any]]:
    """Return its entries, or at least the `last` ones."""
    entries = []
    with suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines()[0 if last is None else -last - 1 :]:
            with suppress(ValueError, msgspec.DecodeError):  # cut short by a crash or a full spool
                entries.append(msgspec.json.decode(line, type=dict[str, Any]))
    older = list(filter(_is_kept_longer, entries[:-MAX_ENTRIES]))
    return older[-MAX_KEPT_LONGER:] + entries[-MAX_ENTRIES:]


class HistoryFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.room = 0  # lines that may be appended before the file is written afresh

    def write(self, entries: list[dict[str, Any]], new: int) -> None:
        """Bring the file up to date. It lacks the last `new` entries."""
        encode = msgspec.json.Encoder().encode_lines
        self.room -= new
        try:
            if self.room < 0:
                replace(self.path, encode(entries))
                self.room = MAX_ENTRIES
            else:
                with open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                    file.write(encode(entries[-new:]))
        except OSError:  # a full disk, or a deleted directory
            self.room = 0


class History:
    def __init__(self, spool: Path) -> None:
        self.file, self.copy = HistoryFile(spool / "history"), HistoryFile(copy_of(spool))
        self.machines = Machines(self.copy.path.parent)
        self.machine_name = self.machines.name()
        path = find(spool)
        stored = read(path) if path else []
        self.older = deque(stored[:-MAX_ENTRIES], maxlen=MAX_KEPT_LONGER)
        self.entries = deque(stored, maxlen=MAX_ENTRIES)
        self.unwritten = self.uncopied = len(self.entries)  # one of the two files may be missing

    def of(self, pids: list[int]) -> list[dict[str, Any]]:
        """Return the entries of these processes, or with none every entry."""
        wanted = set(pids)
        entries = [*self.older, *self.entries]
        return [entry for entry in entries if entry["pid"] in wanted] if wanted else entries

    def add(self, job: Job) -> None:
        if has_gone_back(job):
            return
        if len(self.entries) == MAX_ENTRIES and _is_kept_longer(self.entries[0]):
            self.older.append(self.entries[0])
        self.entries.append(entry_of(job))
        self.unwritten += 1
        self.uncopied += 1

    def flush(self) -> None:
        if self.unwritten:
            new, self.unwritten = self.unwritten, 0
            self.file.write(self.of([]), new)

    def prepare_copy(self) -> Callable[[], None] | None:
        """Return what brings the copy up to date. It needs a thread, since it may be on NFS."""
        new, self.uncopied = self.uncopied, 0
        return partial(self._write_copy, self.of([]), new) if new else None

    def _write_copy(self, entries: list[dict[str, Any]], new: int) -> None:
        with suppress(OSError):
            self.copy.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.machines.claim(self.machine_name)
        self.copy.write(entries, new)
