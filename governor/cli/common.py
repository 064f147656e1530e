"""Options and output that several commands share."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import msgspec
import typer
from typer.core import TyperCommand

from governor.cli.completion import batch_ids, job_ids
from governor.core import text, values
from governor.core.errors import Problem

MAX_STYLED_ROWS = 300  # rich lays out about 2,000 rows a second
RARE_COLUMNS = ("GPU", "TRIES", "VALUES", "USER", "FROZEN")  # left out while they are empty
# What the user gets from each mechanism.
PRIORITIES = {
    "autogroup": "jobs give way to other terminals",
    "cgroup": "jobs give way to your other programs",
    "nice": "jobs give way only inside their own login or container",
    "off": "jobs compete with other programs as equals",
    "unknown": "not known from inside this sandbox",
}
FREEZERS = {
    "cgroup": "any job can be paused",
    "signal": "a job can be paused, unless it was typed at a prompt",
    "unknown": "not known from inside this sandbox",
}
WATCHES = {
    "connector": "compilers are caught as they start",
    "inotify": "compilers are caught as they start, but static programs within a second",
    "polling": "compilers are caught within a second of their start",
}


class Command(TyperCommand):
    """Refuses an option that is repeated in vain. Otherwise the last would silently win."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for each in () if ctx.resilient_parsing else given:
            if given.count(each) > 1 and not (each.multiple or each.is_eager):
                raise Problem(f"{each.opts[-1]} is given more than once", status=2)
        return super().parse_args(ctx, args)


def parsed(read: Callable[[str], float], metavar: str, *names: str, help: str) -> Any:
    def parse(value: str) -> float:
        try:
            return read(value)
        except ValueError as error:
            raise Problem(f"{names[0]}: {error}", status=2) from None

    return typer.Option(*names, parser=parse, metavar=metavar, help=help, show_default=False)


Limit = Annotated[
    float | None,
    parsed(values.load, "LOAD", "-L", "--limit", help="The load to keep to; 0 queues everything."),
]
MaxTime = Annotated[
    float | None,
    parsed(values.time, "TIME", "-M", "--max-time", help="The longest that a job waits."),
]
Interval = Annotated[
    float | None,
    parsed(values.interval, "TIME", "-T", "--interval", help="The time between checks."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Verbose = Annotated[bool, typer.Option("-v", "--verbose", help="Also say how it works here.")]
Ids = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="ID...", help="Jobs, as `governor queue` lists them.", autocompletion=job_ids
    ),
]
BatchIds = Annotated[
    list[str] | None,
    typer.Argument(metavar="ID...", help="Batch jobs, such as b12.", autocompletion=batch_ids),
]
Everything = Annotated[bool, typer.Option("--all", help="Every job.")]
User = Annotated[str | None, typer.Option("--user", metavar="USER", help="Every job of this user.")]
Builds = Annotated[
    list[int] | None,
    typer.Option("--build", metavar="BUILD", help="Every job of this build.", min=0, max=2**31),
]


def memory_parts(status: dict[str, Any]) -> tuple[int, int, int]:
    """Return the bytes that jobs hold, those reserved for their growth, and those left."""
    held, reserved = status["memory_held"], status["memory_reserved"]
    return held, reserved, max(status["memory_free"] - reserved, 0)


def describe_memory(status: dict[str, Any]) -> str:
    held, reserved, free = map(text.size, memory_parts(status))
    return f"{held} in jobs, {reserved} reserved for growth, {free} free"


def clock_time(epoch: float) -> str:
    moment = time.localtime(epoch)
    is_today = moment[:3] == time.localtime()[:3]
    return time.strftime("%H:%M:%S" if is_today else "%b %d %H:%M", moment)


def describe_gpu(gpu: dict[str, Any]) -> str:
    if gpu["unusable"]:
        return f"{gpu['name']} {gpu['unusable']}"
    used, total, reserved = (
        text.size(gpu[f"memory_{key}"]) for key in ("used", "total", "reserved")
    )
    parts = [gpu["name"], f"{used} of {total} used"]
    parts += [f"{reserved} reserved"] if gpu["memory_reserved"] else []
    parts += [text.count(gpu["jobs"], "job")] if gpu["jobs"] else []
    return ", ".join(parts + (["other work"] if gpu["other_work"] else []))


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2 if sys.stdout.isatty() else None))


def print_count(count: int, done: str, as_json: bool) -> None:
    if as_json:
        print_json({"jobs": count})
    elif sys.stdout.isatty():
        print(f"{done} {text.count(count, 'job')}")


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], cut: bool = True
) -> None:
    """Print users' text safely in columns. Only the last column may be cut."""
    cells = [[text.printable(str(cell)) for cell in row] for row in rows]
    for heading in set(RARE_COLUMNS).intersection(headings):
        if not any(row[headings.index(heading)] for row in cells):
            at = headings.index(heading)
            headings, *cells = ([*row[:at], *row[at + 1 :]] for row in (headings, *cells))
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    if not sys.stdout.isatty() or len(cells) > MAX_STYLED_ROWS:
        for row in (headings, *cells):
            print("  ".join([*map(str.ljust, row[:-1], widths), row[-1]]))
        return

    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console()
    table = Table(box=None, pad_edge=False)
    room = max(console.width - sum(widths[:-1]) - 2 * len(widths), 16)
    for heading in headings[:-1]:
        table.add_column(heading, no_wrap=heading not in ("REASON", "OUTCOME", "USER", "VALUES"))
    table.add_column(headings[-1], no_wrap=cut, max_width=room)
    for row in cells:
        table.add_row(*map(Text, row))
    console.print(table)
