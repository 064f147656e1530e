"""Who holds a file lock that somebody is waiting for."""

import re

from governor import cgroup, proc

FILE = rb" ([0-9a-f]+:[0-9a-f]+:\d+) "  # major:minor:inode


def contended() -> set[bytes]:
    """The files with a blocked waiter. The read can take tens of milliseconds."""
    return set(re.findall(rb"-> .*?" + FILE, cgroup.read(b"/proc/locks")))


def held(pid: int, among: set[bytes]) -> set[bytes]:
    # The pid in /proc/locks will not do: it is missing for an OFD lock, and for a shell's
    # `flock 9` it is that of a process long gone.
    folder = f"/proc/{pid}/fdinfo"
    texts = (proc.read(f"{folder}/{name}") for name in proc.entries(folder))
    return {file for text in texts for file in re.findall(rb"\nlock:.*?" + FILE, text)} & among
