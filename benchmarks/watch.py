"""Watch mode: what it costs the daemon to hear every exec, and how soon a match is frozen.

The daemon has `-L 0` and watches a name that only this benchmark's program has. The delay runs
from just before the program is started until the kernel says that it is frozen or stopped.
"""

import os
import statistics
import time
from pathlib import Path

import psutil

from benchmarks import report, workload
from benchmarks.cgroups import cgroup_of
from benchmarks.product import Governor, need_root
from benchmarks.sandbox import Sandbox, sandbox

EXECS_PER_S = 1000
FLOOD_S = 5
MATCHES = 30
TARGET_CPU_PERCENT = 5
TARGET_DELAY_MS = 50


def flood() -> float:
    """Starts unrelated programs at a steady pace, and returns the pace that it reached."""
    true = workload.need("true", "coreutils")
    running: list[int] = []
    began = time.monotonic()
    for n in range(EXECS_PER_S * FLOOD_S):
        time.sleep(max(0, began + n / EXECS_PER_S - time.monotonic()))
        running.append(os.posix_spawn(true, [true], {}))
        running = [pid for pid in running if os.waitpid(pid, os.WNOHANG)[0] == 0]
    return EXECS_PER_S * FLOOD_S / (time.monotonic() - began)


def is_frozen(pid: int) -> bool:
    cgroup = cgroup_of(pid)
    events = cgroup and cgroup / "cgroup.events"
    if events and events.exists() and "frozen 1" in events.read_text():
        return True
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def delay_ms(box: Sandbox, work: Path, **variables: str) -> float:
    began = time.monotonic()
    match = box.spawn(work, os.devnull, "job", "0", "100", "1", env=box.env | variables)
    box.wait_until(lambda: is_frozen(match.pid), "a match to be frozen", every_s=0.001)
    took = time.monotonic() - began
    match.kill()
    match.wait()
    return 1000 * took


def main(argv: list[str]) -> None:
    args = report.options(__doc__).parse_args(argv)
    need_root()
    with sandbox() as box:
        work = workload.build_work(box)
        with Governor(box).daemon("-L", "0", config=f'watch = ["{work.name}"]') as daemon:
            delays = [delay_ms(box, work) for _ in range(MATCHES)]
            process = psutil.Process(daemon.pid)
            process.cpu_percent()
            pace = flood()
            cpu = process.cpu_percent()

    rows = [
        ["unrelated execs a second", f"{pace:,.0f}"],
        ["daemon's share of a core meanwhile", report.against(cpu, TARGET_CPU_PERCENT, 1, "%")],
        ["until a match is frozen, median", f"{statistics.median(delays):.1f} ms"],
        [f"and the longest of {MATCHES}", report.against(max(delays), TARGET_DELAY_MS, 1, " ms")],
    ]
    report.show("Watch mode", ["", "measured"], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
