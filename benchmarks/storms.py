"""Storms of work on two cores, under the governor and under its peers.

Each terminal is a session of its own that runs `make -j8`. A job spins until its CPU clock has
advanced by a set amount, so the work is the same under every peer.

  time     The time to finish everything, over the ideal. The ideal is the CPU time of the work
           alone (jobs, foreground and editor), divided by the cores, plus the wait before any job
           can compute. For real compiles it takes what the compilers used in that run. The cost of
           make, of starting programs and of the peer itself is not in it.
  key      The median slowdown of 10 ms of editor work, done after each pause of 0.1 s in another
           terminal. There is no editor in scenes that have foreground work.
  key95    The 95th percentile of the same.
  fg       The time that the foreground work took, over its CPU time.
  started  The most jobs begun and not yet ended. With no shim, a job begins before it is frozen.
  idle     The share of the cores' time that went unused.

Peers: idle-group is `echo 19 > /proc/self/autogroup`, before the clock starts, in every terminal
whose work the governor would govern. make-l is GNU make 4.4 with -l, and parallel is GNU parallel
with --load in place of make; these and task-spooler are given the number of cores. Classic,
governor (shims), shell (a governed shell in each terminal) and watch have default settings. Classic
reads the 1-minute load average, so it feels the runs before it.

Run this as an ordinary user to measure that user's own daemon. Watch mode needs root.

A run is cut off 12 s after its ideal time, and shown as ">N". Repeats give the median.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks import report
from benchmarks.meter import warn_if_disturbed
from benchmarks.peers import DEFAULT_PEERS, PEERS
from benchmarks.product import add_freezer_option
from benchmarks.scenes import CAUGHT_TARGETS, SCENES
from benchmarks.stage import Run, play

COLUMNS = {  # digits and unit
    "time": (2, ""),
    "key": (2, ""),
    "key95": (2, ""),
    "fg": (2, ""),
    "started": (0, ""),
    "idle": (0, "%"),
}


def parse(argv: list[str]) -> argparse.Namespace:
    parser = report.options(__doc__)
    some = {"nargs": "+", "action": "extend"}
    parser.add_argument("--scene", choices=SCENES, help="default: all", **some)
    parser.add_argument("--peer", choices=PEERS, help=f"default: {' '.join(DEFAULT_PEERS)}", **some)
    add_freezer_option(parser)
    parser.add_argument("--repeats", type=report.count, default=1, metavar="N")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the first scene's load")
    args = parser.parse_args(argv)
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"there is no directory {args.plot.parent} for the plot")
    return args


def compare(scene: str, peers: list[str], repeats: int, freezer: str) -> dict[str, list[Run]]:
    """Peers take turns, so that a drift in the machine's speed falls on all alike."""
    runs: dict[str, list[Run]] = {}
    for peer in repeats * peers:
        try:
            run = play(SCENES[scene], PEERS[peer], freezer)
        except (report.Unavailable, report.Failed) as error:
            report.note(f"{scene}, {peer}: not measured: {error}")
            continue
        warn_if_disturbed(f"{scene}, {peer}", run.figures["others"])
        runs.setdefault(peer, []).append(run)
    return runs


def cell(scene: str, peer: str, column: str, runs: list[Run]) -> str:
    targets = {"governor": SCENES[scene].targets, "shell": CAUGHT_TARGETS[scene]}
    value = statistics.median(run.figures[column] for run in runs)
    cut_off = column == "time" and any(run.timed_out for run in runs)
    target = targets.get(peer, {}).get(column)
    return (">" if cut_off else "") + report.against(value, target, *COLUMNS[column])


def main(argv: list[str]) -> None:
    args = parse(argv)
    scenes = args.scene or list(SCENES)
    for scene in scenes:
        results = compare(scene, args.peer or DEFAULT_PEERS, args.repeats, args.freezer)
        if not results:
            raise report.Failed(f"no peer could play {scene}")
        title = f"{scene}: {SCENES[scene].about} ({report.conditions(args.freezer)})"
        first = {peer: runs[0] for peer, runs in results.items()}
        columns = [c for c in COLUMNS if all(c in run.figures for run in first.values())]
        rows = [[p, *(cell(scene, p, c, runs) for c in columns)] for p, runs in results.items()]
        report.show(title, ["peer", *columns], rows, args.markdown)
        if args.plot and scene == scenes[0]:
            from benchmarks.plot import draw  # matplotlib takes a second to load

            draw(args.plot, title, first)


if __name__ == "__main__":
    report.launch(main)
