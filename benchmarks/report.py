"""What a benchmark shows its user: options, tables, figures beside targets, and errors."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

MB = 1e6
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Unavailable(Exception):
    """Something that a measurement needs is missing. The message says how to get it."""


class Failed(Exception):
    """Something that was being measured did not work."""


def launch(main: Callable[[list[str]], None]) -> None:
    """Runs `main` so that a signal unwinds it, and so cleans up, and an error is one line."""
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        main(sys.argv[1:])
    except (Unavailable, Failed) as error:
        sys.exit(f"benchmarks: {error}")


def run_all(parts: Mapping[str, Callable[[], None]]) -> None:
    """Runs every part, whatever happens to the others, and then fails if any of them did."""
    failed = []
    for name, part in parts.items():
        try:
            part()
        except (Unavailable, Failed) as error:
            note(f"{name}: not measured: {error}")
            if isinstance(error, Failed):
                failed.append(name)
    if failed:
        raise Failed(f"failed: {', '.join(failed)}")


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--markdown", action="store_true", help="print tables as Markdown")
    return parser


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def conditions(freezer: str) -> str:
    return f"as {'root' if os.geteuid() == 0 else 'an ordinary user'}, freezer: {freezer}"


def against(value: float, target: float | None, digits: int = 2, unit: str = "") -> str:
    """A figure, followed by the most it should be, if there is such a target."""
    shown = f"{value:,.{digits}f}{unit}"
    if target is None:
        return shown
    return f"{shown} (≤ {target:g})" if value <= target else f"{shown} (MISSES {target:g})"


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], markdown: bool) -> None:
    if markdown:
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        print(f"**{title}**", "", *lines, "", sep="\n", flush=True)
        return
    table = Table(*header, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 120)
    console.print(title, style="bold")
    console.print(table)
