"""Lowering and restoring the group among which the kernel divides CPU time.

That is a Unix session (an autogroup) or, where systemd has turned the `cpu` controller on, a scope.
No process is moved, so its limits and its lifetime stay as they are.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from governor.kernel import job_cgroups, systemd
from governor.kernel.cgroup_limits import Hierarchy
from governor.shim import files

NORMAL_NICE, LOW_NICE = b"0", b"19"
NORMAL_WEIGHT, LOW_WEIGHT = b"100", b"1"
RETRY_S = 0.1  # without CAP_SYS_ADMIN, the whole machine may change ten autogroups a second


class Group(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of the two is set."""

    session: int = 0
    scope: str = ""  # the directory of its cgroup

    @property
    def mechanism(self) -> str:
        return "cgroup" if self.scope else "autogroup"

    def pids(self) -> Iterator[int]:
        if self.scope:
            yield from job_cgroups.pids_in(self.scope)
            return
        for pid in _leader_first(self.session):
            with suppress(OSError):
                if os.getsid(pid) == self.session:
                    yield pid


def _leader_first(session: int) -> Iterator[int]:
    yield session
    yield from (pid for pid in psutil.pids() if pid != session)


def uses_autogroups(hierarchy: Hierarchy, directory: str | None) -> bool:
    """They apply only outside every cgroup that has the `cpu` controller."""
    if files.read("/proc/sys/kernel/sched_autogroup_enabled") != b"1\n":
        return False
    if hierarchy.controller:  # on v1 only the real root has this file
        return os.path.exists(f"{directory}/release_agent")
    return not any((each / "cpu.weight").exists() for each in hierarchy.upwards(directory))


def may_lower_scope(directory: str) -> bool:
    if not directory.endswith(".scope"):
        return False
    has_weight = os.path.exists(f"{directory}/cpu.weight")
    return os.access(f"{directory}/cpu.weight", os.W_OK) or (not has_weight and _is_ours(directory))


def _is_ours(directory: str) -> bool:
    return f"/user@{os.geteuid()}.service/" in directory


def prepare(group: Group) -> None:
    """Have our own systemd manager give a scope its `cpu` controller. This call blocks."""
    if group.scope and _is_ours(group.scope) and not os.path.exists(f"{group.scope}/cpu.weight"):
        systemd.set_user_property(Path(group.scope).name, f"CPUWeight={NORMAL_WEIGHT.decode()}")


def _settings(group: Group) -> Iterator[str]:
    """Yield the files that hold the group's priority. Any of a session's processes will do."""
    if group.scope:
        yield f"{group.scope}/cpu.weight"
    else:
        yield from (f"/proc/{pid}/autogroup" for pid in group.pids())


def _change(group: Group, old: bytes, new: bytes) -> bool:
    """Change a priority, unless someone has chosen another. Raises BlockingIOError if too soon."""
    for path in _settings(group):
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
    return next(filter(None, values), None) == [NORMAL_WEIGHT if group.scope else NORMAL_NICE]


def lower(group: Group) -> bool:
    if group.scope:
        return _change(group, NORMAL_WEIGHT, LOW_WEIGHT)
    return _change(group, NORMAL_NICE, LOW_NICE)


def restore(group: Group) -> None:
    if group.scope:
        _change(group, LOW_WEIGHT, NORMAL_WEIGHT)
    else:
        _change(group, LOW_NICE, NORMAL_NICE)
