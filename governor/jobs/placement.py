"""What a process's cgroups and affinity mean for it: its limits, and its group for CPU time."""

import math
import os
import re
from typing import NamedTuple

import psutil
from cachetools import TTLCache

from governor.core.job import CpuPool
from governor.linux import cgroup_limits, proc
from governor.linux.cgroup_limits import Hierarchy
from governor.priority import cpu_groups
from governor.priority.cpu_groups import Group
from governor.systemd import job_tree

KEPT_S = 2.0  # limits seldom change, and a build's jobs share them
JOB_CGROUP = r"/governor-[0-9a-f]+-\d+-\d+"  # it sets no limit


class Cgroups(NamedTuple):
    memory_pools: tuple[str, ...]  # those whose limit could bind before the machine's memory
    quota: CpuPool | None
    autogroups: bool
    tree: str | None  # the job tree that it is in, if we may lower that
    oom_counter: str  # the file that counts the OOM killer's victims here


def _outside_job(directory: str | None) -> str | None:
    return directory and re.sub(JOB_CGROUP + "$", "", directory)


class Placements:
    def __init__(self) -> None:
        self.cpu = Hierarchy(b"cpu")
        self.memory = Hierarchy(b"memory")
        self.total_memory = psutil.virtual_memory().total
        self.affinity = os.sched_getaffinity(0)
        self.own_quota = self._quota(self.cpu.directory_of(os.getpid()))
        self.cpus = min(len(self.affinity), self.own_quota[1] if self.own_quota else math.inf)
        self._known: TTLCache[bytes, Cgroups] = TTLCache(math.inf, KEPT_S)

    def cgroups(self, pid: int) -> Cgroups:
        key = re.sub(JOB_CGROUP.encode(), b"", proc.cgroups(pid))
        return self._known.get(key) or self._known.setdefault(key, self._read(pid))

    def forget(self) -> None:
        self._known.clear()

    def cpu_pool(self, pid: int, quota: CpuPool | None) -> CpuPool | None:
        """Return the process's CPUs or quota, whichever is less, if that is less than ours."""
        pools = [quota] if quota else []
        try:
            affinity = os.sched_getaffinity(pid)
        except OSError:
            affinity = self.affinity
        if len(affinity) < self.cpus:
            pools.append((",".join(map(str, sorted(affinity))), len(affinity)))
        return min(
            (pool for pool in pools if pool[1] < self.cpus), key=lambda p: p[1], default=None
        )

    def cpu_group(self, pid: int) -> Group | None:
        """Return the group that can be lowered for this process, if there is one."""
        cgroups = self.cgroups(pid)
        if not cgroups.autogroups:
            return Group(tree=cgroups.tree) if cgroups.tree else None
        return Group(session=session) if (session := proc.session(pid)) else None

    def _quota(self, directory: str | None) -> CpuPool | None:
        limited = (
            (str(each), cgroup_limits.cpu_quota(each)) for each in self.cpu.upwards(directory)
        )
        quotas = [(name, quota) for name, quota in limited if quota and name.isprintable()]
        return min(quotas, key=lambda pool: pool[1], default=None)

    def _read(self, pid: int) -> Cgroups:
        cpu = _outside_job(self.cpu.directory_of(pid))
        around = list(self.memory.upwards(_outside_job(self.memory.directory_of(pid))))
        name = "memory.oom_control" if self.memory.controller else "memory.events"
        counters = (str(each / name) for each in around if (each / name).exists())
        return Cgroups(
            memory_pools=tuple(
                str(each)
                for each in around
                if (cgroup_limits.memory_limit(each) or math.inf) < self.total_memory
                and str(each).isprintable()
            ),
            quota=self._quota(cpu),
            autogroups=cpu_groups.uses_autogroups(self.cpu, cpu),
            tree=job_tree.weighted(cpu),
            oom_counter=next(counters, "/proc/vmstat"),
        )
