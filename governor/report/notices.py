"""Telling people and their programs what governor is doing to them."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

from governor.core import text
from governor.linux import helpers, proc
from governor.workspaces.shells import Shell

MESSENGER = helpers.python("governor.report.messenger")
PATIENCE_S = 10.0  # for one notice; a bus or a terminal may never answer
RELAY_S = 0.1  # for a shell to pass a notice on
MAX_UNDER_WAY = 8  # for each user; further notices are dropped


class Stderr(NamedTuple):
    """A way to a process's stderr, which stays open if the process is killed."""

    say: Callable[[str], None]
    close: Callable[[], "asyncio.Task[None]"]  # the task ends when all has been written


class Notices:
    """No method blocks or raises. Nobody need wait for the tasks that they return."""

    def __init__(self, shells: Mapping[str, Shell]) -> None:
        self.shells = shells
        self.under_way: defaultdict[int, set[asyncio.Task[None]]] = defaultdict(set)

    def open_stderr(self, process: proc.Process, uid: int) -> Stderr:
        """Lines reach it if it is a terminal, a pipe or a socket. Its reader waits for `close`."""
        for ancestor in proc.ancestors(process):  # under Yama only these can reach a socket
            shell = self.shells.get(str(ancestor.pid))
            if shell and shell.uid == uid and shell.relay:
                return _through(shell.relay, process)
        return self._start("stderr", process, uid)

    def to_stderr(self, process: proc.Process, uid: int, line: str) -> "asyncio.Task[None]":
        return _only(line, self.open_stderr(process, uid))

    def to_owner(
        self, process: proc.Process, uid: int, line: str, on_terminal: bool = True
    ) -> "asyncio.Task[None]":
        """Notify a process's owner on their desktop, and on the terminal that it came from."""
        return _only(line, self._start("owner" if on_terminal else "desktop", process, uid))

    async def finish(self) -> None:
        """Wait for the notices that are under way. They would end with us."""
        if tasks := set().union(*self.under_way.values()):
            await asyncio.wait(tasks, timeout=PATIENCE_S)

    def _start(self, way: str, process: proc.Process, uid: int) -> Stderr:
        tasks, lines = self.under_way[uid], asyncio.Queue[str]()
        if len(tasks) >= MAX_UNDER_WAY:
            return Stderr(lambda line: None, lambda: asyncio.create_task(asyncio.sleep(0)))
        task = asyncio.create_task(_send(lines, way, *map(str, (process.pid, process.start, uid))))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

        def close() -> "asyncio.Task[None]":
            lines.put_nowait("")
            return task

        return Stderr(lines.put_nowait, close)


def _only(line: str, stream: Stderr) -> "asyncio.Task[None]":
    stream.say(line)
    return stream.close()


def _through(relay: Callable[[str | None, proc.Process], None], process: proc.Process) -> Stderr:
    def close() -> "asyncio.Task[None]":
        relay(None, process)
        return asyncio.create_task(asyncio.sleep(RELAY_S))

    relay("", process)
    return Stderr(lambda line: relay(line, process), close)


async def _send(lines: "asyncio.Queue[str]", *arguments: str) -> None:
    with suppress(OSError):  # also a time-out
        messenger = await asyncio.create_subprocess_exec(
            *MESSENGER, *arguments, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, cwd="/"
        )
        assert messenger.stdin
        try:
            while line := await lines.get():
                messenger.stdin.write(f"{text.printable(line)}\n".encode(errors="replace"))
            messenger.stdin.close()
            await asyncio.wait_for(messenger.wait(), PATIENCE_S)
        finally:
            if messenger.returncode is None:
                messenger.kill()
                await messenger.wait()
