"""The cgroup limits that bind a process. A batch job keeps those of its submission."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from governor.linux import cgroup_limits
from governor.linux.cgroup_limits import Hierarchy
from governor.shim.login import SLICE

READERS = {"memory": cgroup_limits.memory_limit, "cpu": cgroup_limits.cpu_quota}
UNLIMITED = 2**62  # cgroup v1 shows no limit as a number above this


class Limit(NamedTuple):
    controller: str
    cgroup: bytes
    amount: float

    def __str__(self) -> str:
        return f"the {self.controller} limit of {self.cgroup.decode(errors='backslashreplace')}"


def _enclosing(pid: int) -> list[Limit]:
    """List the cgroups around a process, with or without a limit."""
    found = []
    for controller, read in READERS.items():
        hierarchy = Hierarchy(controller.encode())
        for each in hierarchy.upwards(hierarchy.directory_of(pid)):
            if SLICE not in each.parts:  # its limit is the daemon's, and binds every job anyway
                found.append(Limit(controller, os.fsencode(each), read(each) or UNLIMITED))
    return found


def of(pid: int) -> list[Limit]:
    return [limit for limit in _enclosing(pid) if limit.amount < UNLIMITED]


def escaped_by(pid: int, limits: Iterable[Limit]) -> Limit | None:
    """Return a limit that does not bind this process, through its cgroup or one as strict."""
    around = _enclosing(pid) if limits else []
    for limit in limits:
        same_kind = [each for each in around if each.controller == limit.controller]
        if not any(
            each.cgroup == limit.cgroup or each.amount <= limit.amount for each in same_kind
        ):
            return limit
    return None
