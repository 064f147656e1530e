"""What `governor status` is told: the daemon's own facts, and what a job gets in one terminal."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from governor.gpus.watch import GpuWatch
from governor.jobs.sensors import Sensors
from governor.report.reports import Reports
from governor.service.configuration import Configuration
from governor.systemd.mover import Mover


@dataclass
class Status:
    configuration: Configuration
    reports: Reports
    sensors: Sensors
    mover: Mover
    gpus: GpuWatch
    facts: Callable[[], dict[str, Any]]  # about how the daemon was started, and its helpers

    def of_daemon(self) -> dict[str, Any]:
        settings = self.configuration.settings
        return {
            **self.reports.figures(),
            **self.facts(),
            "pid": os.getpid(),
            "uid": os.geteuid(),
            "policy": settings.policy,
            "freeze_after": settings.freeze_after,
            "grace": settings.grace,
            "wrap": settings.wrap,
            "cpus": self.sensors.cpus,
        }

    async def for_terminal(self, pid: int) -> dict[str, Any]:
        freezer, priority, notes = await self.mover.outlook(pid)
        return self.of_daemon() | {
            **self.gpus.figures(),
            "freezer": freezer,
            "priority": priority if self.configuration.settings.lowers_jobs else "off",
            "notes": [*self.sensors.missing().values(), *notes],
        }
