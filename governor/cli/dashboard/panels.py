"""What `top` draws, from the daemon's answers. Users' words only ever go into `Text`."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.text import Text

from governor.batch.job import number_of
from governor.core import text

View = dict[str, Any]

BLOCKS = " ▁▂▃▄▅▆▇█"
COLOURS = {
    "running": "green",
    "queued": "yellow",
    "frozen": "cyan",
    "held": "red",
    "remote": "magenta",
}
JOBS_PER_BUILD = 40
MAX_BUILDS = 100
BAR_WIDTH = 12
PROGRESS_WIDTH = 24
PROGRESS_COLOURS = {"done": "green", "failed": "red", "running": "yellow"}


class Row(NamedTuple):
    kind: str  # "build", "job", "batch" for one of the user's batch jobs, or "more"
    number: int
    cells: tuple[Text, ...]


def summary(status: View) -> Text:
    line = Text.assemble(
        (f"load {status['load']:.1f}", "bold"),
        f" of {status['limit']:g}   {text.size(status['memory_free'])} free   pressure: memory "
        f"{status['memory_pressure']:.0%}, I/O {status['io_pressure']:.0%}   ",
    )
    for state, count in status["jobs"].items():
        if count:
            line.append(f"{count} {state}  ", COLOURS.get(state, ""))
    return line


def chart(loads: Sequence[float], limit: float, width: int, height: int) -> Text:
    """The load over time, newest at the right, with the limit as a line."""
    columns = max(width - 6, 1)
    shown = [0.0] * (columns - len(loads)) + list(loads)[-columns:]
    step = max(*shown, 1.5 * limit, 1.0) / height
    lines = []
    for level in reversed(range(height)):
        at_limit = level * step < max(limit, 1e-9) <= (level + 1) * step + 1e-9
        label = f"{limit:g}" if at_limit else f"{height * step:.1f}" if level == height - 1 else ""
        line = Text(f"{label:>5} ", "bold" if at_limit else "dim")
        for load in shown:
            eighths = round(8 * min(max(load / step - level, 0), 1))
            if eighths:
                line.append(
                    BLOCKS[eighths], "not dim " + ("red" if load > limit + 0.5 else "green")
                )
            else:
                line.append("╌" if at_limit else " ", "dim")
        lines.append(line)
    return Text("\n", no_wrap=True).join(lines)


def shares(jobs: list[View]) -> Text:
    loads: defaultdict[str, float] = defaultdict(float)
    waiting: Counter[str] = Counter()
    for job in jobs:
        loads[job["user"]] += job["load"]
        waiting[job["user"]] += job["state"] in ("queued", "frozen")
    total = sum(loads.values()) or 1
    lines = [
        Text.assemble(
            f"{text.printable(user)[:9]:9} ",
            ("█" * round(BAR_WIDTH * load / total)).ljust(BAR_WIDTH, "·"),
            f" {load / total:4.0%} {waiting[user]:4} waiting",
        )
        for user, load in sorted(loads.items(), key=lambda item: -item[1])
    ]
    return Text("\n").join(lines or [Text("no jobs", "dim")])


def _cells(*words: object, style: str = "") -> tuple[Text, ...]:
    return tuple(Text(text.printable(str(word))[:200], style) for word in words)


def progress(figures: dict[str, int], line: str) -> Text:
    """A bar of the batch jobs that are done, unsuccessful, running and waiting."""
    total, bar, counted = sum(figures.values()), Text(), 0
    for name, count in figures.items():
        counted += count
        width = round(PROGRESS_WIDTH * counted / total) - len(bar)
        bar.append(("·" if name == "waiting" else "█") * width, PROGRESS_COLOURS.get(name, "dim"))
    return Text.assemble(("batch ", "bold"), bar, f" {line}")


def output(lines: list[str]) -> Text:
    return Text("\n".join(map(text.printable, lines)), no_wrap=True, overflow="ellipsis")


def _job_row(kind: str, number: int, job: View) -> Row:
    running = job["state"] == "running"
    cells = _cells(
        f"  {job['id']}",
        "",
        job["state"],
        f"{job['load']:.1f}" if running else "",
        text.duration(max(0, time.time() - job["started"])),
        "" if running else job["reason"],
        text.title(job),
    )
    cells[2].style = COLOURS.get(job["state"], "")
    return Row(kind, number, cells)


def _more(number: int, count: int) -> Iterator[Row]:
    if count > 0:
        yield Row("more", number, _cells(f"  and {count} more", *[""] * 6, style="dim"))


def rows(jobs: list[View], unlisted: int = 0) -> Iterator[Row]:
    """List the user's batch jobs, of which `unlisted` are not in `jobs`, and then each build."""
    builds = defaultdict(list)
    for job in jobs:
        if isinstance(job["id"], str):
            yield _job_row("batch", number_of(job["id"]), job)
            continue
        builds[job["build"]].append(job)
    yield from _more(-1, unlisted)
    for build, members in sorted(builds.items())[:MAX_BUILDS]:
        first = members[0]
        load = f"{sum(job['load'] for job in members):.1f}"
        heading = (
            f"build {build}",
            first["user"],
            text.count(len(members), "job"),
            load,
            "",
            "",
            first["folder"] or "",
        )
        yield Row("build", build, _cells(*heading, style="bold"))
        for job in members[:JOBS_PER_BUILD]:
            yield _job_row("job", job["id"], job)
        yield from _more(build, len(members) - JOBS_PER_BUILD)
    if len(builds) > MAX_BUILDS:
        yield Row(
            "more", 0, _cells(f"and {len(builds) - MAX_BUILDS} builds", *[""] * 6, style="dim")
        )
