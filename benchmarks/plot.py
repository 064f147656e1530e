"""Draws load over time, a line for each peer."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.sandbox import CORES
from benchmarks.stage import Run


def draw(file: Path, title: str, runs: dict[str, Run]) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for peer, run in runs.items():
        style = {"color": "black", "linewidth": 2} if peer == "governor" else {"linewidth": 1}
        axes.plot(*zip(*run.load, strict=True), label=peer, **style)
    axes.axhline(CORES, color="grey", linestyle=":", label="cores")
    axes.set(title=title, xlabel="seconds", ylabel="tasks that want a core")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(file, dpi=120)
