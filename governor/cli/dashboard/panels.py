"""What `top` draws around its table. Users' words only ever go into `Text`."""

from collections.abc import Sequence

from rich.text import Text

from governor.api.api import Status
from governor.cli.common import describe_gpu, describe_memory, memory_parts
from governor.core import text

BLOCKS = " ▁▂▃▄▅▆▇█"
COLOURS = {
    "running": "green",
    "queued": "yellow",
    "frozen": "cyan",
    "held": "red",
    "remote": "magenta",
    "leftover": "red",
    "protected": "blue",
}
BAR_WIDTH = 10
NOTABLE_PRESSURE = 0.05
PROGRESS_COLOURS = {"done": "green", "failed": "red", "running": "yellow"}


def _bar(parts: Sequence[tuple[float, str, str]], width: int) -> Text:
    """Draw amounts side by side, each with its character and style."""
    total, bar, drawn = sum(amount for amount, _, _ in parts) or 1, Text(), 0.0
    for amount, character, style in parts:
        drawn += amount
        bar.append(character * (round(width * drawn / total) - len(bar)), style)
    return bar.append("·" * (width - len(bar)), "dim")


def _memory_bar(held: int, reserved: int, free: int) -> Text:
    return _bar([(held, "█", "green"), (reserved, "▒", "yellow"), (free, "·", "dim")], BAR_WIDTH)


def summary(status: Status, loads: Sequence[float]) -> Text:
    """Draw one line for the load and the jobs, one for memory, and one for each GPU."""
    load, limit = status["load"], status["limit"]
    used = [(min(load, limit), "█", "green"), (max(load - limit, 0), "█", "red")]
    lines = Text.assemble(
        ("load   ", "bold"),
        _bar([*used, (max(limit - load, 0), "·", "dim")], BAR_WIDTH),
        f" {load:.1f} of {limit:g}  ",
        *((f"{n} {state}  ", COLOURS[state]) for state, n in status["jobs"].items() if n),
        no_wrap=True,
        overflow="crop",
    )
    for kind, name in (("memory", "memory"), ("io", "I/O")):
        if (pressure := status[f"{kind}_pressure"]) >= NOTABLE_PRESSURE:
            lines.append(f"{name} pressure {pressure:.0%}  ", "red")
    lines += sparkline(loads, limit)
    memory = _memory_bar(*memory_parts(status))
    lines += Text.assemble(("\nmemory ", "bold"), memory, f" {describe_memory(status)}")
    for gpu in status.get("gpus") or []:
        held, reserved = gpu["memory_used"], gpu["memory_reserved"]
        memory = _memory_bar(held, reserved, gpu["memory_total"] - held - reserved)
        lines += Text.assemble(
            (f"\nGPU {gpu['index']:<3}", "bold"), memory, f" {describe_gpu(gpu)}"
        )
    return lines


def sparkline(loads: Sequence[float], limit: float) -> Text:
    """Draw the recent load, newest at the right. The limit is half way up."""
    top = max(2 * limit, 1.0)
    marks = (
        (BLOCKS[round(8 * min(load / top, 1))], "red" if load > limit + 0.5 else "green")
        for load in loads
    )
    return Text.assemble(*marks)


def progress(figures: dict[str, int], line: str) -> Text:
    """Draw a bar of the batch jobs that are done, unsuccessful, running and waiting."""
    parts = [
        (count, "·" if name == "waiting" else "█", PROGRESS_COLOURS.get(name, "dim"))
        for name, count in figures.items()
    ]
    return Text.assemble(("batch  ", "bold"), _bar(parts, BAR_WIDTH), f" {line}")


def output(lines: list[str]) -> Text:
    return Text("\n".join(map(text.printable, lines)), no_wrap=True, overflow="ellipsis")
