"""Finding, joining and removing cgroups."""

import errno
import os
import time
from pathlib import Path

EXIT_S = 60.0


def cgroup_of(pid: int, controller: str = "") -> Path | None:
    """The directory of a process's cgroup v2 or, if one is named, under a v1 controller."""
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            return _directory(Path(path), controller)
    return None


def _directory(path: Path, controller: str) -> Path | None:
    for mount in Path("/proc/self/mountinfo").read_text().splitlines():
        root, point = mount.split()[3:5]
        if controller:
            matches = " - cgroup " in mount and controller in mount.split()[-1].split(",")
        else:
            matches = " - cgroup2 " in mount
        if matches and path.is_relative_to(root):
            return point / path.relative_to(root)
    return None


def join(cgroup: Path) -> None:
    (cgroup / "cgroup.procs").write_text(str(os.getpid()))


def remove(top: Path) -> None:
    """A killed process keeps its cgroup busy until its last thread has ended, listed or not."""
    deadline = time.monotonic() + EXIT_S
    for directory, _, _ in os.walk(top, topdown=False):
        while os.path.exists(directory):
            try:
                os.rmdir(directory)
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
