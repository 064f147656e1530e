"""What `top` draws, from the daemon's answers. Users' words only ever go into `Text`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from governor.api.api import Status
from governor.cli.common import describe_gpu, describe_memory, memory_parts
from governor.core import text
from governor.report.explanation import short_path
from governor.report.view import Group, Pending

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
BAR_WIDTH = 10
NOTABLE_PRESSURE = 0.05
HEADINGS = ("ID", "USER", "STATE", "LOAD", "AGE", "COMMAND", "WAITING BECAUSE")
PROGRESS_COLOURS = {"done": "green", "failed": "red", "running": "yellow"}


class Row(NamedTuple):
    kind: str  # "build", "job", "batch" or "group" for the user's batch jobs, or "more"
    number: int  # for a group, that of its first job
    cells: tuple[Text, ...]
    name: str = ""  # a group's

    @property
    def key(self) -> tuple[str, int | str]:
        return self.kind, self.name or self.number


def _bar(parts: Sequence[tuple[float, str, str]], width: int) -> Text:
    """Draw amounts side by side, each with its character and style."""
    total, bar, drawn = sum(amount for amount, _, _ in parts) or 1, Text(), 0.0
    for amount, character, style in parts:
        drawn += amount
        bar.append(character * (round(width * drawn / total) - len(bar)), style)
    return bar.append("·" * (width - len(bar)), "dim")


def _memory_bar(held: int, reserved: int, free: int) -> Text:
    return _bar([(held, "█", "green"), (reserved, "▒", "yellow"), (free, "·", "dim")], BAR_WIDTH)


def summary(status: Status) -> Text:
    """Draw one line for the load and the jobs, one for memory, and one for each GPU."""
    load, limit = status["load"], status["limit"]
    used = [(min(load, limit), "█", "green"), (max(load - limit, 0), "█", "red")]
    lines = Text.assemble(
        ("load   ", "bold"),
        _bar([*used, (max(limit - load, 0), "·", "dim")], BAR_WIDTH),
        f" {load:.1f} of {limit:g}  ",
        *((f"{n} {state}  ", COLOURS[state]) for state, n in status["jobs"].items() if n),
        no_wrap=True,
    )
    for kind, name in (("memory", "memory"), ("io", "I/O")):
        if (pressure := status[f"{kind}_pressure"]) >= NOTABLE_PRESSURE:
            lines.append(f"{name} pressure {pressure:.0%}  ", "red")
    memory = _memory_bar(*memory_parts(status))
    lines += Text.assemble(("\nmemory ", "bold"), memory, f" {describe_memory(status)}")
    for gpu in status.get("gpus") or []:
        held, reserved = gpu["memory_used"], gpu["memory_reserved"]
        memory = _memory_bar(held, reserved, gpu["memory_total"] - held - reserved)
        lines += Text.assemble(
            (f"\nGPU {gpu['index']:<3}", "bold"), memory, f" {describe_gpu(gpu)}"
        )
    return lines


def chart(loads: Sequence[float], limit: float, width: int, height: int) -> Text:
    """Draw the load over time, newest at the right, with the limit as a line."""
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


def shares(jobs: list[Pending]) -> Text:
    loads: defaultdict[str, float] = defaultdict(float)
    waiting: Counter[str] = Counter()
    for job in jobs:
        loads[job.user] += job.load
        waiting[job.user] += job.state in ("queued", "frozen")
    total = sum(loads.values()) or 1
    lines = [
        Text.assemble(
            f"{text.printable(user)[:9]:9} ",
            _bar([(load, "█", ""), (total - load, "·", "dim")], BAR_WIDTH),
            f" {load / total:4.0%} {waiting[user]:4} waiting",
        )
        for user, load in sorted(loads.items(), key=lambda item: -item[1])
    ]
    return Text("\n").join(lines)


def _cells(*words: object, style: str = "") -> tuple[Text, ...]:
    return tuple(
        Text(text.printable(str(word))[:200], style, no_wrap=True, overflow="ellipsis")
        for word in words
    )


def progress(figures: dict[str, int], line: str) -> Text:
    """Draw a bar of the batch jobs that are done, unsuccessful, running and waiting."""
    parts = [
        (count, "·" if name == "waiting" else "█", PROGRESS_COLOURS.get(name, "dim"))
        for name, count in figures.items()
    ]
    return Text.assemble(("batch  ", "bold"), _bar(parts, BAR_WIDTH), f" {line}")


def output(lines: list[str]) -> Text:
    return Text("\n".join(map(text.printable, lines)), no_wrap=True, overflow="ellipsis")


def _job_row(kind: str, number: int, job: Pending, in_build: bool = False) -> Row:
    load = f"{job.load:.1f}" if job.state == "running" else ""
    cells = _cells(
        f"  {job.id}" if in_build else job.id,
        "" if in_build else job.user,
        job.state,
        ", ".join(filter(None, (load, job.gpu_text and f"GPU {job.gpu_text}"))),
        job.age,
        job.title,
        job.remark,
    )
    cells[2].style = COLOURS.get(job.state, "")
    return Row(kind, number, cells, str(job.id) if kind == "group" else "")


def _more(number: int, count: int) -> Iterator[Row]:
    if count > 0:
        yield Row("more", number, _cells(f"  and {count} more", *[""] * 6, style="dim"))


def rows(jobs: list[Pending], unlisted: int = 0) -> Iterator[Row]:
    """List the user's batch jobs, of which `unlisted` are not in `jobs`, and then each build."""
    builds = defaultdict(list)
    for job in jobs:
        if job.batch and isinstance(job.id, str):
            yield _job_row("group" if isinstance(job, Group) else "batch", int(job.batch[1:]), job)
        else:
            builds[job.build or 0].append(job)
    yield from _more(-1, unlisted)
    for build, members in sorted(builds.items())[:MAX_BUILDS]:
        first = members[0]
        if len(members) == 1:
            yield _job_row("job", int(first.id), first)
            continue
        load = f"{sum(job.load for job in members):.1f}"
        heading = (
            f"build {build}",
            first.user,
            text.count(len(members), "job"),
            load,
            "",
            short_path(first.folder or ""),
            "",
        )
        yield Row("build", build, _cells(*heading, style="bold"))
        for job in members[:JOBS_PER_BUILD]:
            yield _job_row("job", int(job.id), job, in_build=True)
        yield from _more(build, len(members) - JOBS_PER_BUILD)
    if len(builds) > MAX_BUILDS:
        yield Row(
            "more", 0, _cells(f"and {len(builds) - MAX_BUILDS} builds", *[""] * 6, style="dim")
        )


def column_widths(listed: list[Row], width: int) -> list[int]:
    """Fit the table to the screen. The last two columns share what the others leave."""
    *fixed, command, reason = (
        max([len(heading), *(row.cells[n].cell_len for row in listed)])
        for n, heading in enumerate(HEADINGS)
    )
    room = max(width - sum(fixed) - len(HEADINGS) * 2, 2)
    reason = min(reason, max(room - command, room * 3 // 5))
    return [*fixed, room - reason, reason]
