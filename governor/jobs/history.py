"""The jobs that have ended lately. Kept in the spool, a line of JSON each."""

import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from governor.core.job import Job, State
from governor.jobs.spool import replace
from governor.kernel import proc, users

MAX_ENTRIES = 5000
MAX_ARGUMENTS = 400  # characters of each job's arguments


def describe(job: Job, now: float) -> dict[str, Any]:
    """Return the fields that `queue` and `history` share."""
    remote = job.time_in(State.REMOTE, now)
    return {
        "id": job.pid,
        "pid": job.pid,
        "uid": job.uid,
        "user": users.name(job.uid),
        "program": job.program,
        "argv": job.argv,
        "folder": job.directory,
        "started": round(proc.epoch_of(job.start), 2),
        "build": job.build,
        "heavy": job.heavy,
        "waited": round(job.time_in(State.QUEUED, now) + (0 if job.slurm_id else remote), 3),
        "ran": round(job.time_in(State.RUNNING, now) + (remote if job.slurm_id else 0), 3),
        "frozen": round(job.time_in(State.FROZEN, now) + job.time_in(State.HELD, now), 3),
        "cpu": round(job.cpu, 3),
        "peak_memory": job.peak_memory,
        "slurm_id": job.slurm_id,
    }


def outcome(job: Job) -> str:
    """Say how a job ended. The daemon is not its parent, so cannot know its exit status."""
    if job.removed:
        return "removed"
    if job.released:
        return "left alone"
    if job.oom_killed:
        return "out of memory"
    if job.state is State.RUNNING:
        return "finished"
    if job.slurm_id:
        return "remote"
    if job.has_timeout and not job.launched:
        return "gave up while waiting"
    return f"killed while {job.state}"


def _shortened(argv: list[str]) -> list[str]:
    whole = "\0".join(argv[1:])
    return (
        argv
        if len(whole) <= MAX_ARGUMENTS
        else [argv[0], *f"{whole[:MAX_ARGUMENTS]}...".split("\0")]
    )


def read(spool: Path) -> list[dict[str, Any]]:
    entries = []
    with suppress(FileNotFoundError):
        for line in (spool / "history").read_bytes().splitlines()[-MAX_ENTRIES:]:
            with suppress(ValueError, msgspec.DecodeError):  # cut short by a crash or a full spool
                entries.append(msgspec.json.decode(line, type=dict[str, Any]))
    return entries


class History:
    def __init__(self, spool: Path) -> None:
        self.path = spool / "history"
        self.entries = deque(read(spool), maxlen=MAX_ENTRIES)
        self.unwritten = 0
        self.room = 0  # lines that may be appended before the file is written afresh

    def add(self, job: Job) -> None:
        entry = describe(job, time.monotonic())
        entry.update(argv=_shortened(job.argv), outcome=outcome(job), ended=round(time.time(), 2))
        entry["folder"] = job.directory[-MAX_ARGUMENTS:]
        self.entries.append(entry)
        self.unwritten += 1

    def flush(self) -> None:
        if not self.unwritten:
            return
        encode = msgspec.json.Encoder().encode_lines
        self.room -= self.unwritten
        try:
            if self.room < 0:
                replace(self.path, encode(self.entries))
                self.room = MAX_ENTRIES
            else:
                with open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                    file.write(encode(list(self.entries)[-self.unwritten :]))
        except OSError:  # a full or deleted spool
            self.room = 0
        self.unwritten = 0
