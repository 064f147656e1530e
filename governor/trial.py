"""`doctor`'s trial job. It has a daemon of its own, so anyone may run it and it disturbs nobody."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from governor import api, proc, recovery
from governor.errors import Problem

PATIENCE_S = 20.0
STILL_S = 0.2


def _await(condition: Callable[[], Any], failure: str) -> Any:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(api.NoDaemon):
            if result := condition():
                return result
        time.sleep(0.02)
    raise Problem(failure)


def run() -> str:
    """Queue, start, freeze and thaw a job. Returns the freezer that it got."""
    with ExitStack() as stack:
        spool = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="governor-")))
        environment = {**os.environ, "GOVERNOR_SPOOL": str(spool), "LOAD": "quiet"}

        def start(*arguments: str) -> "subprocess.Popen[bytes]":
            command = [sys.executable, "-P", "-m", "governor", *arguments]
            process = stack.enter_context(
                subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            return process

        def ask(operation: api.Operation) -> Any:
            with closing(api.Client([spool])) as client:
                reply = client.ask(api.Request(operation, everything=True))
            if reply.problems:
                raise Problem(reply.problems[0])
            return reply.result

        def stop() -> None:
            with suppress(Problem):
                ask("stop")

        stack.callback(recovery.thaw_without_daemon, spool)
        start("daemon", "-L", "0", "--grace", "0", "--config", os.devnull)
        stack.callback(stop)
        _await(lambda: ask("status"), "a daemon did not start")
        job = start("run", "/bin/sh", "-c", "while :; do :; done")

        def cpu() -> float:
            process = proc.find(job.pid)
            return process.cpu if process and process.name == "sh" else 0.0

        [listed] = _await(lambda: ask("queue"), "the job was not queued")
        ask("thaw")
        _await(cpu, "the job did not start")
        ask("freeze")
        frozen_at = cpu()
        time.sleep(STILL_S)
        if cpu() != frozen_at:
            raise Problem("the job went on while it was frozen")
        ask("thaw")
        _await(lambda: cpu() > frozen_at, "the job did not go on when it was thawed")
        return "cgroup" if listed["cgroup"] else "signal"
