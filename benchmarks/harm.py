"""Work that does well without the governor, and must do about as well with its default settings.

load    `make -j2` of 12 jobs of 0.4 s, in one terminal. Another terminal has had a busy loop on
        each core for 2 s, at nice 19, under SCHED_IDLE or at normal priority. A build is cut off
        after 30 s, and shown as ">".
typed   Ten jobs of 4 s, typed 0.1 s apart in one terminal as `governor run ... &`, against
        task-spooler with a slot for each core. Finishing times count from the first command.
server  A server and its client on loopback, both under `governor run`, while 8 terminals each
        build 4 jobs of 0.5 s. A request needs 5 ms of CPU, and is timed from when it was due.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks import peers, report, workload
from benchmarks.meter import Meter, warn_if_disturbed
from benchmarks.product import Governor, add_freezer_option
from benchmarks.sandbox import PATIENCE_S, Command, Sandbox, sandbox
from benchmarks.terminals import open_terminal, run_together, start_jobs

LOADS = {  # how a loop is started, and the target beside it
    "nice-19": (("nice", "-n", "19"), 1.25),
    "SCHED_IDLE": (("chrt", "--idle", "0"), None),
    "normal": ((), 1.6),
}
LOAD_LEAD_S = 2  # long enough for the daemon to see that the load was there first
CUT_OFF_S = 30  # several times what a build takes beside the load
TYPED_JOBS = 10
TYPED_CPU_S = 4
TYPING_PAUSE_S = 0.1  # gives the jobs an order
TARGET_TYPED_RATIO = 1.15
BUILDS = 8

Row = list[str]


@contextmanager
def prepared(peer: peers.Peer, freezer: str) -> Iterator[tuple[Sandbox, peers.Launch]]:
    with sandbox(freezer) as box, peer(box, workload.build_work(box)) as launch:
        meter = Meter(box)
        yield box, launch
        warn_if_disturbed("this case", meter.read()[1])


def run_prefix(box: Sandbox, peer: peers.Peer) -> list[Command]:
    return [Governor(box).command, "run"] if peer is peers.governor else []


def build_beside_load_s(peer: peers.Peer, freezer: str, priority: tuple[str, ...]) -> float:
    with prepared(peer, freezer) as (box, launch):
        loop = f"{' '.join(priority)} foreground {os.devnull} job 0 {2 * PATIENCE_S} 1"
        loops = "".join(f"taskset -c {cpu} {loop} & " for cpu in box.cpus)
        load = box.spawn("sh", "-c", loops + "wait")
        time.sleep(LOAD_LEAD_S)
        directory = workload.write_build(box.path / "build", launch.job, jobs=12, cpu_s=0.4)
        make = open_terminal(box, directory, ("make", f"-j{len(box.cpus)}"))
        took_s = run_together([make], CUT_OFF_S)
        box.check(make)
        if load.poll() is not None:
            raise box.failure("the busy loops ended before the build did")
        return took_s or CUT_OFF_S


def load(freezer: str) -> Iterator[Row]:
    for name, (priority, target) in LOADS.items():
        plain, governed = (
            build_beside_load_s(peer, freezer, priority) for peer in (peers.nothing, peers.governor)
        )
        times = [f"{'>' if s >= CUT_OFF_S else ''}{s:.1f} s" for s in (plain, governed)]
        cut_off = max(plain, governed) >= CUT_OFF_S
        ratio = "cut off" if cut_off else report.against(governed / plain, target)
        yield [f"a build beside {name} load", *times, ratio]


def mean_finish_s(peer: peers.Peer, freezer: str) -> float:
    with prepared(peer, freezer) as (box, launch):
        prefix = run_prefix(box, peer)
        program = [*prefix, "foreground"] if prefix else launch.job.split()
        job = "jobs.log", "job", "0", str(TYPED_CPU_S), "1"
        began = time.monotonic()
        shell = start_jobs(box, TYPED_JOBS, *program, *job, pause_s=TYPING_PAUSE_S)
        box.wait_until(lambda: shell.poll() is not None, "the typed jobs to end", every_s=0.1)
        jobs = workload.read_log(box.path / "jobs.log")
        if len(jobs) != TYPED_JOBS:
            raise box.failure(f"{len(jobs)} of {TYPED_JOBS} typed jobs finished")
        return statistics.mean(job.end - began for job in jobs)


def typed(freezer: str) -> Iterator[Row]:
    spooled, governed = (mean_finish_s(p, freezer) for p in (peers.task_spooler, peers.governor))
    yield [
        "ten typed jobs: mean finishing time",
        f"{spooled:.1f} s (task-spooler)",
        f"{governed:.1f} s",
        report.against(governed / spooled, TARGET_TYPED_RATIO),
    ]


def worst_request_s(peer: peers.Peer, freezer: str) -> float:
    with prepared(peer, freezer) as (box, launch):
        loopback = [
            *run_prefix(box, peer),
            sys.executable,
            "-IS",
            workload.PROGRAMS / "loopback.py",
        ]
        directories = [
            workload.write_build(box.path / f"build{n}", launch.job, jobs=4, cpu_s=0.5)
            for n in range(BUILDS)
        ]
        makes = [open_terminal(box, directory, launch.build) for directory in directories]
        requests = box.path / "requests"
        box.spawn(*loopback, "server")
        box.wait_until((box.path / "port").exists, "the server to listen")
        client = box.spawn(*loopback, "client")
        box.wait_until(lambda: requests.exists() and requests.read_text(), "the first answer")

        if run_together(makes, PATIENCE_S) is None:
            raise box.failure(f"the builds took over {PATIENCE_S} s")
        (box.path / "stop").touch()
        box.wait_until(lambda: client.poll() is not None, "the last answer")
        for process in (client, *makes):
            box.check(process)
        return max(map(float, requests.read_text().split()))


def server(freezer: str) -> Iterator[Row]:
    plain, governed = (worst_request_s(peer, freezer) for peer in (peers.nothing, peers.governor))
    name = f"a server beside {BUILDS} builds: worst request"
    yield [name, f"{plain:.3f} s", f"{governed:.3f} s", f"{governed / plain:.2f}"]


CASES: dict[str, Callable[[str], Iterator[Row]]] = {"load": load, "typed": typed, "server": server}


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("--case", choices=CASES, nargs="+", action="extend", help="default: all")
    add_freezer_option(parser)
    args = parser.parse_args(argv)
    workload.need("make", "make")
    rows: list[Row] = []
    parts = {name: partial(rows.extend, CASES[name](args.freezer)) for name in args.case or CASES}
    try:
        report.run_all(parts)
    finally:
        if rows:
            title = f"Doing no harm ({report.conditions(args.freezer)})"
            report.show(title, ["", "without", "with governor", "ratio"], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
