"""A process's sockets: whether it listens on one, and what they are connected to."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from governor.linux import proc
from governor.shim import files

MAX_DESCRIPTORS = 256  # a program listens or connects as it starts, so the socket has a low number
LISTENERS_BYTES = 2**17  # about 800 rows; the kernel lists those that listen first
TCP_LISTEN, TCP_ESTABLISHED = b"0A", b"01"
UNIX_ACCEPTS = b"00010000"  # __SO_ACCEPTCON
CONNECTED = b"03"  # in /proc/net/unix

# linux/netlink.h, sock_diag.h and unix_diag.h. pyroute2 takes too long to import.
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST = 4, 20, 1
SHOW_NAME_AND_PEER, NAME, PEER, ANY = 0x5, 0, 2, 2**32 - 1
REQUEST = struct.Struct("=IHH8x B3x III II")
REPLY = struct.Struct("=4x H 10x 16x")  # its kind; the attributes follow
ATTRIBUTE = struct.Struct("=HH")


def of(pid: int) -> set[int]:
    """Return the inodes of the sockets among a process's first descriptors."""
    targets = []
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        targets = [proc.link(pid, f"fd/{each.name}") for each in islice(entries, MAX_DESCRIPTORS)]
    return {int(target[8:-1]) for target in targets if target.startswith("socket:[")}


def rows(pid: int, *tables: str, limit: int = 2**30) -> list[list[bytes]]:
    """Read tables of the sockets in a process's network namespace, or so many bytes of each."""
    texts = (files.read(f"/proc/{pid}/net/{table}", limit) for table in tables)
    # A socket's name may have a line break in it, and leave a short row.
    found = (line.split() for text in texts for line in text.split(b"\n")[1:-1])
    return [row for row in found if row[6:]]


def _port(address: bytes) -> int:
    return int(address.rpartition(b":")[2], 16)


class Listeners:
    """Reads each namespace's tables once, and only for a process that has a socket."""

    def __init__(self) -> None:
        # By namespace and inode: whether each Unix socket listens, and each TCP listener's port.
        self.unix: dict[str, dict[int, bool]] = {}
        self.tcp: dict[str, dict[int, int]] = {}

    def ports(self, pid: int) -> set[int]:
        """Return the TCP ports that a process listens on, and 0 for a Unix socket."""
        inodes = of(pid)
        if not (inodes and (net := proc.link(pid, "ns/net"))):
            return set()
        if net not in self.unix:
            self.unix[net] = {int(row[6]): row[3] == UNIX_ACCEPTS for row in rows(pid, "unix")}
        if net not in self.tcp and inodes - self.unix[net].keys():  # even if empty, these are slow
            tcp = rows(pid, "tcp", "tcp6", limit=LISTENERS_BYTES)
            self.tcp[net] = {int(row[9]): _port(row[1]) for row in tcp if row[3] == TCP_LISTEN}
        found = {port for inode, port in self.tcp.get(net, {}).items() if inode in inodes}
        return found | {0 for inode in inodes if self.unix[net].get(inode)}

    def include(self, pid: int) -> bool:
        return bool(self.ports(pid))


def clients(pid: int, ports: set[int]) -> set[int]:
    """Return the inodes of this machine's sockets that have connected to a process's listeners."""
    connected = (row for row in rows(pid, "tcp", "tcp6") if row[3] == TCP_ESTABLISHED)
    found = {int(row[9]) for row in connected if _port(row[2]) in ports} if ports - {0} else set()
    with (
        suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel,
    ):
        for inode in of(pid) if 0 in ports else ():
            own = _describe(kernel, inode)
            if NAME in own and PEER in own:  # an accepted socket has its listener's name
                found.update(struct.unpack("=I", own[PEER]))
    return found


def unix_addresses(pid: int, inodes: set[int]) -> Iterator[bytes]:
    """Yield the names at either end of those that are connected Unix sockets."""
    with suppress(OSError):  # the process has gone, or a sandbox forbids netlink
        if os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"):
            # The kernel answers only for our own namespace, so a sandbox counts as one program.
            yield from (row[7] for row in rows(pid, "unix") if row[7:] and row[5] == CONNECTED)
            return
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
            for inode in inodes:
                own = _describe(kernel, inode)
                if PEER in own:
                    (peer,) = struct.unpack("=I", own[PEER])
                    yield own.get(NAME) or _describe(kernel, peer).get(NAME, b"")


def _describe(kernel: socket.socket, inode: int) -> dict[int, bytes]:
    header = REQUEST.size, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST
    kernel.send(REQUEST.pack(*header, socket.AF_UNIX, ANY, inode, SHOW_NAME_AND_PEER, ANY, ANY))
    reply = kernel.recv(1024, socket.MSG_DONTWAIT)
    attributes, position = {}, REPLY.size
    while REPLY.unpack_from(reply) == (SOCK_DIAG_BY_FAMILY,) and position < len(reply):
        length, kind = ATTRIBUTE.unpack_from(reply, position)
        attributes[kind] = reply[position + ATTRIBUTE.size : position + length]
        position += (length + 3) & ~3
    return attributes
