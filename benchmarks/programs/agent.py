"""A stand-in for a coding agent. It runs each line of its input as a tool call, until `exit`.

Like the real ones, it takes over its terminal, and gives each call a session of its own. After a
call it runs `governor hook`, and prints the status, stderr and what it was told, as JSON.
"""

import json
import os
import subprocess
import sys
import tempfile
import termios
import time
import tty


def hook(command, status, seconds):
    event = {
        "hook_event_name": "PostToolUseFailure" if status else "PostToolUse",
        "tool_name": "Bash",
        "tool_input": {"command": command},
        "duration_ms": round(1000 * seconds),
    }
    program = os.environ.get("AGENT_HOOK", "governor hook")
    said = subprocess.run(program, shell=True, input=json.dumps(event).encode(), stdout=-1).stdout
    return said and json.loads(said)["hookSpecificOutput"]["additionalContext"]


def call(command):
    began = time.monotonic()
    with tempfile.TemporaryFile() as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": errors}
        status = subprocess.run(
            ["bash", "-c", command], start_new_session=True, **streams
        ).returncode
        seconds = time.monotonic() - began
        errors.seek(0)
        stderr = errors.read().decode(errors="replace")
    told = hook(command, status, seconds) or ""
    return {"status": status, "seconds": seconds, "stderr": stderr, "told": told}


modes = sys.stdin.isatty() and termios.tcgetattr(0)
if modes:
    tty.setcbreak(0)
print("agent is ready", flush=True)
while (line := sys.stdin.readline().strip()) not in ("", "exit"):
    print(json.dumps(call(line)), flush=True)
if modes:
    termios.tcsetattr(0, termios.TCSANOW, modes)
