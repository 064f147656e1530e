"""The name under which a running process is shown, and which rules match."""

import os
import re
from contextlib import suppress

from governor.core import programs
from governor.linux import proc
from governor.shim import protocol

# Where a script has a name that says nothing, such as `cli.js`.
PACKAGE = re.compile(r".*/node_modules/(?:@[^/]+/)?([^/.][^/]*)/.*|.*/([^/]+)/__main__\.py")


def _arguments(pid: int) -> list[bytes]:
    """Return a process's arguments. npm and Chromium write one long title over theirs."""
    argv = proc.arguments(pid, protocol.MAX_MESSAGE)
    if any(argv[1:]):
        return argv
    title = argv[0]
    if not title.startswith(b"/"):
        return [word.strip(b"()") for word in title.split()]  # as in `node (vitest 1)`
    path, dash, options = title.partition(b" -")  # a path may have spaces too
    with suppress(OSError):
        program = os.readlink(b"/proc/%d/exe" % pid)
        if path == b"/proc/self/exe":
            path = program
        elif (title + b" ").startswith(program + b" "):
            return [program, *title.removeprefix(program).split()]
    return [path, *(dash + options).split()]


def title(argv: list[bytes]) -> str:
    """Return the name to show for a program. A package's script is called after the package."""
    name, found = programs.name_of(argv), PACKAGE.fullmatch(programs.path_of(argv))
    return (found[1] or found[2]) if found and "." in name else name


def named_argv(process: proc.Process) -> list[bytes]:
    """Return a process's arguments, beginning with the most useful name for it."""
    argv = _arguments(process.pid)
    if not any(argv[:1]):
        return [os.fsencode(process.name)]
    if script := programs.script_argv(argv):
        return script
    # A worker, such as `python -c ...`, is named after the script that started it.
    parent = proc.arguments(process.parent, protocol.MAX_MESSAGE)
    script = programs.script_argv(parent) if programs.is_same_interpreter(argv, parent) else None
    if script and programs.name_of(script) not in programs.OWN:
        return [script[0], *argv[1:]]
    return argv
