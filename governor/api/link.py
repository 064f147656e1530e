"""A lasting connection to a daemon, as governed shells and batch runners have.

It keeps alive a daemon that was started for them, and replaces such a daemon if it dies.
"""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from governor.api import api
from governor.api.api import Client, Request, Status
from governor.core.errors import Problem
from governor.jobs.spool import Spool
from governor.linux import helpers, inheritance, open_file_locks, proc
from governor.linux.polling import until
from governor.shim import locate, login

START_S = 60.0
POLL_S = 0.01
NOT_PASSED_ON = ("NOTIFY_SOCKET", "GOVERNOR_SHELL")  # to a daemon that we start
HANDOVER_S = 15.0  # for one daemon to end and the next to answer


def start_daemon(path: Path, flags: list[str], stderr: int = subprocess.DEVNULL) -> helpers.Helper:
    (spool := Spool(path)).create()
    command = helpers.python("governor", "daemon", "--spool", spool.path, *flags)
    environment = {name: value for name, value in os.environ.items() if name not in NOT_PASSED_ON}
    daemon = helpers.start(command, stderr=stderr, env=environment)
    inheritance.relax(daemon.pid)
    return daemon


@contextmanager
def _turn_to_start(spool: Path, patience: float = 0) -> Iterator[bool]:
    """Yield whether this process is the one to start or replace the daemon."""
    try:
        mark = (spool / "handover").open("wb")
    except OSError:  # the spool is full or read-only, which the daemon will report
        yield True
        return
    with mark:
        yield until(lambda: open_file_locks.take(mark.fileno()), patience)


class Link:
    def __init__(self, request: Request, limit: float | None = None) -> None:
        self.request = request
        self.limit = limit  # for a daemon that we start
        self.may_start = True
        self.spools = api.spools()
        self.client: Client | None = None
        self.status = Status()  # of the daemon, when we joined it
        self.started: helpers.Helper | None = None
        self.anchor: int | None = None  # a descriptor that keeps our login open for its jobs

    def connect(self) -> Client:
        """Return the connection. If there is none, join a daemon, or start one if we may."""
        if self.client is None:
            self.client, self.status = self._obtain() if self.may_start else self._join()
            before, self.anchor = self.anchor, login.anchor(bytes(self.client.spool))
            if before is not None:
                os.close(before)
        return self.client

    def hear(self, client: Client) -> dict[str, Any]:
        """Wait for a notice, or for the daemon's last message. That is empty if it has died."""
        message: dict[str, Any] = {}
        client.connection.settimeout(None)
        with suppress(Problem):
            message = client.read().result
        if "notice" not in message:
            self.lose(bool(message.get("stopped")))
        return message

    def lose(self, was_stopped: bool) -> None:
        """A daemon that was stopped, or that someone else started, is not ours to replace."""
        self.close()
        self.may_start = self.status["for_shells"] and not was_stopped

    def close(self) -> None:
        if self.client:
            self.client.close()
        self.client = None

    def _join(self) -> tuple[Client, Status]:
        client = Client(self.spools)
        try:
            locate.check_spool(bytes(client.spool))
        except locate.UnusableSpool as problem:
            raise Problem(str(problem)) from None
        return client, client.join(self.request)

    def _obtain(self) -> tuple[Client, Status]:
        """Join a daemon. One that has inherited restrictions which we lack is replaced by ours."""
        client, status = self._join_or_take_turn()
        pid = client.daemon_pid()
        is_ours = status["for_shells"] and client.spool.stat().st_uid == os.geteuid()
        if not (is_ours and (daemon := proc.find(pid)) and inheritance.is_worse_off(pid)):
            return client, status
        with _turn_to_start(client.spool) as is_our_turn:
            if not is_our_turn:
                return client, status
            changed, arguments = status["changed"], proc.arguments(pid, 4096)
            if b"-L" in arguments and self.limit is None:
                self.limit = float(arguments[arguments.index(b"-L") + 1])
            proc.send(pid, daemon.start, signal.SIGTERM)  # it leaves its jobs to the next one
            with suppress(Problem):
                client.read()
            client.close()
            client, status = self._join_or_start(limit=changed.get("limit"))
            api.ask(Request("set", **changed), [client.spool])
        return client, status

    def _join_or_take_turn(self) -> tuple[Client, Status]:
        """Of several shells that open at once, one starts the daemon. The rest only wait for it."""
        with suppress(api.NoDaemon):
            return self._join()
        (spool := Spool(self.spools[-1])).create()
        with _turn_to_start(spool.path, HANDOVER_S):  # no longer, as the other one may be stopped
            return self._join_or_start()

    def _join_or_start(self, limit: float | None = None) -> tuple[Client, Status]:
        deadline = time.monotonic() + START_S
        starting, has_failed = None, False
        while time.monotonic() < deadline:
            with suppress(api.NoDaemon):
                client, status = self._join()
                if starting and starting.stderr:
                    starting.stderr.close()
                    if starting.pid != status["pid"]:  # another link's won the race
                        starting.terminate()
                return client, status
            if starting is None:
                chosen = self.limit if limit is None else limit
                flags = ["--for-shells"] + ([] if chosen is None else ["-L", f"{chosen:f}"])
                starting = self.started = start_daemon(self.spools[-1], flags, subprocess.PIPE)
            elif starting.poll() is not None:
                complaint = starting.communicate()[1].decode(errors="replace").strip()
                # It may only have lost the race for the lock, to one that has ended since.
                if starting.returncode and not Spool(self.spools[-1]).signer():
                    if has_failed:
                        cause = complaint.removeprefix("governor: ")
                        raise Problem(cause or "the daemon died as it started")
                    has_failed = True
                starting = None
            time.sleep(POLL_S)
        raise Problem(f"no daemon came up at {self.spools[-1]}; see its `errors` file")
