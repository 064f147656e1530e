"""The control socket: one line of JSON each way. Also the client that the commands use."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from governor.api.runner_messages import Ticket
from governor.core.errors import Problem
from governor.core.gpu import Ask
from governor.core.workspace import Budget, Weight
from governor.shim import locate, protocol, rescue

TIMEOUT_S = 20.0
MAX_REQUEST = 2**18  # bytes: enough to name every job of a user
SANDBOXED = "this sandbox forbids Unix sockets, so only `queue`, `status` and `explain` work in it"

Operation = Literal[
    "status", "queue", "history", "rm", "freeze", "thaw", "move", "set", "reload", "stop", "shell",
    "adopt", "ending", "timing", "gpus", "waiting",
    "ps", "process", "protect", "workspace", "hook", "usage",
]  # fmt: skip
Ending = Literal["removed", "timed out"]
MAX_NAMES = 100
Name = Annotated[str, msgspec.Meta(max_length=255)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Timing(msgspec.Struct):
    """What a batch job's supervisor needs to know to keep its time limit."""

    inner_waits: float = 0.0  # seconds in which it stood still for the jobs inside it
    time_limit: float | None = None  # from the rules
    most_time: float | None = None  # from the budgets


class Request(msgspec.Struct, omit_defaults=True):
    operation: Operation
    ids: list[int] = []
    everything: bool = False
    uid: int | None = None
    builds: list[int] = []
    names: Annotated[list[Name], msgspec.Meta(max_length=MAX_NAMES)] = []  # that a shell governs
    tell_waits: bool = False  # the shell wants to hear of long waits
    # The shell passes notices to the stderr of a process in it. An empty notice opens that stream,
    # and None closes it.
    keeps_streams: bool = False
    position: Annotated[int, msgspec.Meta(ge=1)] = 1
    limit: Amount | None = None
    max_time: Amount | None = None
    interval: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None
    store: Name | None = None  # a batch runner's, which then speaks as `runner_messages` says
    ticket: Ticket | None = None  # for the process to adopt
    place: Name = ""  # the label of the ticket in whose place that was started
    batch: list[Name] = []  # batch jobs, each as its owner's uid, a slash and its id
    labels: list[Name] = []  # batch jobs' attempts, which may have ended just now
    last: Annotated[int, msgspec.Meta(ge=0)] | None = None  # so many entries of the history
    gpus: Ask | None = None  # for jobs of the programs in `names`
    outcome: Ending = "removed"
    kill_after: Annotated[float, msgspec.Meta(ge=0)] = 0.0  # seconds in which it may clean up
    workspace: Name | None = None  # an id, or "batch" for the caller's batch queue
    name: Name | None = None  # for a shell's workspace
    budget: Budget | None = None  # for a workspace, or what a job needs
    lifted: list[Name] = []  # the parts of a budget that are to have no limit
    weight: Weight | None = None
    since: float = 0.0  # seconds since the epoch
    undo: bool = False
    duration: Amount | None = None  # of the tool call that a hook asks about
    has_failed: bool = False  # that call


class Reply(msgspec.Struct, omit_defaults=True):
    result: Any = None
    problems: list[str] = []
    ids: list[int | str] = []  # of the jobs that were removed


class Status(dict[str, Any]):
    """What the daemon says of itself."""

    def __missing__(self, key: str) -> Any:
        raise Problem("the daemon is from an earlier release; restart it")


class NoDaemon(Problem):
    pass


class Sandboxed(Problem):
    pass


class DaemonHangs(Problem):
    pass


def _no_daemon(among: list[Path]) -> NoDaemon:
    from governor.config import paths

    places, mark = " or ".join(map(str, among)), os.environ.get(protocol.SHELL_MARK.decode())
    # A login keeps its mark after `governor uninstall`.
    is_governed = any(map(paths.governs_logins, among)) if mark == protocol.LOGIN else mark
    if is_governed and not any(map(os.path.exists, among)):
        return NoDaemon(f"this shell's daemon is out of reach; let the sandbox read {places}")
    return NoDaemon(
        f"no daemon answers at {places}; start one with `governor shell` or `governor daemon`"
    )


def spools() -> list[Path]:
    return [Path(os.fsdecode(spool)) for spool in locate.spools()]


def free_abandoned_jobs() -> None:
    """Let jobs go whose daemon and guardian have both been killed."""
    for spool in spools():
        try:
            locate.check_spool(bytes(spool))
            Client([spool]).close()
        except NoDaemon:
            rescue.free_abandoned_jobs(bytes(spool))
        except (OSError, locate.UnusableSpool, Sandboxed):
            continue


def _connect(spool: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(TIMEOUT_S)
    try:
        connection.connect(bytes(spool) + b"/" + locate.CONTROL_SOCKET)
    except OSError:
        connection.close()
        raise
    return connection


class Client:
    def __init__(self, among: list[Path] | None = None) -> None:
        """Connect to the first live daemon."""
        among = among or spools()
        for self.spool in among:
            try:
                self.connection = _connect(self.spool)
            except OSError as error:
                if error.errno in protocol.FORBIDDEN and os.access(self.spool, os.X_OK):
                    raise Sandboxed(SANDBOXED) from None
            else:
                self.lines = self.connection.makefile("rb")
                return
        raise _no_daemon(among)

    def daemon_pid(self) -> int:
        """Return the daemon's pid as this process knows it, or 0 if it is out of sight."""
        peer = self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return memoryview(peer).cast("i")[0]

    def ask(self, request: Request) -> Reply:
        with suppress(OSError):  # `read` says what is wrong
            self.connection.sendall(msgspec.json.encode(request) + b"\n")
        return self.read()

    def join(self, request: Request) -> Status:
        """Send a `shell` request, which keeps the daemon alive, and return its status."""
        reply = self.ask(request)
        if reply.problems:  # it is just ending
            self.close()
            raise NoDaemon(reply.problems[0])
        return Status(reply.result)

    def read(self) -> Reply:
        try:
            return msgspec.json.decode(self.lines.readline(), type=Reply)
        except TimeoutError:
            rescue.call_guardian(bytes(self.spool))
            raise DaemonHangs(
                f"the daemon at {self.spool} has not answered in {TIMEOUT_S:g} s; "
                "its guardian replaces it if it hangs, so try again"
            ) from None
        except (OSError, msgspec.DecodeError):
            raise NoDaemon(f"the daemon at {self.spool} hung up; try again") from None

    def close(self) -> None:
        self.lines.close()
        self.connection.close()


def answers() -> bool:
    """Whether a daemon is listening."""
    try:
        Client().close()
    except NoDaemon:
        return False
    return True


def _read_answer(request: Request, among: list[Path]) -> Reply:
    from governor.api import answers

    if request.operation not in answers.OPERATIONS:
        raise Sandboxed(SANDBOXED)
    for spool in among:
        with suppress(OSError, locate.UnusableSpool):
            locate.check_spool(bytes(spool))
            if answers.refresh(spool, TIMEOUT_S):
                return Reply(getattr(answers.read(spool), request.operation))
    raise _no_daemon(among)


def exchange(request: Request, among: list[Path] | None = None) -> Reply:
    """Send one request, and return the reply unless it has problems."""
    try:
        client = Client(among)
    except Sandboxed:
        return _read_answer(request, among or spools())
    try:
        reply = client.ask(request)
    finally:
        client.close()
    if reply.problems:
        raise Problem("\n".join(reply.problems))
    return reply


def ask(request: Request, among: list[Path] | None = None) -> Any:
    return exchange(request, among).result


def status(gpus: Ask | None = None) -> Status:
    return Status(ask(Request("status", gpus=gpus)))
