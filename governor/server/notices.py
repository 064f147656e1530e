"""Telling people and their programs what governor is doing to them."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from governor.kernel import proc
from governor.server.shells import Shell

MESSENGER = (sys.executable, "-EP", "-m", "governor.server.messenger")
PATIENCE_S = 10.0  # for one notice; a bus or a terminal may never answer
RELAY_S = 0.1  # for a shell to pass a notice on
MAX_UNDER_WAY = 8  # for each user; further notices are dropped


class Notices:
    """Neither method blocks or raises. Each returns a task, which nobody need wait for."""

    def __init__(self, shells: Mapping[str, Shell]) -> None:
        self.shells = shells
        self.under_way: defaultdict[int, set[asyncio.Task[None]]] = defaultdict(set)

    def to_stderr(self, process: proc.Process, uid: int, line: str) -> "asyncio.Task[None]":
        """Write to a process's stderr, if that is a terminal, a pipe or a socket."""
        for ancestor in proc.ancestors(process):  # under Yama only these can reach a socket
            shell = self.shells.get(str(ancestor.pid))
            if shell and shell.uid == uid and shell.relay:
                shell.relay(line, process)
                return asyncio.create_task(asyncio.sleep(RELAY_S))
        return self._start("stderr", process, uid, line)

    def to_owner(self, process: proc.Process, uid: int, line: str) -> "asyncio.Task[None]":
        """Write to the terminal that a process came from, and notify its owner's desktop."""
        return self._start("owner", process, uid, line)

    def _start(self, way: str, process: proc.Process, uid: int, line: str) -> "asyncio.Task[None]":
        tasks = self.under_way[uid]
        if len(tasks) >= MAX_UNDER_WAY:
            return asyncio.create_task(asyncio.sleep(0))
        task = asyncio.create_task(_send(line, way, *map(str, (process.pid, process.start, uid))))
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        return task


async def _send(line: str, *arguments: str) -> None:
    with suppress(OSError):  # also a time-out
        messenger = await asyncio.create_subprocess_exec(
            *MESSENGER, *arguments, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, cwd="/"
        )
        try:
            await asyncio.wait_for(messenger.communicate(line.encode(errors="replace")), PATIENCE_S)
        finally:
            if messenger.returncode is None:
                messenger.kill()
                await messenger.wait()
