"""What commands have needed in the past."""

import hashlib
import re
import statistics
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from governor.core import roles
from governor.core.gpu import AUTO, WHOLE
from governor.core.job import Job

COMMANDS_KEPT = 20_000
PROGRAMS_KEPT = 1000
RUNS_KEPT = 20  # for each program
MARGIN = 1.1  # a peak can fall between two readings
BIG = 100 * 2**20  # bytes; a command that has needed this much waits for memory as it next starts
TINY = 2**25  # bytes; a first run that fails at this size has shown nothing
GPU_RUNS_KEPT = 10
LEAST_GPU_SHARE = 2**28  # bytes; a CUDA context alone takes about this much
LONG_RUN_S = 30.0  # a run whose exit status is not known may have failed, if it was shorter

Program = tuple[int, str]  # by user, so that nobody can teach us lies about another's programs

# gcc passes these on to cc1plus, with a new name each time.
_TEMPORARY_FILE = re.compile(rb"/cc[A-Za-z0-9]{6}\.")


# The jobs of one sweep differ only in these.
_NUMBER_OR_URL = re.compile(r"://\S*|[0-9]+")


class Run(NamedTuple):
    memory: int  # bytes at its peak
    seconds: float
    cpu: float  # seconds
    proven: int = 0  # the peak of its last run that succeeded


def command_key(uid: int, directory: str, argv: list[bytes]) -> str:
    """Return a name for a command, from which its arguments cannot be read."""
    command = b"\0".join([b"%d" % uid, directory.encode(), *argv])
    return hashlib.blake2b(_TEMPORARY_FILE.sub(b"/", command), digest_size=10).hexdigest()


def similar_key(job: Job) -> str:
    """Return a name for all the commands that differ from a job's only in numbers and URLs."""
    words = [_NUMBER_OR_URL.sub("0", word).encode() for word in job.argv]
    return command_key(job.uid, job.directory, [b"", *words])  # no real command starts with ""


def _gpu_keys(job: Job) -> list[str]:
    group = job.gpu_ask and job.gpu_ask.group
    return [job.command, f"{job.uid}/{group}"] if group else [job.command]


class Estimates:
    """The tables have their most recently used entries last, and drop the first when full."""

    def __init__(self) -> None:
        self.commands: OrderedDict[str, Run] = OrderedDict()
        self.programs: OrderedDict[Program, list[int]] = OrderedDict()  # their recent sizes
        self.gpus: OrderedDict[str, list[int]] = OrderedDict()  # recent peaks of GPU memory
        self.after_change: Callable[[], None] = lambda: None

    def of(self, job: Job) -> Run | None:
        return self.commands.get(job.command)

    def word_of(self, job: Job) -> float:
        """Return the bytes that a job has stated, or else has been shown to need."""
        known = self.of(job)
        return job.stated_memory or (MARGIN * known.proven if known else 0)

    def typical_memory(self, job: Job) -> int | None:
        sizes = self.programs.get((job.uid, job.program))
        return statistics.median_low(sizes) if sizes else None

    def is_big(self, command: str) -> bool:
        return command in self.commands and self.commands[command].memory >= BIG

    def gpu_share(self, job: Job) -> int:
        """Return the bytes that a job is to have on each of its GPUs, or WHOLE."""
        asked = job.gpu_ask.memory if job.gpu_ask else WHOLE
        if asked == AUTO:
            peaks = next(filter(None, map(self.gpus.get, _gpu_keys(job))), [WHOLE])
            asked = round(max(peaks) * MARGIN)
        return asked and max(asked, LEAST_GPU_SHARE)

    def learn_gpu_peak(self, job: Job, seconds: float) -> None:
        """Note a run that has ended. One that was cut short can only raise an estimate.

        If it failed on a share, that may have been too small, and the next run gets a whole GPU.
        """
        is_cut_short = bool(job.removed or job.ended_as)
        is_good = seconds >= LONG_RUN_S if job.exit_status is None else not job.exit_status
        was_guessed = job.gpu_ask and job.gpu_ask.memory == AUTO and job.gpus and job.gpus.share
        for key in _gpu_keys(job):
            peaks = self.gpus.pop(key, [])
            least = 0 if is_good and not is_cut_short else max(peaks, default=2**63)
            if job.peak_gpu_memory > least:
                peaks = [*peaks, job.peak_gpu_memory][-GPU_RUNS_KEPT:]
            if peaks and not (was_guessed and job.exit_status and not is_cut_short):
                self.gpus[key] = peaks
        while len(self.gpus) > COMMANDS_KEPT:
            self.gpus.popitem(last=False)
        self.after_change()

    def set_sizes(self, program: Program, sizes: list[int]) -> None:
        self.programs.pop(program, None)
        if sizes:
            self.programs[program] = sizes[-RUNS_KEPT:]
        if len(self.programs) > PROGRAMS_KEPT:
            self.programs.popitem(last=False)
        self.after_change()

    def learn_size(self, job: Job) -> None:
        """Note the size of a job that has ended, or stopped growing."""
        program = job.uid, job.program
        if not job.is_ticket:
            self.set_sizes(program, [*self.programs.get(program, []), job.peak_memory])

    def learn_run(self, job: Job, seconds: float) -> None:
        """Note a run that has ended.

        A runaway teaches nothing, and a run that was cut short can only raise an estimate.
        """
        old = self.of(job)
        if job.is_ticket or (job.cause and (job.oom_killed or job.exit_status != 0)):
            return
        if job.in_use:  # a person must never wait for it
            self.commands.pop(job.command, None)
            self.after_change()
            return
        # Before Linux 6.15 the exit status is often not known, and only the time can tell.
        is_brief = job.exit_status is None and old is not None and job.cpu < old.cpu / 2
        has_failed = bool(job.exit_status or job.removed or job.ended_as or job.released)
        is_partial = has_failed or is_brief
        if not is_partial or job.peak_memory >= (self.typical_memory(job) or 0):
            self.learn_size(job)
        run = Run(job.peak_memory, seconds, job.cpu)
        if is_partial and old:
            run = run._replace(memory=max(old.memory, run.memory))
        if has_failed and old:
            run = Run(run.memory, max(old.seconds, seconds), max(old.cpu, job.cpu))
        has_succeeded = not (is_partial or job.oom_killed or job.role is roles.SERVER)
        run = run._replace(proven=job.peak_memory if has_succeeded else old.proven if old else 0)
        # A record of the first release has no command.
        if job.command and (old or not is_partial or run.memory >= TINY):
            self.merge(job.command, run)

    def merge(self, key: str, new: Run) -> None:
        """Move an estimate towards a run. Memory rises at once, and all else moves half way."""
        old = self.commands.pop(key, new)
        self.commands[key] = Run(
            max(new.memory, (old.memory + new.memory) // 2),
            round((old.seconds + new.seconds) / 2, 2),
            round((old.cpu + new.cpu) / 2, 2),
            new.proven,
        )
        if len(self.commands) > COMMANDS_KEPT:
            self.commands.popitem(last=False)
        self.after_change()
