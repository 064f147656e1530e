"""Whether a person is using a process through its window or its sound."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from governor.core import programs
from governor.linux import proc, sockets
from governor.linux.job_control import BUILD_TOOLS, SHELLS

# Where X11, Wayland, PipeWire and PulseAudio listen. The last is PulseAudio under WSL2.
SERVER = re.compile(rb"/(\.X11-unix/X(\d+)|wayland-\d+|pipewire-\d+|pulse/native|PulseServer)\0?$")
FORWARDED_DISPLAY = re.compile(rb"DISPLAY=[^:/]+:(\d{1,4})(\.\d+)?")  # as `ssh -X` sets it
# A compositor connects its own bar, wallpaper or Xwayland itself, by a socket that has no name.
GIVEN_DISPLAY = re.compile(rb"WAYLAND_SOCKET=(\d{1,9})")
X11_FIRST_PORT = 6000
HEADLESS = re.compile(rb"--?headless(=.*)?")
STARTERS = (*SHELLS, *programs.OWN)  # of commands
MAX_ARGUMENTS = 2**14  # bytes


def is_on_desktop(process: proc.Process, ancestors: Iterable[proc.Process]) -> bool:
    """Whether a process, or a program that it helps, is connected to the display or sound server.

    This reads each one's descriptors, so ask only about a process that is about to be acted on.
    """
    family = list(_with_those_it_helps(process, ancestors))
    # A headless browser may still connect to the sound server.
    return any(_is_connected(each.pid) for each in family) and not any(
        HEADLESS.fullmatch(word)
        for each in family
        for argument in proc.arguments(each.pid, MAX_ARGUMENTS)
        for word in argument.split()  # Chromium joins its arguments into one
    )


def _with_those_it_helps(
    process: proc.Process, ancestors: Iterable[proc.Process]
) -> Iterator[proc.Process]:
    """Yield a process and its ancestors, up to where it is a command rather than a helper.

    A command is a step of a build, or runs below a shell, or in a terminal that its parent opened.
    """
    yield process
    for parent in ancestors:
        is_build = process.name in BUILD_TOOLS or programs.is_build_step(process.name)
        if is_build or process.name in STARTERS or process.terminal not in (0, parent.terminal):
            return
        yield (process := parent)


def _is_connected(pid: int) -> bool:
    inodes = sockets.of(pid)
    return bool(inodes) and (
        any(map(_is_server, sockets.unix_addresses(pid, inodes)))
        or any(_names_a_display(variable, pid, inodes) for variable in proc.environment(pid))
    )


def _is_server(address: bytes) -> bool:
    found = SERVER.search(address)
    return bool(found and not (found[2] and _is_virtual(int(found[2]))))


def _is_virtual(display: int) -> bool:
    """Whether an X display is Xvfb's, which tests use and nobody sees."""
    with suppress(OSError, ValueError):
        # Anyone may have put anything there.
        lock = os.open(f"/tmp/.X{display}-lock", os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            return proc.short_name(int(os.read(lock, 16))) == b"Xvfb"
        finally:
            os.close(lock)
    return False


def _names_a_display(variable: bytes, pid: int, inodes: set[int]) -> bool:
    """Whether a variable says that one of a process's sockets leads to a display."""
    if found := GIVEN_DISPLAY.fullmatch(variable):
        return proc.link(pid, f"fd/{int(found[1])}").startswith("socket:")
    if found := FORWARDED_DISPLAY.fullmatch(variable):
        port = b":%04X" % (X11_FIRST_PORT + int(found[1]))
        rows = sockets.rows(pid, "tcp", "tcp6")
        return any(row[2].endswith(port) and int(row[9]) in inodes for row in rows)
    return False
