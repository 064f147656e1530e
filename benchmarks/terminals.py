"""Terminals: Unix sessions that are opened before the clock starts, and then run one command."""

import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks import autogroup, workload
from benchmarks.sandbox import Command, Sandbox

Process = subprocess.Popen[bytes]


def open_terminal(
    box: Sandbox,
    directory: Path,
    command: Sequence[Command],
    lowered: bool = False,
    inside: Sequence[Command] = (),
) -> Process:
    """Starts a shell that becomes `command` after `press_enter`."""
    shell = ("sh", "-c", 'echo; read _ && exec "$@" </dev/null >&2', "sh")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    terminal = box.spawn(*inside, *shell, *command, cwd=directory, **pipes)
    with terminal.stdout as prompt:
        prompt.readline()
    if lowered:
        autogroup.lower(box, terminal.pid)
    return terminal


def press_enter(terminal: Process) -> None:
    with terminal.stdin as keyboard:
        keyboard.write(b"\n")


def run_together(terminals: Sequence[Process], timeout_s: float) -> float | None:
    """Presses Enter in each. Returns the seconds until all have ended, or None if time ran out."""
    with ExitStack() as cleanup:
        began = time.monotonic()
        for terminal in terminals:
            press_enter(terminal)
        for terminal in terminals:
            pidfd = os.pidfd_open(terminal.pid)  # `wait` with a timeout would poll, 50 ms apart
            cleanup.callback(os.close, pidfd)
            if not select.select([pidfd], [], [], max(0, began + timeout_s - time.monotonic()))[0]:
                return None
            terminal.wait()
        return time.monotonic() - began


def start_jobs(
    box: Sandbox, count: int, *command: Command, one_group: bool = False, pause_s: float = 0
) -> Process:
    """Starts a command many times in one new terminal, as `programs/job_control.py` describes."""
    program = workload.PROGRAMS / "job_control.py"
    settings = str(count), "shared" if one_group else "separate", str(pause_s)
    return box.spawn(sys.executable, "-IS", program, *settings, *command)
