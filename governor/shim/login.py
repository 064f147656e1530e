"""Leaving an anchor in our login, so that jobs may move out of it. Built-in modules only.

A daemon without root cannot put a process into a login, so its callers start the anchor. The
anchor reads a FIFO in the spool. Opening that for writing shows that it lives, and keeps it there.
"""

import posix

from governor.shim import cgroup, files, locate, rescue

SLICE = "governor.slice"


def scope_prefix(kind: str, home: int | str) -> str:
    """Begin the name of a scope for what has left a terminal or login. Its anchor finds it so."""
    return f"governor-{kind}-{home}-"


def _fifo(spool: bytes, login: bytes) -> bytes:
    return b"%s/%s" % (spool, login.rpartition(b"/")[2])


def hold(spool: bytes, login: bytes) -> int | None:
    """Return a descriptor that keeps a login's anchor there, if it has one."""
    try:
        return posix.open(_fifo(spool, login), posix.O_WRONLY | posix.O_NONBLOCK)
    except OSError:  # ENXIO: nobody reads it
        return None


def anchor(spool: bytes) -> int | None:
    """Hold the anchor of this process's login, if the daemon wants one. Starts it if need be."""
    try:
        command = files.read(spool + b"/" + locate.ANCHOR_COMMAND)
        login = cgroup.directory_of(posix.getpid(), cgroup.mount()) if command else None
        mine = b"/user-%d.slice/session-" % posix.geteuid()
        if not (login and mine in login and login.endswith(b".scope")):
            return None
        held = hold(spool, login)
        return _start([*command.split(b"\0"), login], spool, login) if held is None else held
    except OSError:
        return None


def _start(command: list[bytes], spool: bytes, login: bytes) -> int | None:
    try:  # noqa: SIM105  (contextlib is not built in)
        posix.mkfifo(_fifo(spool, login), 0o600)
    except FileExistsError:
        pass
    reader = posix.open(_fifo(spool, login), posix.O_RDONLY | posix.O_NONBLOCK)
    try:
        held = hold(spool, login)
        rescue.detach(command, spool, reader)
    finally:
        posix.close(reader)
    return held
