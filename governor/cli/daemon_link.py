"""A governed shell's link to a daemon. A thread keeps it up while the shell's command runs."""

import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

from governor.api.api import Client, Request
from governor.api.link import Link
from governor.core.errors import Problem
from governor.jobs import recovery
from governor.linux import proc, streams

FIRST_PAUSE_S = 0.1
LONGEST_PAUSE_S = 5.0  # between two attempts to replace the daemon
REJOIN_S = 0.5  # between two looks for a daemon that somebody else has to restart
COUNTS_S = 5.0


class ShellLink(Link):
    def __init__(self, limit: float | None, request: Request, say: Callable[[str], None]) -> None:
        request.keeps_streams = True
        super().__init__(request, limit)
        self.streams: dict[int, list[tuple[int, proc.Process]]] = {}  # by pid, for each opening
        self.say = say
        self.counts: list[dict[str, Any]] = []
        self.leaving = False
        self.thread = threading.Thread(target=self._keep, daemon=True)
        self.spools = [self.connect().spool]  # the shims are told of this one

    def _keep(self) -> None:
        client = self.client
        while client:
            if "notice" in (message := self.hear(client)):
                self._pass_on(message["notice"], message.get("to"))
                continue
            for stream, _ in chain.from_iterable(self.streams.values()):
                os.close(stream)
            self.streams.clear()
            self.counts += [message] if message else []
            client = None if message.get("stopped") else self._await_daemon()

    def _pass_on(self, line: str | None, to: tuple[int, int] | None) -> None:
        if to is None:
            self.say(str(line))
        elif line == "":
            process = proc.find(*to)
            if process and (stream := streams.borrow(process, 2) or streams.reopen(process, 2)):
                self.streams.setdefault(process.pid, []).append((stream, process))
        elif opened := self.streams.get(to[0]):
            stream, process = opened[-1]
            if line:
                streams.write(os.dup(stream), process, line)
            else:
                os.close(opened.pop()[0])
                if not opened:
                    del self.streams[to[0]]

    def _await_daemon(self) -> Client | None:
        """Keep trying until the shell ends. Meanwhile the jobs run ungoverned."""
        told, pause = None, FIRST_PAUSE_S
        while not self.leaving:
            try:
                return self.connect()
            except (Problem, OSError) as problem:
                if self.may_start and str(problem) != told:
                    self.say(f"jobs run ungoverned until a daemon starts again: {problem}")
                told = str(problem)
            if self.may_start:
                with suppress(Problem, OSError):
                    recovery.thaw_without_daemon(self.spools[0], patience=0)
            time.sleep(pause if self.may_start else REJOIN_S)
            pause = min(10 * pause, LONGEST_PAUSE_S)
        return None

    def release(self) -> list[dict[str, Any]]:
        """Leave the daemon, and return what each daemon has counted for this shell."""
        self.leaving = True
        if client := self.client:
            with suppress(OSError):
                client.connection.shutdown(socket.SHUT_WR)
        self.thread.join(COUNTS_S)
        if self.started and self.counts and self.counts[-1]["stopped"]:
            with suppress(subprocess.TimeoutExpired):
                self.started.wait(COUNTS_S)
        return self.counts
