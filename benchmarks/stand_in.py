"""Driving the stand-in for a coding agent, `programs/agent.py`."""

import json
import shutil
import subprocess
import sys

from benchmarks import workload
from benchmarks.product import BESIDE_PYTHON
from benchmarks.sandbox import Command, Sandbox


class Agent:
    def __init__(self, box: Sandbox, folder: str, *inside: Command) -> None:
        """Start it in a directory of the sandbox. It has a hook only `inside` a governed shell."""
        self.directory = box.path / folder
        self.directory.mkdir(exist_ok=True)
        program = shutil.copy(workload.PROGRAMS / "agent.py", box.path / "claude")
        hook = {"AGENT_HOOK": f"{BESIDE_PYTHON} hook" if inside else "true"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = box.spawn(
            *inside, sys.executable, program, cwd=self.directory, env=box.env | hook, **pipes
        )
        if not self.process.stdout.readline():
            raise box.failure("the agent did not start")

    def call(self, command: str) -> dict:
        self.process.stdin.write(f"{command}\n".encode())
        return json.loads(self.process.stdout.readline())

    def leave(self) -> None:
        self.process.communicate(b"exit\n")
