"""The rows of `top`: each workspace, its commands, and their jobs. Users' words go into `Text`."""

import os
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rich.text import Text

from governor.cli import ps, workspaces
from governor.cli.dashboard.panels import COLOURS
from governor.core import text
from governor.report.view import Group, Pending
from governor.workspaces.views import CommandView, WorkspaceView

HEADINGS = ("ID", "MEMORY", "CPU", "AGE", "STATE", "COMMAND", "NOTE")
MAX_WORKSPACES, MAX_COMMANDS, MAX_JOBS = 100, 20, 4  # each within the one before
MAX_BATCH_JOBS = 40


class Row(NamedTuple):
    kind: Literal["workspace", "command", "job", "batch", "group", "more"]
    id: str
    cells: tuple[Text, ...]
    workspace: WorkspaceView | None = None
    command: CommandView | None = None
    job: Pending | None = None

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.id


def _cells(*words: object, style: str = "") -> tuple[Text, ...]:
    cells = tuple(
        Text(text.printable(str(word))[:200], style, no_wrap=True, overflow="ellipsis")
        for word in words
    )
    state = cells[HEADINGS.index("STATE")]
    state.style = COLOURS.get(state.plain.partition(" of ")[0], style)
    return cells


def _more(count: int, what: str, id_: str) -> Iterator[Row]:
    if count > 0:
        yield Row(
            "more", id_, _cells("", "", "", "", "", f"  and {count} more {what}", "", style="dim")
        )


def _job_cells(job: Pending, indent: str) -> tuple[Text, ...]:
    note = ", ".join(filter(None, (job.gpu_text and f"GPU {job.gpu_text}", job.remark)))
    age, peak = text.age(time.time() - job.started), job.peak_memory
    load = f"{job.load:.1f}" if job.state == "running" else ""
    return _cells(
        indent + str(job.id),
        text.size(peak) if peak else "",
        load,
        age,
        job.state,
        indent + job.title,
        note,
    )


def _command_rows(
    workspace: WorkspaceView, command: CommandView, jobs: dict[int | None, Pending]
) -> Iterator[Row]:
    own = [jobs[pid] for pid in command.jobs if pid in jobs]
    id_, memory, load, age, idle, ports, state, title = ps.command_row(command)
    waits = any(job.state != "running" for job in own)
    notes = (
        ports and f"port {ports}",
        *(job.gpu_text and f"GPU {job.gpu_text}" for job in own[:1]),
        command.reason if waits else idle and f"idle {idle}",
    )
    cells = _cells(id_, memory, load, age, state, title, ", ".join(filter(None, notes)))
    yield Row("command", str(command.id), cells, workspace, command)
    inner = [job for job in own if job.pid != command.id]
    for job in sorted(inner, key=lambda job: job.state != "running")[:MAX_JOBS]:
        yield Row("job", str(job.pid), _job_cells(job, "    "), workspace, command, job)


def _heading(workspace: WorkspaceView) -> Row:
    id_, memory, load, *_, state, _ = ps.workspace_row(workspace)
    cells = _cells(
        id_, memory, load, "", state, workspace.name, ", ".join(workspace.about), style="bold"
    )
    return Row("workspace", workspace.id, cells, workspace)


def rows(listed: list[WorkspaceView], jobs: list[Pending], unlisted: int) -> Iterator[Row]:
    """List your batch jobs, of which `unlisted` are not in `jobs`, and then other workspaces."""
    queue = next(filter(workspaces.is_own_queue, listed), None)
    batch = [job for job in jobs if job.is_own_batch_job]
    if queue and (batch or queue.is_set):
        yield _heading(queue)
    for job in batch:
        kind: Literal["group", "batch"] = "group" if isinstance(job, Group) else "batch"
        yield Row(kind, str(job.id), _job_cells(job, "  "), queue, job=job)
    yield from _more(unlisted, "batch jobs", "batch")
    by_pid = {job.pid: job for job in jobs}
    # By age, so that rows do not move as their sizes change.
    others = sorted(
        (w for w in ps.worth_showing(listed) if w is not queue),
        key=lambda w: (w.uid != os.geteuid(), int(w.id[1:])),
    )
    for workspace in others[:MAX_WORKSPACES]:
        yield _heading(workspace)
        shown, rest = ps.most_notable(workspace.commands, MAX_COMMANDS)
        for command in shown:
            yield from _command_rows(workspace, command, by_pid)
        yield from _more(len(rest), "commands", workspace.id)
    yield from _more(len(others) - MAX_WORKSPACES, "workspaces", "")


def column_widths(listed: list[Row], width: int) -> list[int]:
    """Fit the table to the screen. The last two columns share what the others leave."""
    *fixed, command, note = (
        max([len(heading), *(row.cells[n].cell_len for row in listed)])
        for n, heading in enumerate(HEADINGS)
    )
    room = max(width - sum(fixed) - len(HEADINGS) * 2, 2)
    note = min(note, max(room - command, room // 2))
    return [*fixed, room - note, note]
