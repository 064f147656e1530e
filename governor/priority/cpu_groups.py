"""Lowering and restoring the group among which the kernel divides CPU time.

That is the job tree where systemd has turned the `cpu` controller on, and else a Unix session (an
autogroup).
"""

import errno
import os
from collections.abc import Iterator

import msgspec
import psutil

from governor.linux import proc
from governor.linux.cgroup_limits import Hierarchy
from governor.shim import files

NORMAL_NICE, LOW_NICE = b"0", b"19"
NORMAL_WEIGHT, LOW_WEIGHT = b"100", b"1"
RETRY_S = 0.1  # without CAP_SYS_ADMIN, the whole machine may change ten autogroups a second


class Group(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of the two is set."""

    session: int = 0
    tree: str = msgspec.field(default="", name="scope")  # the directory that has its weight

    @property
    def mechanism(self) -> str:
        return "cgroup" if self.tree else "autogroup"

    def pids(self) -> Iterator[int]:
        """Yield the processes of a session."""
        return (pid for pid in _leader_first(self.session) if proc.session(pid) == self.session)


def _leader_first(session: int) -> Iterator[int]:
    yield session
    yield from (pid for pid in psutil.pids() if pid != session)


def uses_autogroups(hierarchy: Hierarchy, directory: str | None) -> bool:
    """Whether autogroups apply, which they do only outside every cgroup with `cpu` turned on."""
    if files.read("/proc/sys/kernel/sched_autogroup_enabled") != b"1\n":
        return False
    if hierarchy.controller:  # on v1 only the real root has this file
        return os.path.exists(f"{directory}/release_agent")
    return not any((each / "cpu.weight").exists() for each in hierarchy.upwards(directory))


def _settings(group: Group, name: str = "cpu.weight") -> Iterator[str]:
    """Yield the files that hold the group's priority. Any of a session's processes will do."""
    if group.tree:
        yield f"{group.tree}/{name}"
    else:
        yield from (f"/proc/{pid}/autogroup" for pid in group.pids())


def _change(group: Group, old: bytes, new: bytes, name: str = "cpu.weight") -> bool:
    """Change a priority, unless someone has chosen another. Raises BlockingIOError if too soon."""
    for path in _settings(group, name):
        if words := files.read(path).split():
            if words[-1] != old:
                return False
            try:
                files.write(path, new)
            except OSError as error:
                if error.errno == errno.EAGAIN:
                    raise
            else:
                return True
    return False


def is_normal(group: Group) -> bool:
    values = (files.read(path).split()[-1:] for path in _settings(group))
    return next(filter(None, values), None) == [NORMAL_WEIGHT if group.tree else NORMAL_NICE]


def lower(group: Group) -> bool:
    if group.tree:
        # At the lowest weight a job still finishes its time slice when the editor wakes. An idle
        # group, from Linux 5.15, gives up the CPU at once. Its weight reads as the lowest, or 0.
        return _change(group, b"0", b"1", "cpu.idle") or _change(group, NORMAL_WEIGHT, LOW_WEIGHT)
    return _change(group, NORMAL_NICE, LOW_NICE)


def restore(group: Group) -> bool:
    """Returns True, or raises BlockingIOError."""
    if group.tree:
        _change(group, b"1", b"0", "cpu.idle")  # this also gives it the normal weight
        _change(group, LOW_WEIGHT, NORMAL_WEIGHT)
    else:
        _change(group, LOW_NICE, NORMAL_NICE)
    return True
