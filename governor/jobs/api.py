"""The control socket: one line of JSON each way. Also the client that the commands use."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from governor.core.errors import Problem
from governor.shim import locate, rescue

TIMEOUT_S = 20.0
MAX_REQUEST = 2**18  # bytes: enough to name every job of a user

Operation = Literal[
    "status", "queue", "history", "rm", "freeze", "thaw", "move", "set", "reload", "stop", "shell"
]
MAX_NAMES = 100
Name = Annotated[str, msgspec.Meta(max_length=255)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Request(msgspec.Struct, omit_defaults=True):
    operation: Operation
    ids: list[int] = []
    everything: bool = False
    uid: int | None = None
    builds: list[int] = []
    names: Annotated[list[Name], msgspec.Meta(max_length=MAX_NAMES)] = []  # that a shell governs
    tell_waits: bool = False  # the shell wants to hear of long waits
    position: Annotated[int, msgspec.Meta(ge=1)] = 1
    limit: Amount | None = None
    max_time: Amount | None = None
    interval: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None


class Reply(msgspec.Struct, omit_defaults=True):
    result: Any = None
    problems: list[str] = []


class NoDaemon(Problem):
    pass


class DaemonHangs(Problem):
    pass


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
        except (OSError, locate.UnusableSpool):
            continue


class Client:
    def __init__(self, among: list[Path] | None = None) -> None:
        """Connect to the first live daemon."""
        among = among or spools()
        for self.spool in among:
            self.connection = socket.socket(socket.AF_UNIX)
            self.connection.settimeout(TIMEOUT_S)
            try:
                self.connection.connect(bytes(self.spool) + b"/" + locate.CONTROL_SOCKET)
            except OSError:
                self.connection.close()
            else:
                self.lines = self.connection.makefile("rb")
                return
        places = " or ".join(map(str, among))
        raise NoDaemon(
            f"no daemon answers at {places}; start one with `governor shell` or `governor daemon`"
        )

    def ask(self, request: Request) -> Reply:
        with suppress(OSError):  # `read` says what is wrong
            self.connection.sendall(msgspec.json.encode(request) + b"\n")
        return self.read()

    def join(self, request: Request) -> dict[str, Any]:
        """Send a `shell` request, which keeps the daemon alive, and return its status."""
        reply = self.ask(request)
        if reply.problems:  # it is just ending
            self.close()
            raise NoDaemon(reply.problems[0])
        return dict(reply.result)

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


def ask(request: Request, among: list[Path] | None = None) -> Any:
    """The result of one request."""
    client = Client(among)
    try:
        reply = client.ask(request)
    finally:
        client.close()
    if reply.problems:
        raise Problem("\n".join(reply.problems))
    return reply.result
