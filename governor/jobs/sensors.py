"""Measuring the machine and the running jobs."""

import math
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import psutil

from governor.core.job import CpuPool, Job, State
from governor.core.settings import Settings
from governor.core.workspace import Workspace, is_user
from governor.jobs.job_processes import JobProcesses
from governor.jobs.job_usage import JobUsage
from governor.jobs.placement import Placements
from governor.linux import cgroup_limits, pressure
from governor.memory import headroom
from governor.policy.model import MACHINE, Headroom, Sample, Usage
from governor.shim import files
from governor.workspaces.commands import Commands

RATE_WINDOW_S = 0.1  # CPU times come in ticks of 10 ms
PRESSURE_WINDOW_S = 0.5
STALE_S = 3.0  # a rate over a longer time than this says little about now

T = TypeVar("T")


class Rate:
    """How fast a counter grows."""

    def __init__(self, window: float) -> None:
        self.window = window
        self.read_at = -math.inf
        self.total = 0.0
        self.value = 0.0

    def is_due(self, now: float) -> bool:
        return now - self.read_at >= self.window

    def update(self, total: float, now: float, otherwise: float = 0.0) -> None:
        elapsed = now - self.read_at
        self.value = (total - self.total) / elapsed if elapsed < STALE_S else otherwise
        self.total, self.read_at = total, now


class Pressure(Rate):
    def __init__(self, path: Path, kind: bytes) -> None:
        super().__init__(PRESSURE_WINDOW_S)
        self.path, self.kind = str(path), kind

    def read(self, now: float) -> float:
        if self.is_due(now) and (stall := pressure.read(self.path, self.kind)):
            # The kernel's average lags by seconds, so it only serves for the first reading.
            self.update(stall.seconds, now, otherwise=stall.share)
        return self.value


class Cpus:
    """The CPUs that we may use, and how much of the machine's other work is on those."""

    def __init__(self, affinity: set[int], quota: CpuPool | None) -> None:
        # LXC shows a container only its own CPUs as online, but the host's as present.
        ranges = re.findall(rb"(\d+)-?(\d*)", files.read("/sys/devices/system/cpu/present"))
        present = sum(int(last or first) - int(first) + 1 for first, last in ranges)
        self.on_host = max(os.cpu_count() or 1, present)
        self.affinity = affinity
        self.quota = quota[1] if quota else math.inf
        self.quota_directory = Path(quota[0]) if quota else None
        self.on_our_cpus = Rate(RATE_WINDOW_S)
        self.in_our_quota = Rate(RATE_WINDOW_S)

    def competing(self, runnable: float, jobs_cpu: float, now: float) -> float:
        """Return how many of the host's runnable threads compete for our CPUs.

        The kernel gives only their total, so the CPU time that is used has to show where they run.
        """

        def threads(rate: Rate) -> int:
            return math.ceil(rate.value - 0.25)  # one that shares a CPU still wants all of it

        if len(self.affinity) < self.on_host:
            if self.on_our_cpus.is_due(now):
                times = psutil.cpu_times(percpu=True)
                if len(times) > len(self.affinity):  # else these are ours, perhaps renumbered
                    times = [each for cpu, each in enumerate(times) if cpu in self.affinity]
                busy = sum(t.user + t.nice + t.system for t in times)
                self.on_our_cpus.update(busy - jobs_cpu, now)
            runnable = min(runnable, threads(self.on_our_cpus))
        if self.quota_directory and self.quota < len(self.affinity):
            if self.in_our_quota.is_due(now):
                self.in_our_quota.update(
                    (cgroup_limits.cpu_used(self.quota_directory) or 0) - jobs_cpu, now
                )
            beyond_spare_cpus = runnable - (len(self.affinity) - self.quota)
            runnable = max(beyond_spare_cpus, min(runnable, threads(self.in_our_quota)))
        return max(runnable, 0)


def missing(root: Path = Path("/proc")) -> dict[str, str]:
    """Say what this machine cannot tell us, by the boot option that would turn it on."""
    notes, hierarchy = {}, cgroup_limits.Hierarchy(b"memory")
    if not pressure.read(f"{root}/pressure/memory", b"some"):
        notes["psi=1"] = "no PSI, so memory and I/O pressure are not measured"
    top = os.fsdecode(hierarchy.mount[0]) if hierarchy.mount else ""
    if not hierarchy.controller and b"memory" not in files.read(f"{top}/cgroup.controllers"):
        note = "no memory controller, so only the machine's free memory counts"
        notes["cgroup_enable=memory"] = note
    return notes


def _leave(members: dict[T, set[Job]], groups: Iterable[T], job: Job) -> None:
    for group in groups:
        members[group].remove(job)
        if not members[group]:
            del members[group]


