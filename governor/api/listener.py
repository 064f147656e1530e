"""Accepting connections, with a limit for each user so that none crowds out another."""

import asyncio
import socket
import struct
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from governor.jobs.spool import log
from governor.linux.timer import Reader

MAX_PER_USER = 64  # beyond this the user's oldest is closed; a shim then simply asks again
IDLE_S = 10.0
ACCEPTS_PER_TURN = 16  # then the event loop sees to other things
OUT_OF_DESCRIPTORS_PAUSE_S = 0.1


@dataclass(eq=False)
class Peer:
    connection: socket.socket
    pid: int  # 0 if it is in a pid namespace that we cannot see
    uid: int
    gid: int
    timer: asyncio.TimerHandle | None = None  # while the connection is watched
    received: bytes = b""


class Listener:
    """Calls `serve` when a connection has something to read."""

    def __init__(self, serve: Callable[[Peer], None]) -> None:
        self.opened = ExitStack()
        self.serve = serve
        self.peers: defaultdict[int, dict[Peer, None]] = defaultdict(dict)
        self.loop = asyncio.get_running_loop()

    def open(self, server: socket.socket) -> None:
        """Listen on a socket, in place of any earlier one."""
        self.close()
        self.opened.enter_context(server)
        self.opened.callback(Reader(server.fileno(), lambda: self._accept(server)).close)

    def _accept(self, server: socket.socket) -> float:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                connection, _ = server.accept()
            except BlockingIOError:
                break
            except OSError as error:
                log.error("cannot accept a connection: %s", error.strerror)
                return OUT_OF_DESCRIPTORS_PAUSE_S
            connection.setblocking(False)
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            peer = Peer(connection, *struct.unpack("iII", credentials))
            if len(self.peers[peer.uid]) >= MAX_PER_USER:
                self.drop(next(iter(self.peers[peer.uid])))
            self.peers[peer.uid][peer] = None
            peer.timer = self.loop.call_later(IDLE_S, self.drop, peer)
            self.loop.add_reader(connection.fileno(), self._serve, peer)
        return 0

    def _serve(self, peer: Peer) -> None:
        try:
            self.serve(peer)
        except (ConnectionError, ValueError):  # it hung up, or sent garbage
            self.drop(peer)
        except BlockingIOError:
            pass
        except Exception:
            self.drop(peer)
            raise

    def detach(self, peer: Peer) -> bool:
        """Stop watching a connection, and leave it open."""
        if peer.timer is None:
            return False
        peer.timer.cancel()
        peer.timer = None
        self.loop.remove_reader(peer.connection.fileno())
        del self.peers[peer.uid][peer]
        return True

    def drop(self, peer: Peer) -> None:
        if self.detach(peer):
            peer.connection.close()

    def close(self) -> None:
        self.opened.close()
        for peer in [peer for peers in self.peers.values() for peer in peers]:
            self.drop(peer)
