"""The live view and its keys."""

import asyncio
from collections import deque
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.screen import ModalScreen
from textual.widgets import DataTable, Footer, Static

from governor.api import api
from governor.api.api import Operation, Request
from governor.batch import views
from governor.batch.store.directory import Directory
from governor.cli.dashboard import panels, terminal_panel
from governor.cli.selection import Selection, carry_out
from governor.core import text
from governor.core.errors import Problem
from governor.report import view

REFRESH_S = 1.0
LOADS_KEPT = 600
OUTPUT_LINES = 5


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        ("y", "dismiss(True)", "Yes"),
        ("n,escape,q", "dismiss(False)", "No"),
    ]

    def __init__(self, question: str) -> None:
        super().__init__()
        self.question = question

    def compose(self) -> ComposeResult:
        yield Static(Text(f"{self.question} (y/n)"), id="question")


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    #summary, #progress, #terminals { height: auto; padding: 0 1; }
    #summary.lost { background: $error; color: $text; text-style: bold; padding: 1 2; }
    #output { border: round $primary; height: 7; }
    Horizontal { height: 25%; min-height: 6; max-height: 12; }
    #chart, #shares { border: round $primary; height: 100%; }
    #chart { width: 1fr; }
    #shares { width: 41; }
    DataTable { height: 1fr; overflow-x: hidden; scrollbar-size-vertical: 1; }
    Confirm { align: center middle; }
    #question { width: auto; padding: 1 3; border: round $error; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        ("f", "act('freeze')", "Freeze"),
        ("t", "act('thaw')", "Thaw"),
        ("m", "act('move', 1)", "Move first"),
        ("M", "act('move', 1000000)", "Move last"),
        ("d", "act('rm')", "Remove"),
        ("q", "quit", "Quit"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.loads: deque[float] = deque(maxlen=LOADS_KEPT)
        self.rows: list[panels.Row] = []
        self.directory = Directory()
        self.summary, self.chart, self.shares, self.progress, self.output = (
            Static(id=name) for name in ("summary", "chart", "shares", "progress", "output")
        )
        self.by_terminal = Static(id="terminals")
        self.graphs = Horizontal(self.chart, self.shares)
        self.progress.display = self.output.display = self.shares.display = False
        self.table: DataTable[Text] = DataTable(cursor_type="row")

    def compose(self) -> ComposeResult:
        yield self.summary
        yield self.graphs
        yield self.by_terminal
        yield self.progress
        yield self.table
        yield self.output
        yield Footer()

    def on_mount(self) -> None:
        self.chart.border_title = "load and limit"
        self.shares.border_title = "users' shares"
        self.run_worker(self._keep_fresh())

    async def _keep_fresh(self) -> None:
        while True:
            await self._refresh(is_tick=True)
            await asyncio.sleep(REFRESH_S)

    async def _refresh(self, is_tick: bool = False) -> None:
        jobs = []
        try:
            status = await asyncio.to_thread(api.status)
            jobs = await asyncio.to_thread(view.queue)
            self._show_load(status, jobs, is_tick)
        except Problem as problem:  # it may only be restarting
            self.graphs.display = False
            self.loads.clear()
            self._complain(problem)
        try:
            queue = await asyncio.to_thread(
                views.queue, self.directory, jobs, panels.JOBS_PER_BUILD
            )
        except Problem as problem:
            self._complain(problem)
            queue = views.Queue(jobs, 0, {}, {})
        self.progress.display = any(queue.progress.values())
        if self.progress.display:
            self.progress.update(panels.progress(queue.progress, views.summary(queue.progress)))
        self._show(list(panels.rows(queue.jobs, queue.unlisted)))
        self._show_output()
        lines = await asyncio.to_thread(terminal_panel.read)
        self.by_terminal.display = bool(lines)
        self.by_terminal.update(
            terminal_panel.draw(lines, jobs, most=max(self.size.height // 5, 1))
        )

    def _complain(self, problem: Problem) -> None:
        self.summary.add_class("lost")
        self.summary.update(Text(text.printable(str(problem))))

    def _show_load(self, status: api.Status, jobs: list[view.Pending], is_tick: bool) -> None:
        if is_tick:
            self.loads.append(status["load"])
        self.graphs.display = True
        self.summary.remove_class("lost")
        self.summary.update(panels.summary(status))
        width, height = self.chart.content_size
        self.chart.update(panels.chart(self.loads, status["limit"], width, max(height, 1)))
        self.shares.display = len({job.uid for job in jobs}) > 1
        self.shares.update(panels.shares(jobs))

    def on_data_table_row_highlighted(self) -> None:
        self._show_output()

    def _show_output(self) -> None:
        """Show the last lines of the chosen batch job."""
        row = self._chosen()
        self.output.display = row is not None and row.kind in ("batch", "group")
        if row and self.output.display:
            self.output.border_title = f"output of b{row.number}"
            has_started = row.cells[2].plain != "queued"
            lines = views.latest_output(self.directory, row.number, OUTPUT_LINES)
            self.output.update(panels.output(lines if has_started else []))

    def _show(self, rows: list[panels.Row]) -> None:
        """Fill the table. The cursor follows its job, so that a key acts on what was chosen."""
        chosen, position, scrolled = self._chosen(), self.table.cursor_row, self.table.scroll_y
        self.rows = rows
        self.table.clear(columns=True)
        widths = panels.column_widths(rows, self.size.width - 1)
        for heading, width in zip(panels.HEADINGS, widths, strict=True):
            self.table.add_column(heading, width=width)
        self.table.add_rows(row.cells for row in rows)
        position = next(
            (n for n, row in enumerate(rows) if chosen and row.key == chosen.key), position
        )
        self.table.move_cursor(row=position, scroll=False)
        self.table.scroll_to(y=scrolled, animate=False)

    def _chosen(self) -> panels.Row | None:
        return self.rows[self.table.cursor_row] if self.table.cursor_row < len(self.rows) else None

    def action_act(self, operation: Operation, position: int = 1) -> None:
        row = self._chosen()
        if row is None or row.kind == "more":
            return
        chosen = Selection(Request(operation, position=position), [])
        what = f"{row.kind} {row.number}"
        if row.kind in ("batch", "group"):
            chosen.batch.append(row.name or f"b{row.number}")
            what = f"every job of {text.printable(row.name)}" if row.name else f"job b{row.number}"
        else:
            (chosen.request.ids if row.kind == "job" else chosen.request.builds).append(row.number)
        self.run_worker(self._send(chosen, f"Remove {what}?"))

    async def _send(self, chosen: Selection, question: str) -> None:
        if chosen.request.operation == "rm" and not await self.push_screen_wait(Confirm(question)):
            return
        try:
            await asyncio.to_thread(carry_out, chosen)
        except Problem as problem:
            self.notify(
                text.printable(str(problem).splitlines()[0]), severity="error", markup=False
            )
        await self._refresh()
