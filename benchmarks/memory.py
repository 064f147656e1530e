"""Real compiles inside a memory limit that holds any one of them, but not two large ones.

Four terminals each run `make -k -j8` on 7 small C++ files and a large one. They share a cgroup with
no swap, whose limit is 1.5 times the measured peak of a large compile. Make and the shims are
inside the limit; the daemon is outside it. make-j has a job for each core, in each terminal.

A run builds twice, with the objects removed in between. Both builds have the same directories,
commands and daemon. Each run has a new home and state directory, so its first build is unknown.

  OOM kills  The cgroup's count, summed over the runs.
  failed     The runs in which the build did not make every object, or was cut off after 60 s.
  peak       The cgroup's highest figure in any run. It includes the files that the build wrote.
  time       The median of the builds that succeeded. A failed build does less work, so a time of
             those is given only in brackets, when none succeeded.
  over best  That time, over the best schedule that fits: one `make`, with a job for each core, that
             begins with the large files, one at a time. It is the median of up to 3 builds, spread
             among the runs.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import peers, project, report, workload
from benchmarks.memory_limit import MemoryCgroup, memory_cgroups
from benchmarks.meter import Meter, warn_if_disturbed
from benchmarks.product import add_freezer_option
from benchmarks.report import MB, against
from benchmarks.sandbox import PATIENCE_S, Sandbox, sandbox
from benchmarks.terminals import open_terminal, run_together

PEERS: dict[str, peers.Peer] = {
    "nothing": peers.nothing,
    "idle-group": peers.idle_group,
    "make-j": peers.make_j,
    "make-l": peers.make_l,
    "task-spooler": peers.task_spooler,
    "governor": peers.governor,
}
BUILDS = ("first", "second")
LIMIT_OVER_LARGE = 1.5  # halfway between one large compile and two
BEST_BUILDS = 3  # the fewest that have a median
TARGET_OVER_BEST = 1.10


@dataclass(frozen=True)
class Build:
    seconds: float
    succeeded: bool
    kills: int
    peak: int


def compiler() -> str:
    return workload.need("g++", "g++")


def compile_peaks() -> tuple[int, int]:
    """The bytes that a small compile needs, and a large one."""
    with sandbox() as box:
        groups = memory_cgroups(box)
        project.write_projects(box.path, compiler())
        peaks = []
        for large in (False, True):
            source = project.sources(box.path, large)[0]
            command = "sh", "-c", project.compile_command(compiler(), source)
            box.run(*command)  # so that the page cache of the compiler is not charged below
            cgroup = groups.make(source.stem)
            box.run(*cgroup.inside(*command))
            peaks.append(cgroup.peak())
        return peaks[0], peaks[1]


def build(
    box: Sandbox, cgroup: MemoryCgroup, directories: Sequence[Path], launch: peers.Launch
) -> Build:
    for file in box.path.glob("*/*.o"):
        file.unlink()
    command = cgroup.inside(*launch.build, "-k")
    makes = [open_terminal(box, directory, command, launch.lowered) for directory in directories]
    meter = Meter(box)
    took_s = run_together(makes, PATIENCE_S)
    warn_if_disturbed("a build", meter.read()[1])
    made = len(list(box.path.glob("*/*.o")))
    succeeded = made == project.PROJECTS * project.FILES and all(m.poll() == 0 for m in makes)
    kills = cgroup.oom_kills()
    if took_s and not succeeded and not kills:
        report.note(str(box.failure("a build failed, though no OOM kill was counted")))
    return Build(took_s or PATIENCE_S, succeeded, kills, cgroup.peak())


def run(peer: peers.Peer, limit: int, freezer: str) -> dict[str, Build]:
    builds = {}
    with sandbox(freezer) as box:
        groups = memory_cgroups(box)
        with peer(box, Path(compiler())) as launch:
            directories = project.write_projects(box.path, launch.job)
            for name in BUILDS:
                builds[name] = build(box, groups.make(name, limit), directories, launch)
                if builds[name].seconds >= PATIENCE_S:  # it still runs, and would spoil the next
                    break
    return builds


def best_s(limit: int) -> float:
    with sandbox() as box:
        cgroup = memory_cgroups(box).make("best", limit)
        project.write_projects(box.path, compiler())
        directory = project.write_best_schedule(box.path, compiler())
        with peers.make_j(box, Path(compiler())) as launch:
            best = build(box, cgroup, [directory], launch)
        if not best.succeeded:
            raise box.failure(f"even the best schedule does not fit in {limit / MB:,.0f} MB")
        return best.seconds


def row(peer: str, name: str, builds: Sequence[Build], best: float) -> list[str]:
    governed = peer == "governor"
    good = [b for b in builds if b.succeeded]
    seconds = statistics.median(b.seconds for b in good or builds)
    target = TARGET_OVER_BEST if governed and name == "second" else None
    return [
        peer,
        name,
        against(sum(b.kills for b in builds), 0 if governed else None, 0),
        f"{len(builds) - len(good)} of {len(builds)}",
        f"{max(b.peak for b in builds) / MB:,.0f} MB",
        f"{seconds:.1f} s" if good else f"({seconds:.1f} s)",
        against(seconds / best, target) if good else "build failed",
    ]


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    number = {"type": report.count, "metavar": "N"}
    parser.add_argument("--runs", default=20, help="of the governor; default: 20", **number)
    parser.add_argument("--peer-runs", default=2, help="of each other peer; default: 2", **number)
    parser.add_argument("--peer", choices=PEERS, nargs="+", action="extend", help="default: all")
    add_freezer_option(parser)
    args = parser.parse_args(argv)
    workload.need("make", "make")

    small, large = compile_peaks()
    limit = int(LIMIT_OVER_LARGE * large)
    if limit > psutil.virtual_memory().available:
        raise report.Unavailable(f"it needs {limit / MB:,.0f} MB of free memory")
    wanted = {p: args.runs if p == "governor" else args.peer_runs for p in args.peer or PEERS}
    rounds = max(wanted.values())
    results: dict[tuple[str, str], list[Build]] = {}
    bests = []
    broken_runs = 0
    for n in range(rounds):
        if n % math.ceil(rounds / BEST_BUILDS) == 0:
            bests.append(best_s(limit))
        for peer in [peer for peer, runs in wanted.items() if n < runs]:
            try:
                for name, outcome in run(PEERS[peer], limit, args.freezer).items():
                    results.setdefault((peer, name), []).append(outcome)
            except report.Unavailable as error:
                report.note(f"{peer}: not measured: {error}")
                del wanted[peer]
            except report.Failed as error:
                report.note(f"{peer}, run {n + 1}: not measured: {error}")
                broken_runs += 1

    best = statistics.median(bests)
    title = (
        f"Compiles of {small / MB:,.0f} MB and {large / MB:,.0f} MB in a limit of "
        f"{limit / MB:,.0f} MB; the best schedule takes {best:.1f} s "
        f"({report.conditions(args.freezer)})"
    )
    header = ["peer", "build", "OOM kills", "failed", "peak", "time", "over best"]
    rows = [row(peer, name, builds, best) for (peer, name), builds in results.items()]
    report.show(title, header, rows, args.markdown)
    if broken_runs:
        raise report.Failed(f"{broken_runs} of the runs could not be measured")


if __name__ == "__main__":
    report.launch(main)
