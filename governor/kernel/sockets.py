"""Which processes listen on a socket."""

import os
from contextlib import suppress

from governor.kernel import proc
from governor.shim import files

TCP_LISTEN = b"0A"
UNIX_ACCEPTS = 0x10000  # __SO_ACCEPTCON


def _listening(pid: int) -> set[str]:
    """Return the listening sockets of a process's network namespace, as its links name them."""

    def rows(name: str) -> list[list[bytes]]:
        return [line.split() for line in files.read(f"/proc/{pid}/net/{name}").split(b"\n")[1:]]

    inodes = [row[9] for row in rows("tcp") + rows("tcp6") if row[3:4] == [TCP_LISTEN]]
    inodes += [row[6] for row in rows("unix") if row[3:4] == [b"%08X" % UNIX_ACCEPTS] and row[6:]]
    return {f"socket:[{inode.decode(errors='replace')}]" for inode in inodes}


class Listeners:
    """Reads each namespace's tables once, and only for a process that has a socket."""

    def __init__(self) -> None:
        self.by_namespace: dict[str, set[str]] = {}

    def include(self, pid: int) -> bool:
        sockets = set()
        for name in proc.entries(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if (target := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:"):
                    sockets.add(target)
        if not sockets:
            return False
        try:
            namespace = os.readlink(f"/proc/{pid}/ns/net")
        except OSError:
            return False
        if namespace not in self.by_namespace:
            self.by_namespace[namespace] = _listening(pid)
        return not sockets.isdisjoint(self.by_namespace[namespace])
