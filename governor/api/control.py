"""Serving the control socket."""

import asyncio
import os
import socket
import time
import types
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from governor.api import api
from governor.api.api import Reply, Request
from governor.api.listener import IDLE_S, Listener, Peer
from governor.core.errors import Problem
from governor.linux import users

SO_PEERGROUPS = 59
FOR_EVERYONE = (
    *("status", "queue", "history", "rm", "shell", "freeze", "thaw", "move", "gpus", "waiting"),
    *("ps", "process", "protect", "workspace", "hook", "usage"),
    *("adopt", "ending", "timing"),  # from batch jobs' supervisors
)
MAX_REQUESTS_PER_USER = 128  # under way at once; an open shell counts as one
REST_FACTOR = 4  # a user's requests take at most a fifth of the daemon's time

# Called with the request, its sender, and the sender's uid, or None for an admin.
Handler = Callable[[Request, Peer, int | None], Awaitable[Reply]]


async def is_admin(peer: Peer, group: str | None) -> bool:
    if peer.uid in (0, os.geteuid()):
        return True
    if group is None:
        return False
    gids = [peer.gid]
    with suppress(OSError):  # ERANGE: more groups than Python will ask for
        gids += memoryview(peer.connection.getsockopt(socket.SOL_SOCKET, SO_PEERGROUPS, 1024)).cast(
            "I"
        )
    return await asyncio.to_thread(users.is_in_group, group, peer.uid, gids)


async def send(peer: Peer, reply: Reply) -> None:
    with suppress(OSError):  # also a time-out: it has stopped reading
        sending = asyncio.get_running_loop().sock_sendall(
            peer.connection, msgspec.json.encode(reply) + b"\n"
        )
        await asyncio.wait_for(sending, IDLE_S)


@types.coroutine
def _metered(work: Awaitable[Reply], charge: Callable[[float], None]) -> Generator[Any, Any, Reply]:
    """Charge for the CPU time of each step of some work, and not for its waits in between."""
    steps = work.__await__()
    resume: Callable[[], Any] = steps.__next__
    while True:
        began = time.thread_time()
        try:
            awaited = resume()
        except StopIteration as end:
            reply: Reply = end.value
            return reply
        finally:
            charge(time.thread_time() - began)
        try:
            resume = partial(steps.send, (yield awaited))
        except (Exception, asyncio.CancelledError) as error:  # it is the awaited future's
            resume = partial(steps.throw, error)


class Control:
    def __init__(self, handle: Handler, admin_group: Callable[[], str | None]) -> None:
        self.handle = handle
        self.admin_group = admin_group
        self.tasks: set[asyncio.Task[None]] = set()
        self.under_way: Counter[int] = Counter()
        self.turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.rested_at: defaultdict[int, float] = defaultdict(float)
        self.listener = Listener(self._read)

    def _read(self, peer: Peer) -> None:
        received = peer.connection.recv(api.MAX_REQUEST)
        peer.received += received
        is_too_much = self.under_way[peer.uid] >= MAX_REQUESTS_PER_USER
        if not received or len(peer.received) > api.MAX_REQUEST or is_too_much:
            self.listener.drop(peer)
        elif received.endswith(b"\n"):
            self.listener.detach(peer)
            self.under_way[peer.uid] += 1
            task = asyncio.create_task(self._answer(peer))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    async def _answer(self, peer: Peer) -> None:
        try:
            with peer.connection:
                try:
                    reply = await self._carry_out(peer)
                except Problem as problem:
                    reply = Reply(problems=str(problem).splitlines())
                await send(peer, reply)
        finally:
            self.under_way[peer.uid] -= 1

    async def _carry_out(self, peer: Peer) -> Reply:
        try:
            request = msgspec.json.decode(peer.received, type=Request)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise Problem(
                f"the daemon cannot read the request ({error}); is it an older release?"
            ) from None
        if await is_admin(peer, self.admin_group()):
            return await self.handle(request, peer, None)
        if request.operation not in FOR_EVERYONE:
            group = f" or a member of {self.admin_group()}" if self.admin_group() else ""
            raise Problem(f"only an admin may {request.operation}; ask root{group}")
        if request.operation in ("rm", "shell", "adopt"):  # these wait for long, or are urgent
            return await self.handle(request, peer, peer.uid)
        async with self.turns[peer.uid]:
            await asyncio.sleep(self.rested_at[peer.uid] - time.monotonic())
        return await _metered(self.handle(request, peer, peer.uid), partial(self._charge, peer.uid))

    def _charge(self, uid: int, seconds: float) -> None:
        self.rested_at[uid] = max(self.rested_at[uid], time.monotonic()) + REST_FACTOR * seconds
