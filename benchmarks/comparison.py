"""The README's chart: the demo's burst of real compiles, under governor and under its peers.

Each figure is the median of the repeats. `demo` describes the work, and `storms` the peers.
"""

import statistics
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import demo, peers, report
from benchmarks.product import CHECKOUT

PEERS: dict[str, peers.Peer] = {
    "nothing": peers.nothing,
    "make -l": peers.make_l,
    "task-spooler": peers.task_spooler,
    "idle group": peers.idle_group,
    "governor": peers.make_in_shell,
}
PANELS = {"Editor slowdown": "{:.2f}x", "Peak memory": "{:,.0f} MB", "Time to finish": "{:.1f} s"}
OURS, THEIRS = "#1f6feb", "#b1b8c0"
TITLE = f"{demo.TERMINALS} terminals each run make -j8 on real C++, on 2 cores. Shorter is better."


def measure(repeats: int) -> dict[str, list[float]]:
    """Return each peer's figures, in the order of PANELS. Peers take turns."""
    runs: dict[str, list[tuple[float, float, float]]] = {}
    for name, peer in repeats * list(PEERS.items()):
        try:
            outcome = demo.build(peer)
        except report.Unavailable as error:
            report.note(f"{name}: not measured: {error}")
            continue
        figures = outcome.editor, outcome.memory / report.MB, outcome.seconds
        runs.setdefault(name, []).append(figures)
    return {name: [*map(statistics.median, zip(*each, strict=True))] for name, each in runs.items()}


def draw(file: Path, results: dict[str, list[float]]) -> None:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    figure.suptitle(TITLE, fontsize=11)
    colours = [OURS if name == "governor" else THEIRS for name in results]
    panels = figure.subplots(ncols=len(PANELS), sharey=True)
    for column, (axes, (title, label)) in enumerate(zip(panels, PANELS.items(), strict=True)):
        values = [figures[column] for figures in results.values()]
        axes.bar_label(axes.barh(list(results), values, color=colours), fmt=label, padding=3)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.set(xlim=(0, 1.35 * max(values)), xticks=[])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    with rc_context({"svg.hashsalt": "governor"}):  # the same figures give the same file
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("--repeats", type=report.count, default=3, metavar="N", help="default: 3")
    chart = CHECKOUT / "docs/comparison.svg"
    parser.add_argument("--chart", type=Path, default=chart, metavar="FILE.svg")
    args = parser.parse_args(argv)
    results = measure(args.repeats)
    rows = [[name, *map(str.format, PANELS.values(), each)] for name, each in results.items()]
    report.show(TITLE, ["", *PANELS], rows, args.markdown)
    if results.keys() != PEERS.keys():
        raise report.Unavailable("the chart needs every peer")
    try:
        draw(args.chart, results)
    except OSError as error:
        raise report.Unavailable(f"cannot write {args.chart}: {error.strerror}") from None


if __name__ == "__main__":
    report.launch(main)
