"""Measuring the machine and the running jobs."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from governor.core.job import Job
from governor.core.policy.model import MACHINE, Sample, Usage
from governor.core.values import Reserve
from governor.kernel import cgroup_limits, job_cgroups, proc, terminal
from governor.kernel.job_processes import JobProcesses
from governor.shim import files

RATE_WINDOW_S = 0.1  # CPU times come in ticks of 10 ms
PRESSURE_WINDOW_S = 0.5
STALE_S = 3.0  # a rate over a longer time than this says little about now
LIMITS_KEPT_S = 2.0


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
        self.path = str(path)
        self.line = re.compile(kind + rb" avg10=([\d.]+) .* total=(\d+)")

    def reading(self) -> re.Match[bytes] | None:
        try:
            return self.line.search(files.read(self.path))
        except OSError:  # EOPNOTSUPP: PSI is built in, but was not turned on at boot
            return None

    def read(self, now: float) -> float:
        if self.is_due(now) and (found := self.reading()):
            # avg10 lags by seconds, so it only serves for the first reading.
            self.update(int(found[2]) / 1e6, now, otherwise=float(found[1]) / 100)
        return self.value


class Cpus:
    """The CPUs that we may use, and how much of the machine's other work is on those."""

    def __init__(self) -> None:
        self.on_host = os.cpu_count() or 1
        self.affinity = os.sched_getaffinity(0)
        hierarchy = cgroup_limits.Hierarchy(b"cpu")
        directories = hierarchy.upwards(hierarchy.directory_of(os.getpid()))
        quotas = [
            (quota, directory)
            for directory in directories
            if (quota := cgroup_limits.cpu_quota(directory))
        ]
        self.quota = min(quotas)[0] if quotas else math.inf
        self.quota_directory = min(quotas)[1] if quotas else None
        self.usable: float = min(len(self.affinity), self.quota)
        self.on_our_cpus = Rate(RATE_WINDOW_S)
        self.in_our_quota = Rate(RATE_WINDOW_S)

    def competing(self, runnable: float, jobs_cpu: float, now: float) -> float:
        """The kernel counts runnable threads for the whole host, so CPU time has to place them."""

        def threads(rate: Rate) -> int:
            return math.ceil(rate.value - 0.25)  # one that shares a CPU still wants all of it

        if len(self.affinity) < self.on_host:
            if self.on_our_cpus.is_due(now):
                times = (t for n, t in enumerate(psutil.cpu_times(True)) if n in self.affinity)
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


def _cpu_seconds(job: Job, processes: list[proc.Process]) -> float:
    if job.cgroup:
        return job_cgroups.cpu_seconds(job.cgroup) or job.cpu
    return max(job.cpu, sum(process.cpu for process in processes))


class Sensors:
    def __init__(self, processes: JobProcesses, root: Path = Path("/proc")) -> None:
        self.processes = processes
        self.root = root
        self.cpus = Cpus()
        self.memory_pressure = Pressure(root / "pressure/memory", b"some")
        self.io_pressure = Pressure(root / "pressure/io", b"full")
        self.memory_cgroups = cgroup_limits.Hierarchy(b"memory")
        self.total_memory = self._meminfo(b"MemTotal")
        self.pools: dict[str, set[Job]] = {}
        self.known_pools: dict[str, tuple[str, ...]] = {}
        self.pools_read_at = -math.inf
        self.asleep: dict[Job, Usage] = {}
        self.jobs_cpu = 0.0
        self.absent: list[Job] = []  # from their own cgroups, at the last sample

    def _meminfo(self, name: bytes) -> int:
        return (
            int(files.read(f"{self.root}/meminfo").partition(name + b":")[2].split(None, 1)[0])
            * 1024
        )

    def missing(self) -> list[str]:
        """What this machine cannot tell us."""
        notes = []
        if not self.memory_pressure.reading():
            notes.append("no PSI, so memory and I/O pressure are not measured")
        hierarchy = self.memory_cgroups
        top = os.fsdecode(hierarchy.mount[0]) if hierarchy.mount else ""
        if not hierarchy.controller and b"memory" not in files.read(f"{top}/cgroup.controllers"):
            notes.append("no memory controller, so only the machine's free memory counts")
        return notes

    def pools_of(self, pid: int, now: float) -> tuple[str, ...]:
        """The cgroups around a process whose memory limit could bind before the machine's."""
        if now - self.pools_read_at > LIMITS_KEPT_S:
            self.known_pools, self.pools_read_at = {}, now
        directory = self.memory_cgroups.directory_of(pid) or ""
        parent, _, name = directory.rpartition("/")
        if name.startswith("governor-"):  # a job's own cgroup sets no limit
            directory = parent
        if directory not in self.known_pools:
            self.known_pools[directory] = tuple(
                str(path)
                for path in self.memory_cgroups.upwards(directory)
                if (cgroup_limits.memory_limit(path) or math.inf) < self.total_memory
                and str(path).isprintable()
            )
        return self.known_pools[directory]

    def track(self, job: Job) -> None:
        for pool in job.pools:
            self.pools.setdefault(pool, set()).add(job)

    def forget(self, job: Job) -> None:
        for pool in job.pools:
            self.pools[pool].remove(job)
            if not self.pools[pool]:
                del self.pools[pool]
        self.asleep.pop(job, None)
        if job.cgroup:
            self._count_cpu(job, _cpu_seconds(job, []))

    def _count_cpu(self, job: Job, seconds: float) -> None:
        self.jobs_cpu += seconds - job.cpu
        job.cpu = seconds

    def _usage(self, job: Job) -> Usage:
        if job.cgroup and job in self.asleep and _cpu_seconds(job, []) == job.cpu:
            return self.asleep[job]  # it has not run since, so nothing about it has changed
        processes = self.processes.of(job)
        if all(process.pid != job.pid for process in processes):
            self.absent.append(job)
        states = "".join(map(proc.thread_states, processes))
        self._count_cpu(job, _cpu_seconds(job, processes))
        usage = Usage(
            runnable=states.count("R"),
            cpu=job.cpu,
            memory=sum(process.memory for process in processes),
            in_io="D" in states,
            typed_at=any(terminal.is_typed_at(p) for p in processes if p.pid == job.pid),
        )
        if job.launched:
            job.peak_memory = max(job.peak_memory, usage.memory)
        if usage.runnable or usage.in_io:
            self.asleep.pop(job, None)
        else:
            self.asleep[job] = usage
        return usage

    def sample(self, running: Iterable[Job], reserve: Reserve, now: float, ours: int = 1) -> Sample:
        """`ours` is how many runnable threads are known to be the governor's own."""
        loadavg = files.read(f"{self.root}/loadavg").split()
        runnable = max(0, int(loadavg[3].partition(b"/")[0]) - ours)
        self.absent = []
        usage = {job.pid: self._usage(job) for job in running}
        governed = sum(reading.runnable for reading in usage.values())
        free = {MACHINE: self._meminfo(b"MemAvailable") - reserve.of(self.total_memory)}
        for pool in self.pools:
            if (size := cgroup_limits.memory_free(pool)) is not None:
                free[pool] = size
        return Sample(
            now=now,
            load_average=float(loadavg[0]),
            others=self.cpus.competing(max(0, runnable - governed), self.jobs_cpu, now),
            usage=usage,
            free=free,
            memory_pressure=self.memory_pressure.read(now),
            io_pressure=self.io_pressure.read(now),
        )
