"""The panel with a line for each terminal: its directory, all its memory, and its jobs."""

from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from governor.core import text
from governor.linux import proc
from governor.linux.polling import Paced
from governor.memory import job_memory
from governor.report.explanation import short_path
from governor.report.view import Pending
from governor.workspaces import terminals

READING_SHARE = 0.05  # of a CPU; telling shared pages apart means walking page tables
HEADINGS = ("TERMINAL", "PROGRAM", "MEMORY", "LOAD", "WAITING", "DIRECTORY")


class Line(NamedTuple):
    memory: int
    directory: str
    terminal: terminals.Terminal


def _read() -> list[Line]:
    """Measure the terminals whose directory we may see."""
    lines = [
        Line(job_memory.read_exactly(each.processes).size, directory, each)
        for each in terminals.find_all()
        if (directory := proc.working_directory(each.front.pid))
    ]
    return sorted(lines, key=lambda line: -line.memory)


read = Paced(_read, READING_SHARE)  # it needs a thread


def draw(lines: list[Line], jobs: list[Pending], most: int) -> Table:
    table = Table(box=None, pad_edge=False, expand=True)
    for heading in HEADINGS:
        table.add_column(heading, no_wrap=True, ratio=1 if heading == "DIRECTORY" else None)
    for memory, directory, terminal in lines[:most]:
        own = [job for job in jobs if terminal.key == (job.terminal or job.shell)]
        cells = (
            terminal.name,
            terminal.front.name,
            text.size(memory),
            f"{sum(job.load for job in own):.1f}",
            str(sum(job.state in ("queued", "frozen") for job in own)),
            short_path(directory),
        )
        table.add_row(*(Text(text.printable(cell)) for cell in cells))
    if rest := lines[most:]:
        table.add_row(f"{len(rest)} more", "", text.size(sum(line.memory for line in rest)))
    return table
