"""Who holds a file lock that somebody is waiting for."""

import re

from governor.kernel import proc
from governor.shim import files

FILE = rb" ([0-9a-f]+:[0-9a-f]+:\d+) "  # major:minor:inode


def contended() -> set[bytes]:
    """Return the files whose lock something waits for. This can take tens of milliseconds."""
    return set(re.findall(rb"-> .*?" + FILE, files.read(b"/proc/locks")))


def held(pid: int, among: set[bytes]) -> set[bytes]:
    # The pid in /proc/locks will not do: it is missing for an OFD lock, and for a shell's
    # `flock 9` it is that of a process long gone.
    directory = f"/proc/{pid}/fdinfo"
    texts = (files.read(f"{directory}/{name}") for name in proc.entries(directory))
    return {file for text in texts for file in re.findall(rb"\nlock:.*?" + FILE, text)} & among
