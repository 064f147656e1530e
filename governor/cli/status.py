from collections.abc import Iterator
from functools import partial
from typing import Annotated

import typer

from governor.api import api
from governor.cli.common import (
    FREEZERS,
    PRIORITIES,
    WATCHES,
    Json,
    Verbose,
    describe_gpu,
    describe_memory,
    print_json,
    print_table,
)
from governor.core import text
from governor.core.gpu import Ask
from governor.linux.polling import until

GPU_READING_S = 5.0  # that `status` waits for the daemon to read the driver


def status(
    as_json: Json = False,
    verbose: Verbose = False,
    gpus: Annotated[
        bool, typer.Option("--gpus", help="Read the GPUs, even if no job has one.")
    ] = False,
) -> None:
    """Show what is governed, the jobs, the load and the memory.

    It fails when no daemon answers.

    \b
    Example:
      governor status --json
    """
    ask = partial(api.status, Ask() if gpus else None)
    if (state := ask()).get("gpus", []) is None:
        until(lambda: ask().get("gpus", []) is not None, GPU_READING_S)
        state = ask()
    if as_json:
        print_json(dict(state))
        return
    first, *rest = [row for row in _rows(state, verbose) if row[1]]
    print_table(first, rest, cut=False)


def _rows(state: api.Status, verbose: bool) -> Iterator[tuple[str, str]]:
    """Say first what the user gets. The mechanisms are for `--verbose`."""
    governed = "all your terminals" if state.get("terminals") else "what you start through governor"
    yield "governing", "nothing: this is a dry run" if state["dry_run"] else governed
    yield "jobs", ", ".join(f"{n} {name}" for name, n in state["jobs"].items() if n) or "none"
    yield from (("backlog", text.backlog(each)) for each in state["backlogs"])
    yield "load", f"{state['load']:g}, limit {state['limit']:g}"
    yield "memory", describe_memory(state)
    if held := state.get("memory_left_over"):
        yield "leftovers", text.leftovers(held)
    yield from ((f"GPU {gpu['index']}", describe_gpu(gpu)) for gpu in state.get("gpus") or [])
    yield "GPUs", state.get("gpu_problem", "")
    yield "your budget", text.budget(state.get("budget", {}))
    for label, key, meanings in (
        ("priority", "priority", PRIORITIES),
        ("pausing", "freezer", FREEZERS),
        ("catching", "watch", WATCHES),
    ):
        if mechanism := state[key]:
            yield label, meanings[mechanism] + f" ({mechanism})" * verbose
    yield from (("note", note) for note in state["notes"])
    if verbose:
        yield "daemon", f"pid {state['pid']} at {state['spool']}"
        yield "policy", state["policy"]
        yield "max time", text.duration(state["max_time"])
        yield "interval", f"{state['interval']:g}s"
