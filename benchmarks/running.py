"""What jobs that are running, but asleep, cost other jobs. Each freezer is measured.

The daemon's CPU time for a short job is its total over 200 wrapped calls in a row, divided by 200:
first with no other job, then beside 1,000 that sleep in another terminal. The daemon's routine
checks during the calls are in it. The limit is high enough that nothing waits.

The build is `make -j8` of 60 jobs of 0.1 s, under default settings: first alone, then beside ten
jobs of 200 threads. Each thread wakes once a second, and does nothing.
"""

import ctypes
import os
import time

from benchmarks import report, workload
from benchmarks.meter import Meter, warn_if_disturbed
from benchmarks.product import FREEZERS, Governor
from benchmarks.sandbox import PATIENCE_S, Command, Sandbox, sandbox
from benchmarks.terminals import open_terminal, run_together, start_jobs

CALLS = 200
WARM_UP_JOBS = 10  # so that neither side of a ratio pays for a program that the daemon has not seen
IDLE_JOBS = 10
THREADS = 200
WAKE_EVERY_S = 1
NEVER_S = 3600  # longer than the benchmark
SETTLE_S = 2  # lets the daemon see that the new jobs sleep
TARGET_COST_RATIO = 1.5
TARGET_BUILD_RATIO = 1.1


def cpu_s(pid: int) -> float:
    """A process's CPU time. /proc gives it only in ticks of 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise report.Failed(f"cannot read the daemon's CPU time: {os.strerror(error)}")
    return time.clock_gettime(clock.value)


def finish(box: Sandbox, *command: Command) -> float:
    """Runs a command in a new terminal, and returns its seconds."""
    terminal = open_terminal(box, box.path, command)
    took_s = run_together([terminal], PATIENCE_S)
    if took_s is None:
        raise box.failure(f"{command[0]} took over {PATIENCE_S} s")
    box.check(terminal)
    return took_s


def start_sleepers(governor: Governor, jobs: int, threads: int, pause_s: float) -> None:
    box = governor.box
    log = box.path / "sleepers.log"
    start_jobs(box, jobs, governor.wrap("foreground"), log, "idle", str(threads), str(pause_s))
    box.wait_until(lambda: len(workload.read_log(log)) == jobs, f"{jobs} jobs to start", 0.1)
    time.sleep(SETTLE_S)


def job_cost(freezer: str, jobs: int) -> dict[str, str]:
    with sandbox(freezer) as box:
        governor = Governor(box)
        call = f"{governor.wrap(workload.build_work(box).name)} {os.devnull} job 0 0 1\n"
        daemon = governor.start("-L", str(2 * jobs + len(box.cpus)))

        def cost_ms(calls: int) -> float:
            (box.path / "calls.sh").write_text(calls * call)
            before = cpu_s(daemon.pid)
            finish(box, "sh", "-e", "calls.sh")
            return 1000 * (cpu_s(daemon.pid) - before) / calls

        cost_ms(WARM_UP_JOBS)
        alone = cost_ms(CALLS)
        start_sleepers(governor, jobs, threads=1, pause_s=NEVER_S)
        beside = cost_ms(CALLS)
        if (listed := len(governor.queue())) < jobs:
            raise box.failure(f"the daemon lists only {listed:,} of {jobs:,} sleeping jobs")
        governor("ctl", "stop")
    return {
        "daemon's CPU for a short job, alone": f"{alone:.2f} ms",
        f"beside {jobs:,} running jobs": f"{beside:.2f} ms",
        "CPU, beside over alone": report.against(beside / alone, TARGET_COST_RATIO),
    }


def build_time(freezer: str) -> dict[str, str]:
    with sandbox(freezer) as box:
        governor = Governor(box)
        shim = str(governor.wrap(workload.build_work(box).name))

        def build_s(name: str, jobs: int) -> float:
            directory = workload.write_build(box.path / name, shim, jobs, cpu_s=0.1)
            return finish(box, "make", "-j8", "-C", directory)

        with governor.daemon():
            meter = Meter(box)
            build_s("warm-up", WARM_UP_JOBS)
            alone = build_s("alone", 60)
            start_sleepers(governor, IDLE_JOBS, THREADS, WAKE_EVERY_S)
            beside = build_s("beside", 60)
            warn_if_disturbed(f"the builds under {freezer}", meter.read()[1])
    return {
        "a build, alone": f"{alone:.2f} s",
        f"beside {IDLE_JOBS} idle jobs of {THREADS} threads": f"{beside:.2f} s",
        "time, beside over alone": report.against(beside / alone, TARGET_BUILD_RATIO),
    }


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("--jobs", type=report.count, default=1000, metavar="N", help="that sleep")
    parser.add_argument("--freezer", choices=FREEZERS, help="default: both")
    args = parser.parse_args(argv)
    workload.need("make", "make")
    columns: dict[str, dict[str, str]] = {}
    for freezer in [args.freezer] if args.freezer else FREEZERS:
        try:
            columns[freezer] = job_cost(freezer, args.jobs) | build_time(freezer)
        except report.Unavailable as error:
            report.note(f"{freezer}: not measured: {error}")
    if not columns:
        raise report.Unavailable("no freezer could be measured")
    names = next(iter(columns.values()))
    rows = [[name, *(column[name] for column in columns.values())] for name in names]
    report.show("Beside running jobs, by freezer", ["", *columns], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
