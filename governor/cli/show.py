from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import typer

from governor.batch.store.directory import Directory
from governor.cli import history, lookup
from governor.cli.common import Json, clock_time, print_json, print_table
from governor.cli.completion import batch_ids
from governor.core import text
from governor.report.view import Ended, Pending


def _log(job: Pending | Ended, directory: Directory) -> str | None:
    path = bytes(directory.outputs / str(job.id))
    return path.decode(errors="backslashreplace") if job.is_own_batch_job else None


def _fields(job: Pending | Ended, log: str | None) -> dict[str, Any]:
    """Every state gives the same fields, so that a script need not ask which there are."""
    ended = {"state": "ended", "outcome": None, "ended": None, "exit_status": None, "signal": None}
    pending = {"load": 0.0, "cgroup": None, "held_by_admin": False}
    fields: dict[str, Any] = msgspec.to_builtins(job)
    return fields | {k: v for k, v in (ended | pending).items() if k not in fields} | {"log": log}


def _rows(job: Pending | Ended, log: str | None) -> Iterator[tuple[str, object]]:
    yield "name", job.name
    yield "user", job.user
    if isinstance(job, Ended):
        yield "outcome", history.outcome(job)
        yield "exit", history.exit_of(job).removeprefix("-")
    else:
        yield "state", ", ".join(filter(None, (job.state, job.remark)))
        yield "pid", job.pid
    yield "command", text.command(job.argv)
    yield "values", text.values(job.values or {})
    yield "directory", job.folder
    yield "submitted", clock_time(job.started)
    yield "ended", isinstance(job, Ended) and clock_time(job.ended)
    yield "tries", job.tries
    yield "time limit", job.time_limit and text.duration(job.time_limit)
    for field in history.SUMMED:
        yield field, getattr(job, field) and text.duration(getattr(job, field))
    yield "peak memory", job.peak_memory and text.size(job.peak_memory)
    yield "GPU", job.gpu_text
    yield "log", log


def show(
    id_: Annotated[
        str, typer.Argument(metavar="ID", help="A job, or a name.", autocompletion=batch_ids)
    ],
    as_json: Json = False,
) -> None:
    """Show one job in any state, with its values, tries and log file.

    \b
    Example:
      governor show b7 --json
    """
    directory = Directory()
    for count, job in enumerate(lookup.jobs([id_], with_ended=True)):
        if as_json:
            print_json(_fields(job, _log(job, directory)))
            continue
        print(end="\n" * bool(count))
        print_table(
            ("job", str(job.id)),
            [row for row in _rows(job, _log(job, directory)) if row[1]],
            cut=False,
        )
