"""What commands have needed in the past."""

import hashlib
import re
import statistics
from collections import OrderedDict
from typing import NamedTuple

from governor.core.job import Job

COMMANDS_KEPT = 20_000
PROGRAMS_KEPT = 1000
RUNS_KEPT = 20  # for each program

Program = tuple[int, str]  # by user, so that nobody can teach us lies about another's programs

# gcc passes these on to cc1plus, with a new name each time.
_TEMPORARY_FILE = re.compile(rb"/cc[A-Za-z0-9]{6}\.")


# The jobs of one sweep differ only in these.
_NUMBER_OR_URL = re.compile(r"://\S*|[0-9]+")


class Run(NamedTuple):
    memory: int  # bytes at its peak
    seconds: float
    cpu: float  # seconds


def command_key(uid: int, directory: str, argv: list[bytes]) -> str:
    """Return a name for a command, from which its arguments cannot be read."""
    command = b"\0".join([b"%d" % uid, directory.encode(), *argv])
    return hashlib.blake2b(_TEMPORARY_FILE.sub(b"/", command), digest_size=10).hexdigest()


def similar_key(job: Job) -> str:
    """Return a name for all the commands that differ from a job's only in numbers and URLs."""
    words = [_NUMBER_OR_URL.sub("0", word).encode() for word in job.argv]
    return command_key(job.uid, job.directory, [b"", *words])  # no real command starts with ""


class Estimates:
    """Both tables have their most recently used entries last, and drop the first when full."""

    def __init__(self) -> None:
        self.commands: OrderedDict[str, Run] = OrderedDict()
        self.programs: OrderedDict[Program, list[int]] = OrderedDict()  # their recent sizes
        self.changed = False

    def of(self, job: Job) -> Run | None:
        return self.commands.get(job.command)

    def typical_memory(self, job: Job) -> int | None:
        sizes = self.programs.get((job.uid, job.program))
        return statistics.median_low(sizes) if sizes else None

    def learn_size(self, job: Job) -> None:
        """Note the size of a job that has ended, or stopped growing."""
        program = job.uid, job.program
        self.programs[program] = [*self.programs.pop(program, []), job.peak_memory][-RUNS_KEPT:]
        if len(self.programs) > PROGRAMS_KEPT:
            self.programs.popitem(last=False)
        self.changed = True

    def learn_run(self, job: Job, seconds: float) -> None:
        """Note a run that has ended."""
        self.learn_size(job)
        if job.command:  # a record of the first release has none
            self.merge(job.command, Run(job.peak_memory, seconds, job.cpu))

    def merge(self, key: str, new: Run) -> None:
        """Move an estimate towards a run. Memory rises at once, and all else moves half way."""
        old = self.commands.pop(key, new)
        self.commands[key] = Run(
            max(new.memory, (old.memory + new.memory) // 2),
            round((old.seconds + new.seconds) / 2, 2),
            round((old.cpu + new.cpu) / 2, 2),
        )
        if len(self.commands) > COMMANDS_KEPT:
            self.commands.popitem(last=False)
