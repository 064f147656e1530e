"""Metrics, in a file for node_exporter's textfile collector."""

import asyncio
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from governor.core.job import Job, State
from governor.core.settings import Settings
from governor.jobs.background_file import BackgroundFile
from governor.jobs.registry import Observer
from governor.jobs.spool import replace
from governor.linux import users
from governor.report import history
from governor.report.usage import Usage

WRITE_AFTER_S = 2.0
GAUGES = {
    "load": ("load", "The load as the policy sees it, in CPUs."),
    "limit": ("load_limit", "The load to keep to."),
    "memory_free": ("memory_free_bytes", "Available memory above the reserve."),
    "memory_pressure": ("memory_pressure_ratio", "Recent time lost to memory stalls."),
    "io_pressure": ("io_pressure_ratio", "Recent time lost to I/O stalls."),
}
GPU_GAUGES = {
    "memory_total": ("gpu_memory_total_bytes", "The GPU's memory."),
    "memory_used": ("gpu_memory_used_bytes", "The GPU's memory in use, by any process."),
    "memory_reserved": ("gpu_memory_reserved_bytes", "Given to jobs, and not yet used."),
    "jobs": ("gpu_jobs", "Jobs that have the GPU, or a share of it."),
}
USAGE = {
    "memory": ("user_memory_byte_seconds_total", "Jobs' memory, times how long they held it."),
    "gpu": ("user_gpu_seconds_total", "Jobs' time on GPUs. A share counts for its part."),
}


def _remove(path: str) -> None:
    """Delete the file, whose stale figures would otherwise go on being reported."""
    with suppress(OSError):
        os.unlink(path)


class Metrics(Observer):
    def __init__(
        self, jobs: Callable[[], list[Job]], status: Callable[[], dict[str, Any]], usage: Usage
    ) -> None:
        self.jobs, self.usage = jobs, usage
        self.status = status
        self.path: str | None = None
        self.file = BackgroundFile(self._prepare, "no metrics; check `metrics_file`", WRITE_AFTER_S)
        self.outcomes: Counter[tuple[int, str]] = Counter()
        self.seconds: defaultdict[tuple[int, State], float] = defaultdict(float)
        self.cpu: defaultdict[tuple[int], float] = defaultdict(float)

    def configure(self, settings: Settings) -> None:
        if self.path and settings.metrics_file != self.path:
            asyncio.get_running_loop().run_in_executor(None, _remove, self.path)
        self.path = settings.metrics_file
        self.file.changed(at_once=True)

    async def close(self) -> None:
        path, self.path = self.path, None
        await self.file.close()
        if path:
            await asyncio.to_thread(_remove, path)

    def ended(self, job: Job) -> None:
        if not history.has_gone_back(job):
            self.outcomes[job.uid, history.outcome(job)] += 1
        self.cpu[(job.uid,)] += job.cpu
        for state in State:
            self.seconds[job.uid, state] += job.time_in(state, time.monotonic())
        self.changed(job)

    def count_brief(self, uid: int, finished: int, failed: int) -> None:
        """Count batch jobs that have ended before we saw them."""
        self.outcomes += Counter({(uid, "finished"): finished, (uid, "failed"): failed})
        self.changed()

    def changed(self, job: Job | None = None) -> None:
        if self.path:
            self.file.changed()

    def _prepare(self) -> Callable[[], None] | None:
        if not self.path:
            return None
        if self.jobs() or self.status()["backlogs"]:  # their figures change by themselves
            self.file.changed()
        return partial(replace, self.path, self.render(), 0o644)

    def render(self) -> bytes:
        from prometheus_client import CollectorRegistry, Gauge, generate_latest
        from prometheus_client import Counter as Total
        from prometheus_client.metrics import disable_created_metrics

        disable_created_metrics()  # type: ignore[no-untyped-call]
        collected = CollectorRegistry()
        status, now, jobs = self.status(), time.monotonic(), self.jobs()

        def add(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> None:
            kind = Total if name.endswith("_total") else Gauge
            metric = kind(name, meaning, labels, "governor", registry=collected)
            for key, value in values.items():
                named = (users.name(key[0]), *key[1:]) if labels[:1] == ["user"] else key
                (metric.labels(*named) if labels else metric).inc(value)

        for key, about in GAUGES.items():
            add(*about, [], {(): status[key]})
        for key, about in GPU_GAUGES.items() if (gpus := status.get("gpus") or []) else ():
            add(*about, ["gpu", "uuid"], {(gpu["index"], gpu["uuid"]): gpu[key] for gpu in gpus})
        add("jobs", "Jobs in each state.", ["state"], {(k,): n for k, n in status["jobs"].items()})
        counts = Counter((job.uid, job.state) for job in jobs)
        for each in status["backlogs"]:
            counts[each["uid"], State.HELD if each["held"] else State.QUEUED] += each["jobs"]
        add("user_jobs", "Each user's jobs.", ["user", "state"], counts)
        waiting = (j for j in jobs if j.state in (State.QUEUED, State.FROZEN) and not j.suspended)
        longest = {(): max((now - job.waiting_since for job in waiting), default=0)}
        add("longest_wait_seconds", "The wait of the job that has waited longest.", [], longest)
        add("jobs_ended_total", "Jobs that have ended.", ["user", "outcome"], self.outcomes)
        add("job_seconds_total", "Ended jobs' time in each state.", ["user", "state"], self.seconds)
        add("job_cpu_seconds_total", "Ended jobs' CPU time.", ["user"], self.cpu)
        held: defaultdict[tuple[int], int] = defaultdict(int)
        for job in jobs:
            held[(job.uid,)] += job.memory
        add("user_memory_bytes", "The memory of each user's jobs.", ["user"], held)
        self.usage.settle_all()
        for key, about in USAGE.items():
            add(
                *about,
                ["user"],
                {(u,): getattr(each, key) for u, each in self.usage.by_user.items()},
            )
        return generate_latest(collected)
