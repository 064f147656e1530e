"""A process that delivers notices about one other, with only the rights of the user who gets them.

It may block on what that user controls, which the daemon must not. It reads the lines from its
standard input, since anyone can read its arguments.
"""

import html
import os
import sys
from collections.abc import Iterable
from contextlib import suppress

from governor.core import text
from governor.linux import proc, streams

NOTIFICATIONS = "org.freedesktop.Notifications"
NO_GROUP = 65534  # the session bus asks only who the user is


def become(uid: int, gid: int) -> None:
    """Give up root. With no exec after this, the user cannot trace us."""
    if os.geteuid() != uid:
        os.setgroups([])
        os.setgid(gid)
        os.setuid(uid)


def to_stderr(process: proc.Process, uid: int, gid: int, lines: Iterable[str]) -> None:
    stream = streams.borrow(process, 2)
    who = proc.credentials(process.pid)
    if who is None or {who.real, who.effective, who.saved} != {uid}:
        return  # a setuid program's descriptors are not its caller's
    become(uid, gid)
    if stream := stream or streams.reopen(process, 2):
        for line in lines:
            streams.write(os.dup(stream), process, line)


def session_bus(uid: int) -> str | None:
    if uid != os.geteuid():
        return f"unix:path=/run/user/{uid}/bus"
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return os.environ.get("DBUS_SESSION_BUS_ADDRESS") or (runtime and f"unix:path={runtime}/bus")


def to_owner(process: proc.Process | None, uid: int, gid: int, line: str) -> None:
    """Notify the desktop and, given a process, the terminal that it came from."""
    import jeepney.io.blocking  # only here, since `to_stderr` is in a hurry

    address = session_bus(uid)
    become(uid, gid)
    if process and (stream := streams.open_terminal(process)):
        streams.write(stream, process, line)
    if not address:
        return
    service = jeepney.DBusAddress("/org/freedesktop/Notifications", NOTIFICATIONS, NOTIFICATIONS)
    with suppress(OSError), jeepney.io.blocking.open_dbus_connection(address) as bus:
        body = text.printable(line)[: streams.MAX_LINE]
        offers = bus.send_and_get_reply(jeepney.new_method_call(service, "GetCapabilities")).body
        if "body-markup" in offers[0]:
            body = html.escape(body, quote=False)
        notice: tuple[object, ...] = ("governor", 0, "dialog-warning", "governor", body, [], {}, -1)
        bus.send_and_get_reply(jeepney.new_method_call(service, "Notify", "susssasa{sv}i", notice))


def main(way: str, pid: int, start: int, uid: int) -> None:
    lines = (os.fsdecode(line.removesuffix(b"\n")) for line in sys.stdin.buffer)
    process, owner = proc.find(pid, start), proc.credentials(pid)
    gid = owner.groups[0] if process and owner else NO_GROUP
    if way != "stderr":  # the news may be that the process has been ended
        to_owner(process if way == "owner" else None, uid, gid, next(lines))
    elif process:
        to_stderr(process, uid, gid, lines)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
