"""Where the cores' time went during a measurement, so that a disturbed one is not believed."""

import time

import psutil

from benchmarks import report
from benchmarks.sandbox import Sandbox

DISTURBED_PERCENT = 3  # enough to turn a target that is met into one that is missed


class Meter:
    """Starts when it is made."""

    def __init__(self, box: Sandbox) -> None:
        self.box = box
        self.start = self._totals_s()

    def read(self) -> tuple[float, float]:
        """The percentages that went unused, and to work outside the sandbox (0 if unknown)."""
        whole, idle, ours = (b - a for a, b in zip(self.start, self._totals_s(), strict=True))
        others = whole - idle - ours if self.box.cgroup else 0
        return 100 * idle / whole, 100 * others / whole

    def _totals_s(self) -> tuple[float, float, float]:
        cpus, cgroup = self.box.cpus, self.box.cgroup
        times = psutil.cpu_times(percpu=True)
        idle = sum(times[cpu].idle + times[cpu].iowait for cpu in cpus)
        ours = int((cgroup / "cpu.stat").read_text().split()[1]) / 1e6 if cgroup else 0
        return len(cpus) * time.monotonic(), idle, ours


def warn_if_disturbed(what: str, others_percent: float) -> None:
    if others_percent > DISTURBED_PERCENT:
        report.note(f"{what}: other work took {others_percent:.0f}% of the cores")
