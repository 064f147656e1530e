import os
import time
from typing import Annotated, Any

from governor.api import api
from governor.cli.common import Json, parsed, print_json, print_table
from governor.cli.explain import PAST
from governor.core.errors import Problem

DEFAULT_S = 7 * 86400.0
ROWS = 20
COLUMNS = {
    "CPU HOURS": "cpu_hours",
    "GiB HOURS": "memory_gib_hours",
    "GPU HOURS": "gpu_hours",
    "HOURS WAITED": "waited_hours",
}


def _report(since: float) -> dict[str, Any]:
    try:
        return dict(api.ask(api.Request("usage", since=since)))
    except api.NoDaemon:  # that of a shell has gone just when its user looks back
        from governor.report import usage_file

        for path in map(usage_file.path_for, api.spools()[::-1]):
            try:
                if os.access(path, os.R_OK):
                    return usage_file.report(path, since, None, time.time())
            except OSError as error:
                raise Problem(str(error)) from None
        raise


def _figures(row: dict[str, Any]) -> list[object]:
    hours = (row[key] for key in COLUMNS.values())
    return [row["jobs"], *(f"{n:.{1 if n >= 10 else 3}f}" if n else "-" for n in hours)]


def usage(
    since: Annotated[
        float | None,
        parsed(PAST, "TIME", "--since", help="Such as 30d or 2030-01-01. By default, 7d."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show CPU, memory and GPU hours, by user and program.

    Of other users you see only the totals, unless you are an admin.

    \b
    Example:
      governor usage --since 30d
    """
    report = _report(time.time() - DEFAULT_S if since is None else since)
    if as_json:
        print_json(report)
        return
    users, programs = report["users"], report["programs"]
    since_text = time.strftime("%Y-%m-%d %H:%M", time.localtime(report["since"]))
    print(f"{'Jobs' if users else 'No job has run'} since {since_text}")
    if users:
        print_table(("JOBS", *COLUMNS, "USER"), ((*_figures(row), row["user"]) for row in users))
    if programs:
        print()
        rows = ((*_figures(row), row["user"], row["program"]) for row in programs[:ROWS])
        print_table(("JOBS", *COLUMNS, "USER", "PROGRAM"), rows)
    if programs[ROWS:]:
        print(f"and {len(programs) - ROWS} more, which --json lists")
