"""The live view and its keys."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen
from textual.widgets import DataTable, Footer, Static

from governor.api import api
from governor.batch import views
from governor.batch.store.directory import Directory
from governor.cli import workspaces
from governor.cli.dashboard import keys, panels, table
from governor.cli.dashboard.table import Row
from governor.core import text
from governor.core.errors import Problem
from governor.report import view

REFRESH_S = 1.0
LOADS_KEPT = 30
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
        lines = map(text.printable, f"{self.question} (y/n)".split("\n"))
        yield Static(Text("\n".join(lines)), id="question")


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    #summary, #progress, #leftovers { height: auto; padding: 0 1; }
    #summary.lost { background: $error; color: $text; text-style: bold; padding: 1 2; }
    #output { border: round $primary; height: 7; }
    DataTable { height: 1fr; overflow-x: hidden; scrollbar-size-vertical: 1; }
    Confirm { align: center middle; }
    #question { width: auto; padding: 1 3; border: round $error; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("plus", "key('favour')", "Favour", key_display="+"),
        ("p", "key('pause')", "Pause"),
        ("k", "key('protect')", "Protect"),
        ("c", "key('clean_up')", "Clean up"),
        ("d", "act('rm')", "Remove"),
        ("f", "act('freeze')", "Freeze"),
        ("t", "act('thaw')", "Thaw"),
        ("m", "act('move', 1)", "First"),
        Binding("M", "act('move', 1000000)", show=False),
        ("q", "quit", "Quit"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.loads: deque[float] = deque(maxlen=LOADS_KEPT)
        self.rows: list[Row] = []
        self.directory = Directory()
        self.summary, self.leftovers, self.progress, self.output = (
            Static(id=name) for name in ("summary", "leftovers", "progress", "output")
        )
        self.progress.display = self.output.display = self.leftovers.display = False
        self.table: DataTable[Text] = DataTable(cursor_type="row")

    def compose(self) -> ComposeResult:
        yield from (self.summary, self.progress, self.leftovers, self.table, self.output)
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self.run_worker(self._keep_fresh())

    async def _keep_fresh(self) -> None:
        while True:
            await self._refresh(is_tick=True)
            await asyncio.sleep(REFRESH_S)

    async def _refresh(self, is_tick: bool = False) -> None:
        jobs, listed = [], []
        try:
            status = await asyncio.to_thread(api.status)
            listed = await asyncio.to_thread(lambda: workspaces.with_ports(workspaces.fetch()))
            jobs = await asyncio.to_thread(view.queue)
            self.loads.extend([status["load"]] * is_tick)
            self.summary.remove_class("lost")
            self.summary.update(panels.summary(status, self.loads))
        except Problem as problem:  # it may only be restarting
            self.loads.clear()
            self._complain(problem)
        try:
            queue = await asyncio.to_thread(views.queue, self.directory, jobs, table.MAX_BATCH_JOBS)
        except Problem as problem:
            self._complain(problem)
            queue = views.Queue(jobs, 0, {}, {})
        self.progress.display = any(queue.progress.values())
        if self.progress.display:
            self.progress.update(panels.progress(queue.progress, views.summary(queue.progress)))
        leftovers = workspaces.leftovers(listed)
        self.leftovers.display = bool(leftovers)
        self.leftovers.update(Text(f"{leftovers}; c cleans up", "red"))
        self._show(list(table.rows(listed, queue.jobs, queue.unlisted)))
        self._show_output()

    def _complain(self, problem: Problem) -> None:
        self.summary.add_class("lost")
        self.summary.update(Text(text.printable(str(problem))))

    def on_data_table_row_highlighted(self) -> None:
        self._show_output()

    def _show_output(self) -> None:
        """Show the last lines of the chosen batch job."""
        row = self._chosen()
        self.output.display = row is not None and row.kind in ("batch", "group")
        if row and row.job and self.output.display:
            self.output.border_title = f"output of {row.job.batch}"
            lines = views.latest_output(self.directory, int(str(row.job.batch)[1:]), OUTPUT_LINES)
            self.output.update(panels.output(lines if row.job.state != "queued" else []))

    def _show(self, rows: list[Row]) -> None:
        """Fill the table. The cursor follows its job, so that a key acts on what was chosen."""
        chosen, position, scrolled = self._chosen(), self.table.cursor_row, self.table.scroll_y
        self.rows = rows
        self.table.clear(columns=True)
        widths = table.column_widths(rows, self.size.width - 1)
        for heading, width in zip(table.HEADINGS, widths, strict=True):
            self.table.add_column(heading, width=width)
        self.table.add_rows(row.cells for row in rows)
        position = next(
            (n for n, row in enumerate(rows) if chosen and row.key == chosen.key), position
        )
        self.table.move_cursor(row=position, scroll=False)
        self.table.scroll_to(y=scrolled, animate=False)

    def _chosen(self) -> Row | None:
        return self.rows[self.table.cursor_row] if self.table.cursor_row < len(self.rows) else None

    def action_key(self, name: str) -> None:
        self.run_worker(self._carry_out(partial(getattr(keys, name), self._chosen())))

    def action_act(self, operation: api.Operation, position: int = 1) -> None:
        self.run_worker(self._carry_out(partial(keys.act, self._chosen(), operation, position)))

    async def _carry_out(self, prepare: Callable[[], keys.Deed]) -> None:
        try:
            deed = await asyncio.to_thread(prepare)
            if not deed.question or await self.push_screen_wait(Confirm(deed.question)):
                await asyncio.to_thread(deed.do)
        except Problem as problem:
            self.notify(
                text.printable(str(problem).splitlines()[0]), severity="error", markup=False
            )
        await self._refresh()
