"""Starting governor's own helper processes."""

import os
import shlex
import subprocess
import sys
from contextlib import suppress
from typing import Any

# `pkill -f` finds neither Python nor governor in this.
UNDERSTUDY = b'trap "" HUP INT TERM; read line <&2; eval "$PART" 2>/dev/null'

Helper = subprocess.Popen[bytes]


def python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-EP", "-m", module, *map(str, arguments)]


def start(command: list[Any], **options: Any) -> Helper:
    """By default it has nothing of ours: no streams, no directory and no terminal."""
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    options = {**streams, "cwd": "/", "start_new_session": True, **options}
    return subprocess.Popen(command, **options)


def becoming(command: list[str]) -> str:
    return f"exec {shlex.join(command)}"


class Understudy:
    """A small `sh` that runs a script once this process has ended, even by SIGKILL."""

    def __init__(self, script: str, **options: Any) -> None:
        self.pid = 0  # while there is none, as when the machine is out of processes or memory
        reader, self.lifeline = os.pipe()  # the shell's `read` returns when our end is closed
        environment = options.pop("env", os.environ) | {"PART": script}
        with open(reader) as stream, suppress(OSError):
            options |= {"stderr": stream, "env": environment, "start_new_session": False}
            self.shell = start([b"/bin/sh", b"-c", UNDERSTUDY], **options)
            self.pid = self.shell.pid

    def close(self) -> None:
        if self.pid:
            with self.shell:
                self.shell.kill()
        os.close(self.lifeline)