class Sensors:
    def __init__(
        self,
        processes: JobProcesses,
        placements: Placements,
        commands: Commands,
        root: Path = Path("/proc"),
    ) -> None:
        self.root = root
        self.cpus = placements.cpus
        self.jobs = JobUsage(processes, placements, commands)
        self.our_cpus = Cpus(placements.affinity, placements.own_quota)
        self.memory_pressure = Pressure(root / "pressure/memory", b"some")
        self.io_pressure = Pressure(root / "pressure/io", b"full")
        self.pools: dict[str, set[Job]] = {}  # the jobs in each cgroup that has a limit
        self.workspaces: dict[Workspace, set[Job]] = {}
        self.places: set[Job] = set()  # the tickets that run
        self.background = 0  # runnable threads of low priority, from the last survey
        self.had_swap_at = -math.inf
        self.settings = Settings()

    def track(self, job: Job, running: bool, now: float) -> None:
        if job.is_ticket:
            (self.places.add if job.state is State.RUNNING else self.places.discard)(job)
        else:
            self.jobs.set_running(job, running, now)
        for pool in job.pools:
            self.pools.setdefault(pool, set()).add(job)
        for workspace in job.workspaces:
            self.workspaces.setdefault(workspace, set()).add(job)

    def forget(self, job: Job) -> None:
        self.places.discard(job)
        _leave(self.pools, job.pools, job)
        _leave(self.workspaces, job.workspaces, job)

    def knows_every_pool(self, sample: Sample) -> bool:
        budgets = (each.id for each in self.workspaces if each.budget.memory)
        return sample.free.keys() >= {*self.pools, *budgets}

    def _own_limits(self, memory: headroom.Figures, budgets: Iterable[Workspace]) -> list[Headroom]:
        limits = {each.id: each.budget.memory for each in budgets if each.budget.memory}
        if self.settings.memory_limit:
            limits[MACHINE] = self.settings.memory_limit.of(memory.total)
        held = self.jobs.held() if limits else {}
        return [headroom.of_limit(pool, size, held.get(pool, 0)) for pool, size in limits.items()]

    def room_for(self, pid: int, workspaces: Iterable[Workspace]) -> int:
        """Return the bytes that a process can take before it swaps, or meets a limit."""
        pools = self.jobs.placements.cgroups(pid).memory_pools
        memory = headroom.read(self.root)
        free = [each.free for each in map(cgroup_limits.memory, pools) if each]
        free += [each.left for each in self._own_limits(memory, workspaces)]
        return min([memory.available, *free])

    def _measure_memory(self, sample: Sample) -> None:
        memory = headroom.read(self.root)
        sample.total_memory, sample.available_memory = memory.total, memory.available
        sample.free_swap = memory.swap
        sample.reserve = self.settings.memory_reserve.of(memory.total)
        sample.free[MACHINE] = memory.available - sample.reserve
        if memory.swap >= headroom.LEAST_SWAP:
            self.had_swap_at = sample.now
        if self.settings.policy == "adaptive":  # `classic` keeps only to limits that are set
            stalls = sample.memory_pressure, sample.now - self.had_swap_at
            sample.headroom.append(headroom.of_machine(memory, self.root, *stalls))
        for limit in self._own_limits(memory, self.workspaces):
            sample.headroom.append(limit)
            if limit.is_budget:
                sample.free[limit.pool] = limit.left
            elif limit.left < sample.free[MACHINE]:
                sample.free[MACHINE], sample.reserve = limit.left, limit.margin
        for pool in self.pools:
            if inside := cgroup_limits.memory(pool):
                sample.free[pool] = inside.free
                room = headroom.of_cgroup(pool, inside, memory.swap)
                if room and self.settings.policy == "adaptive":
                    sample.headroom.append(room)

    def sample(self, now: float, ours: int = 1) -> Sample:
        """Measure. `ours` is how many runnable threads are known to be the governor's own."""
        began = time.thread_time()
        loadavg = files.read(f"{self.root}/loadavg").split()
        memory_pressure = self.memory_pressure.read(now)
        usage = self.jobs.read(now, memory_pressure)
        for job in self.places:  # there is nothing to read, so each is taken to keep a CPU busy
            usage[job] = Usage(1, job.time_in(State.RUNNING, now), cpu_pool=job.cpu_pool)
        known = ours + self.background + sum(reading.runnable for reading in usage.values())
        others = max(int(loadavg[3].partition(b"/")[0]) - known, 0)
        sample = Sample(
            now=now,
            load_average=float(loadavg[0]),
            others=self.our_cpus.competing(others, self.jobs.total_cpu, now),
            usage=usage,
            memory_pressure=memory_pressure,
            io_pressure=self.io_pressure.read(now),
        )
        pools = {*self.jobs.commands.total, *(each.id for each in self.workspaces)}
        sample.is_shared = sum(map(is_user, pools)) > 1
        self._measure_memory(sample)
        sample.cost = time.thread_time() - began
        return sample
