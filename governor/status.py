"""What `governor ctl status` and the metrics say of the daemon."""

import os
from collections import Counter
from typing import Any

from governor.job import State
from governor.newjob import JobMaker
from governor.scheduler import Scheduler


def report(
    scheduler: Scheduler, maker: JobMaker, watch: str | None, for_shells: bool
) -> dict[str, Any]:
    registry, settings = scheduler.registry, scheduler.settings
    limits = registry.policy.limits
    states = Counter(job.state for job in registry.jobs.values())
    return {
        "pid": os.getpid(),
        "uid": os.geteuid(),
        "spool": str(registry.spool.path).encode(errors="backslashreplace").decode(),
        "policy": settings.policy,
        "freezer": maker.freezer_name(),
        "limit": limits.load,
        "max_time": limits.max_time,
        "interval": limits.interval,
        "grace": settings.grace,
        "load": round(scheduler.load(), 2),
        "cpus": registry.sensors.cpus.usable,
        "memory_free": scheduler.latest.free.get("", 0),
        "memory_pressure": round(scheduler.latest.memory_pressure, 3),
        "io_pressure": round(scheduler.latest.io_pressure, 3),
        "jobs": {state.value: states[state] for state in State},
        "guardian": registry.lifeline.process.pid,
        "dry_run": registry.dry_run,
        "for_shells": for_shells,
        "watch": watch,
        "notes": registry.sensors.missing() + maker.notes(),
    }
