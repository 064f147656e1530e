"""A governed shell's link to a daemon: joins or starts one, and replaces one that dies."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from governor.core.errors import Problem
from governor.jobs import api, recovery
from governor.jobs.api import Client, Request
from governor.jobs.spool import Spool
from governor.kernel import inheritance, open_file_locks, proc
from governor.shim import locate

START_S = 60.0
POLL_S = 0.01
LONGEST_PAUSE_S = 5.0  # between two attempts to replace the daemon
NOT_PASSED_ON = ("NOTIFY_SOCKET", "GOVERNOR_SHELL")  # to a daemon that we start
COUNTS_S = 5.0
HANDOVER_S = 15.0  # for one daemon to end and the next to answer


def _is_being_replaced(spool: Path) -> bool:
    """Whether another link is replacing the daemon, so that ours must not get there first."""
    mark = spool / "handover"
    return open_file_locks.is_held(mark) and time.time() - mark.stat().st_mtime < HANDOVER_S


@contextmanager
def _replacing(spool: Path) -> Iterator[bool]:
    """Yield whether this process is the one to replace the daemon."""
    with (spool / "handover").open("wb") as mark:
        yield open_file_locks.take(mark.fileno())


class DaemonLink:
    def __init__(
        self, limit: float | None, wrapped: list[str], tell: Callable[[str], None] | None = None
    ) -> None:
        """`tell` is called, from a thread, with a line about each long wait."""
        self.tell = tell
        self.warn: Callable[[str], None] | None = None  # called when the daemon cannot be replaced
        self.limit = limit
        self.request = Request("shell", names=wrapped, tell_waits=tell is not None)
        self.spools = api.spools()
        self.counts: list[dict[str, Any]] = []
        self.leaving = False
        self.started: subprocess.Popen[bytes] | None = None
        self.thread = threading.Thread(target=self._keep, daemon=True)
        self.client, self.status = self._obtain()
        self.spools = [self.client.spool]  # the shims have been told of this one

    def _obtain(self) -> tuple[Client, dict[str, Any]]:
        """Join a daemon. One that has inherited restrictions which we lack is replaced by ours."""
        client, status = self._join_or_start(may_yield=True)
        pid = client.daemon_pid()
        is_ours = status["for_shells"] and client.spool.stat().st_uid == os.geteuid()
        if not (is_ours and (daemon := proc.find(pid)) and inheritance.is_worse_off(pid)):
            return client, status
        with _replacing(client.spool) as is_our_turn:
            if not is_our_turn:
                return client, status
            arguments = proc.arguments(pid, 4096)
            if b"-L" in arguments and self.limit is None:
                self.limit = float(arguments[arguments.index(b"-L") + 1])
            proc.send(pid, daemon.start, signal.SIGTERM)  # it leaves its jobs to the next one
            with suppress(Problem):
                client.read()
            client.close()
            changed = status.get("changed", {})
            client, status = self._join_or_start(may_yield=False, limit=changed.get("limit"))
            api.ask(Request("set", **changed), [client.spool])
        return client, status

    def _join_or_start(
        self, may_yield: bool, limit: float | None = None
    ) -> tuple[Client, dict[str, Any]]:
        deadline = time.monotonic() + START_S
        starting = None
        while time.monotonic() < deadline:
            with suppress(api.NoDaemon):
                client = Client(self.spools)
                try:
                    locate.check_spool(bytes(client.spool))
                except locate.UnusableSpool as problem:
                    raise Problem(str(problem)) from None
                status = client.join(self.request)
                if starting and starting.stderr:
                    starting.stderr.close()
                    if starting.pid != status["pid"]:  # another shell's won the race
                        starting.terminate()
                return client, status
            if starting is None:
                if not (may_yield and _is_being_replaced(self.spools[-1])):
                    chosen = self.limit if limit is None else limit
                    starting = self.started = self._start(self.spools[-1], chosen)
            elif starting.poll() is not None:
                complaint = starting.communicate()[1].decode(errors="replace").strip()
                # Of two shells that start at once, one loses the race for the lock.
                if starting.returncode and "governor ctl stop" not in complaint:
                    raise Problem(
                        complaint.removeprefix("governor: ") or "the daemon died as it started"
                    )
                starting = None
            time.sleep(POLL_S)
        raise Problem(f"no daemon came up at {self.spools[-1]}; see its `errors` file")

    def _start(self, path: Path, limit: float | None) -> "subprocess.Popen[bytes]":
        spool = Spool(path)
        spool.create()
        flags = [] if limit is None else ["-L", f"{limit:f}"]
        arguments = ["daemon", "--for-shells", "--spool", str(spool.path), *flags]
        daemon = subprocess.Popen(
            [sys.executable, "-EP", "-m", "governor", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd="/",
            env={name: value for name, value in os.environ.items() if name not in NOT_PASSED_ON},
            start_new_session=True,
        )
        inheritance.relax(daemon.pid)
        return daemon

    def _keep(self) -> None:
        while True:
            self.client.connection.settimeout(None)
            try:
                while "notice" in (message := self.client.read().result) and self.tell:
                    self.tell(message["notice"])
                self.counts.append(message)
                if self.counts[-1]["stopped"]:
                    return
            except Problem:
                pass
            if self.leaving:
                return
            try:
                self.client, self.status = (
                    self._replace() if self.status["for_shells"] else self._rejoin()
                )
            except Problem:
                return  # the shell has ended

    def _replace(self) -> tuple[Client, dict[str, Any]]:
        """Keep trying to start a daemon. Until one works, the jobs run ungoverned."""
        told, pause = None, POLL_S
        while not self.leaving:
            try:
                return self._obtain()
            except (Problem, OSError) as problem:
                if str(problem) != told and self.warn:
                    self.warn(f"jobs run ungoverned until a daemon starts again: {problem}")
                told = str(problem)
            with suppress(Problem, OSError):
                recovery.thaw_without_daemon(self.spools[0], patience=0)
            time.sleep(pause := min(10 * pause, LONGEST_PAUSE_S))
        raise Problem("the shell has ended")

    def _rejoin(self) -> tuple[Client, dict[str, Any]]:
        """Wait for a daemon that somebody else started, and so has to restart."""
        while not self.leaving:
            with suppress(api.NoDaemon):
                client = Client(self.spools)
                return client, client.join(self.request)
            time.sleep(0.5)
        raise Problem("the shell has ended")

    def release(self) -> list[dict[str, Any]]:
        """Leave the daemon, and return what each daemon has counted for this shell."""
        self.leaving = True
        with suppress(OSError):
            self.client.connection.shutdown(socket.SHUT_WR)
        self.thread.join(COUNTS_S)
        if self.started and self.counts and self.counts[-1]["stopped"]:
            with suppress(subprocess.TimeoutExpired):
                self.started.wait(COUNTS_S)
        return self.counts
