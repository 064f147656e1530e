"""Asking systemd's managers and logind over D-Bus. Each call blocks, so needs a thread."""

import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jeepney
from jeepney import low_level
from jeepney.auth import BEGIN, make_auth_external

from governor.linux import proc, users
from governor.shim import files

PATIENCE_S = 10.0  # for all that is asked over one connection
MAX_RECEIVED = 2**22  # bytes. Root also talks to users' managers, and cannot trust them.
SYSTEM_BUS = "/run/dbus/system_bus_socket"
INFINITY = 2**64 - 1

SYSTEMD = "org.freedesktop.systemd1"
MANAGER = jeepney.DBusAddress("/org/freedesktop/systemd1", SYSTEMD, f"{SYSTEMD}.Manager")
LOGIN = "org.freedesktop.login1"
LOGIND = jeepney.DBusAddress("/org/freedesktop/login1", LOGIN, f"{LOGIN}.Manager")

Properties = dict[str, tuple[str, Any]]  # each with its D-Bus signature


class Refused(OSError):
    """systemd has answered with an error, or with something that cannot be read."""


def _is_empty(kind: Any) -> bool:
    return isinstance(kind, low_level.Struct) and all(map(_is_empty, kind.fields))


class _CheckedArray(low_level.Array):  # type: ignore[misc]
    """D-Bus forbids an empty struct. jeepney would read an array of them for ever."""

    def __init__(self, element: Any) -> None:
        if _is_empty(element):
            raise ValueError("an array of empty structs")
        super().__init__(element)


low_level.Array = _CheckedArray


def _pid_depth(pid: int | str) -> int:
    return len(proc.field(files.read(f"/proc/{pid}/status"), b"NSpid"))


class Connection:
    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        self.deadline = time.monotonic() + PATIENCE_S
        self.parser = jeepney.Parser()
        self.serial = self.received = 0

    def open(self, path: str, owner: int | None) -> None:
        self.stream.settimeout(PATIENCE_S)
        self.stream.connect(path)
        peer = self.stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", peer)
        if owner not in (None, uid):
            raise Refused(f"{path} is not that user's manager")
        # In another pid namespace, our pids would name unrelated processes.
        if not pid or _pid_depth(pid) > _pid_depth("self"):
            raise Refused("it is in another pid namespace")
        # BEGIN goes ahead of the answer. systemd overlooks a message that it reads along with it.
        self.stream.sendall(b"\0" + make_auth_external() + BEGIN)
        if not self._receive().startswith(b"OK "):
            raise Refused("it does not let us in")

    def _receive(self) -> bytes:
        self.stream.settimeout(max(self.deadline - time.monotonic(), 0.001))
        data = self.stream.recv(2**16)
        self.received += len(data)
        if not data or self.received > MAX_RECEIVED:
            raise Refused("it has hung up")
        return data

    def ask(self, message: jeepney.Message) -> Any:
        self.serial += 1
        self.stream.sendall(message.serialise(self.serial))
        while True:
            data = self._receive()
            try:
                replies = self.parser.feed(data)
            except Exception:  # the parser has no exception of its own
                raise Refused("its answer cannot be read") from None
            for reply in replies:
                if reply.header.fields.get(jeepney.HeaderFields.reply_serial) == self.serial:
                    if reply.header.message_type is jeepney.MessageType.error:
                        raise Refused(str(reply.body[0] if reply.body else "it refuses")[:200])
                    return reply.body[0] if reply.body else None

    def call(self, method: str, signature: str, *arguments: object) -> Any:
        return self.ask(jeepney.new_method_call(MANAGER, method, signature, arguments))

    def get(self, address: jeepney.DBusAddress, name: str) -> Any:
        return self.ask(jeepney.Properties(address).get(name))[1]

    def unit(self, name: str) -> dict[str, Any]:
        """Return the settings that a unit has as a scope or as a service."""
        interface = f"{SYSTEMD}.{name.rpartition('.')[2].capitalize()}"
        address = jeepney.DBusAddress(self.call("GetUnit", "s", name), SYSTEMD, interface)
        found = self.ask(jeepney.Properties(address).get_all())
        return {key: value for key, (_, value) in found.items()}

    def is_active(self, name: str) -> bool:
        address = jeepney.DBusAddress(self.call("GetUnit", "s", name), SYSTEMD, f"{SYSTEMD}.Unit")
        return bool(self.get(address, "ActiveState") == "active")

    def start_scope(
        self, name: str, pids: list[int], settings: Properties, also: dict[str, Properties]
    ) -> None:
        """Start a scope, and define the units in `also`. The processes move a little later."""
        settings = settings | {"PIDs": ("au", pids), "CollectMode": ("s", "inactive-or-failed")}
        others = [(unit, list(its.items())) for unit, its in also.items()]
        signature = "ssa(sv)a(sa(sv))"
        self.call("StartTransientUnit", signature, name, "replace", list(settings.items()), others)

    def change(self, unit: str, settings: Properties) -> None:
        self.call("SetUnitProperties", "sba(sv)", unit, True, list(settings.items()))

    def attach(self, unit: str, below: str, pid: int) -> None:
        """Move a process to a cgroup below a delegated unit, also from outside the manager."""
        self.call("AttachProcessesToUnit", "ssau", unit, f"/{below}", [pid])

    def kills_at_logout(self, uid: int) -> bool:
        """Apply the rule of logind.conf(5)."""
        user = users.look_up(uid)
        if user in (self.get(LOGIND, "KillExcludeUsers") or ["root"]):
            return False
        only = self.get(LOGIND, "KillOnlyUsers")
        return user in only if only else bool(self.get(LOGIND, "KillUserProcesses"))

    def is_like_main_login(self, uid: int, login: str) -> bool:
        """Whether a login has the seat and type of the one that logind calls its user's display.

        polkit counts a process outside all logins as part of that one, and asks it for passwords.
        """

        def find(method: str, signature: str, key: object) -> Any:
            return self.ask(jeepney.new_method_call(LOGIND, method, signature, (key,)))

        def place(session: str) -> list[Any]:
            address = jeepney.DBusAddress(session, LOGIN, f"{LOGIN}.Session")
            return [self.get(address, name) for name in ("Seat", "Type")]

        user = jeepney.DBusAddress(find("GetUser", "u", uid), LOGIN, f"{LOGIN}.User")
        name, main = self.get(user, "Display")
        return name in ("", login) or place(main) == place(find("GetSession", "s", login))


@contextmanager
def connect(uid: int | None, runtime: str | None = None) -> Iterator[Connection]:
    """Connect to a user's manager or, with no uid, to the system's and to logind.

    A user's manager is reached as `systemctl` reaches it. That needs no session bus, and lets
    root in too.
    """
    with socket.socket(socket.AF_UNIX) as stream:
        connection = Connection(stream)
        if uid is None:
            connection.open(SYSTEM_BUS, owner=None)
            connection.ask(jeepney.message_bus.Hello())
        else:
            connection.open(os.path.join(runtime or f"/run/user/{uid}", "systemd/private"), uid)
        yield connection
