"""A batch job, as the store keeps it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import UNSET, Struct, UnsetType

from governor.batch import job_file
from governor.core import text
from governor.core.errors import Problem
from governor.core.gpu import Ask, GpuUse
from governor.shim import protocol, units

EXIT_TIMED_OUT = 124  # as for timeout(1)
NO_POST = "any"  # for a job that any runner may start
UNNAMED = b"value"  # what an array with no name is called in a listing
MOST_LANES = 8  # of one submission, since a runner takes up some jobs of each lane


class State(StrEnum):
    QUEUED = "queued"
    HELD = "held"  # by its owner, before it started
    OFFERED = "offered"  # a runner has taken it up: it has an attempt, which may have started
    FINISHED = "finished"  # with status 0
    FAILED = "failed"
    TIMED_OUT = "timed out"
    OUT_OF_MEMORY = "out of memory"
    INTERRUPTED = "interrupted"
    REMOVED = "removed"
    SKIPPED = "skipped"  # a job that it comes after did not succeed


PENDING = (State.QUEUED, State.HELD, State.OFFERED)
OWN_FAULT = (State.FAILED, State.TIMED_OUT, State.OUT_OF_MEMORY)
FAILURES = (*OWN_FAULT, State.INTERRUPTED)
UNSUCCESSFUL = (*FAILURES, State.REMOVED, State.SKIPPED)
ENDED = (State.FINISHED, *UNSUCCESSFUL)


class Options(Struct, omit_defaults=True):
    name: str | None = None
    cpus: float | None = None
    memory: int | None = None  # bytes
    time_limit: float | None = None  # seconds
    retries: int = 0
    shell: bytes | None = None  # for the lines of a file: the bash that runs them in place of sh
    has_lines: bool = False  # its commands are the lines of a file, each known by its own program
    max_memory: int | None = None  # bytes
    gpus: int | None = None
    gpu_memory: int | None = None  # bytes, or `units.AUTO`
    visible_gpus: str | None = None  # the CUDA_VISIBLE_DEVICES of its `submit`
    kill_after: float | None = None  # seconds from SIGTERM to SIGKILL
    max_fails: int = 0

    @property
    def gpu_ask(self) -> Ask | None:
        count = self.gpus or int(bool(self.gpu_memory))
        return Ask(count, self.gpu_memory or 0, self.visible_gpus) if count else None

    def checked(self) -> "Options":
        try:
            units.check_memory(self.memory, self.max_memory)
        except ValueError as error:
            raise Problem(str(error), status=2) from None
        return self

    def program(self, command: bytes) -> bytes:
        """Return the name by which rules and totals know a command, given with its NULs."""
        if self.has_lines:
            return job_file.program(command.rpartition(b"\0")[2])
        return command.partition(b"\0")[0].rpartition(b"/")[2]


class Result(Struct, omit_defaults=True):
    """How a job ended. Times are in seconds, and dates in seconds since the epoch."""

    state: State
    ended: float
    reason: str = ""
    status: int | None = None  # negative for a signal
    pid: int | None = None
    began: float | None = None
    frozen: float = 0.0
    cpu: float = 0.0
    peak_memory: int = 0
    slurm_id: int | None = None
    gpu: GpuUse | UnsetType = UNSET

    @property
    def shell_status(self) -> int:
        """The status with which `governor wait` exits."""
        if self.state is State.TIMED_OUT:
            return EXIT_TIMED_OUT
        if self.status is None or self.state in (State.REMOVED, State.INTERRUPTED):
            return protocol.EXIT_REFUSED
        return 128 - self.status if self.status < 0 else self.status

    def describe(self) -> str:
        if self.reason:
            return f"{self.state}: {self.reason}"
        if self.state is not State.FAILED or self.status is None:
            return self.state.value
        if self.status < 0:
            return f"failed with {text.signal_name(-self.status)}"
        return f"failed with exit status {self.status}"


class Spent(Struct, frozen=True):
    """What some tries of a job have used, in seconds and bytes."""

    ran: float = 0.0
    frozen: float = 0.0
    cpu: float = 0.0
    peak_memory: int = 0

    def plus(self, result: Result) -> "Spent":
        ran = max(result.ended - (result.began or result.ended) - result.frozen, 0)
        peak = max(self.peak_memory, result.peak_memory)
        return Spent(self.ran + ran, self.frozen + result.frozen, self.cpu + result.cpu, peak)


Kind = tuple[str, float | None, int | None, str]
Values = dict[bytes, bytes]  # a job's value in each array, by the array's name, which may be empty


class Lane(NamedTuple):
    """What decides whether a job can start. If one job of a lane cannot, nor can the next."""

    post: str  # of the runner that has inherited what its `submit` had
    name: str
    program: str
    cpus: float | None
    memory: int | None
    gpus: str = ""  # all that it asks of them

    @property
    def kind(self) -> Kind:
        """What the daemon judges its jobs by, whatever their names and runners."""
        return self.program, self.cpus, self.memory, self.gpus

    @classmethod
    def of(cls, post: str, options: Options, command: bytes) -> "Lane":
        program = options.program(command).decode(errors="replace")
        gpus = f"{ask.count} {options.gpu_memory} {ask.visible}" if (ask := options.gpu_ask) else ""
        needs = options.cpus, options.memory, gpus
        return cls(post, options.name or "", program, *needs)

    @classmethod
    def chooser(cls, post: str, options: Options) -> Callable[[bytes], str]:
        """Return a function that gives each command of a submission its lane, as it is stored."""
        lanes: dict[Lane, str] = {}
        shared = cls.of(post, options, b"")._replace(program="").encode()

        def choose(command: bytes) -> str:
            lane = cls.of(post, options, command)
            if lane not in lanes and len(lanes) < MOST_LANES:
                lanes[lane] = lane.encode()
            return lanes.get(lane, shared)

        return choose

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    @lru_cache(1024)
    def decode(stored: str) -> "Lane":
        with suppress(TypeError, msgspec.DecodeError):
            lane = msgspec.json.decode(stored, type=Lane)
            if lane.post.isalnum():
                return lane
        return Lane(NO_POST, "", "", None, None)


def encode_values(values: Values) -> bytes | None:
    """Return them as they are stored. Equal values give equal bytes."""
    return b"\0".join(map(b"=".join, sorted(values.items()))) or None


def decode_values(stored: bytes | None) -> Values:
    return dict(each.partition(b"=")[::2] for each in stored.split(b"\0")) if stored else {}


def readable(values: Values) -> dict[str, str]:
    """Return them as commands show them."""
    return {
        (name or UNNAMED).decode(errors="replace"): value.decode(errors="backslashreplace")
        for name, value in values.items()
    }


class Submission(NamedTuple):
    """What one `submit` asks for."""

    commands: list[list[bytes]]
    directory: bytes
    options: Options
    values: Sequence[Values] = ()  # each command's, if they are an array
    after: Sequence[str] = ()  # ids and names
    after_any: Sequence[str] = ()
    after_each: Sequence[str] = ()
    not_before: float | None = None
    at_once: int | None = None


class BatchJob(Struct):
    state: State
    options: Options
    result: Result | None
    lane: Lane
    earlier: Spent
    number: int
    submission: int
    token: str | None  # names its attempt, while it is offered
    position: int
    submitted: float
    command: bytes  # its arguments, with NULs between them
    directory: bytes
    item: bytes | None = None  # its values, as they are stored
    failed_tries: int = 0
    not_before: float | None = None
    own_time_limit: float | None = None  # from `ctl set`, in place of its submission's
    replaced_by: int | None = None
    is_damaged: bool = False

    @property
    def id(self) -> str:
        return f"b{self.number}"

    @property
    def label(self) -> str:
        """What the daemon knows its attempt by."""
        return f"{self.id}.{self.token}"

    @property
    def argv(self) -> list[bytes]:
        return self.command.split(b"\0")

    @property
    def values(self) -> Values:
        return decode_values(self.item)

    @property
    def time_limit(self) -> float | None:
        return self.own_time_limit or self.options.time_limit

    @property
    def program(self) -> bytes:
        return self.options.program(self.command)

    def is_tried_again_after(self, result: Result) -> bool:
        """Whether `--retries` applies. A job that could not start would only fail again."""
        has_failed = result.state in OWN_FAULT
        return has_failed and bool(result.began) and self.failed_tries < self.options.retries

    @property
    def argv_to_run(self) -> list[bytes]:
        # Without --norc, Debian's bash reads ~/.bashrc if its variables say that ssh started it.
        return [self.options.shell, b"--norc", *self.argv[1:]] if self.options.shell else self.argv
