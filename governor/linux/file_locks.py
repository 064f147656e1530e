"""Who holds a file lock that somebody is waiting for."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

import psutil

from governor.linux import proc
from governor.shim import files

# The inode alone: on btrfs and overlayfs the device differs from the one that stat gives.
FILE = rb" [0-9a-f]+:[0-9a-f]+:(\d+) "
WAITING = re.compile(rb"lock_inode_wait|lock_file_wait|fcntl_setlk")


def contended() -> set[bytes]:
    """Return the files whose lock something waits for. This can take tens of milliseconds."""
    found = set(re.findall(rb"-> .*?" + FILE, files.read(b"/proc/locks")))
    if not proc.is_in_first_pid_namespace():
        # There /proc/locks hides a lock, with its waiters, once the process that took it has gone.
        for pid in psutil.pids():
            if WAITING.search(files.read(f"/proc/{pid}/wchan")):
                found.update(_open_files(pid))
    return found


def _open_files(pid: int) -> Iterator[bytes]:
    for name in proc.entries(f"/proc/{pid}/fd"):
        with suppress(OSError):
            yield b"%d" % os.stat(f"/proc/{pid}/fd/{name}").st_ino


def held(pid: int, among: set[bytes]) -> set[bytes]:
    # The pid in /proc/locks will not do: it is missing for an OFD lock, and for a shell's
    # `flock 9` it is that of a process long gone.
    directory = f"/proc/{pid}/fdinfo"
    texts = (files.read(f"{directory}/{name}") for name in proc.entries(directory))
    return {file for text in texts for file in re.findall(rb"\nlock:.*?" + FILE, text)} & among
