import signal
import sys
from typing import Annotated, Any

import typer

from governor.batch.store.directory import Directory
from governor.cli.batch import log, quick_submit, wait
from governor.cli.common import parsed
from governor.cli.running import say
from governor.cli.selection import carry_out, selection
from governor.core import text


def _option(name: str, metavar: str, help: str) -> Any:
    return parsed(quick_submit.READERS[name], metavar, name, help=help)


Cpus = Annotated[float | None, _option("--cpus", "N", "The CPUs that it needs.")]
Memory = Annotated[int | None, _option("--memory", "SIZE", "The memory that it needs, such as 8G.")]
MaxMemory = Annotated[
    int | None, _option("--max-memory", "SIZE", "End the job if it uses more than this.")
]
Gpus = Annotated[int | None, _option("--gpus", "N", "The whole GPUs that it needs.")]
GpuMemory = Annotated[
    int | None, _option("--gpu-memory", "SIZE", "Its share of a GPU, such as 6G or auto.")
]
TimeLimit = Annotated[
    float | None, _option("--time-limit", "TIME", "End it when it has run this long.")
]
Retries = Annotated[int | None, _option("--retries", "N", "If it fails, try up to N more times.")]
AtOnce = Annotated[int | None, _option("--at-once", "N", "Run at most N of this name; 0 for any.")]


def _follow(directory: Directory, numbers: range) -> None:
    """Show the jobs' output, and exit as `wait` does. Ctrl-C removes them."""
    from governor.batch.inside import EndlessWait
    from governor.batch.store import store
    from governor.batch.store.job import PENDING

    try:
        say(
            f"following {text.batch_ids(numbers)}; Ctrl-C removes {'them' if numbers[1:] else 'it'}"
        )
        with store.opened(directory) as jobs:
            own = jobs.named(numbers)
        log.show(own, None, follow=True, has_headings=len(own) > 1, tells_outcome=False)
    except (KeyboardInterrupt, EndlessWait) as cause:
        with store.opened(directory) as jobs:
            left = [job.id for job in jobs.named(numbers) if job.state in PENDING]
        if left:
            carry_out(selection("rm", left))
        if isinstance(cause, EndlessWait):
            raise
        sys.exit(128 + signal.SIGINT)
    wait.wait([job.id for job in own])


def given(context: typer.Context, *but: str) -> dict[str, Any]:
    return {k: v for k, v in context.params.items() if v is not None and k not in but}


def submit(
    context: typer.Context,
    command: Annotated[list[str] | None, typer.Argument(metavar="[--] CMD...", hidden=True)] = None,
    file: Annotated[
        str | None,
        typer.Option("--file", metavar="FILE", help="A job for each line, for bash; - is stdin."),
    ] = None,
    array: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="A job for each of 1-9 or a,b, in place of {}."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The group that it belongs to.")
    ] = None,
    at_once: AtOnce = None,
    after: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Start when this job or name has succeeded."),
    ] = None,
    after_any: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Start when it has ended in any way.")
    ] = None,
    at: Annotated[
        float | None, _option("--at", "TIME", "Not before this time, such as 22:00 or +2h.")
    ] = None,
    cpus: Cpus = None,
    memory: Memory = None,
    max_memory: MaxMemory = None,
    gpus: Gpus = None,
    gpu_memory: GpuMemory = None,
    time_limit: TimeLimit = None,
    retries: Retries = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Show its output, and exit with its status.")
    ] = False,
) -> None:
    """Queue a command to run in the background, and print its id.

    \b
    Example:
      governor submit --name sweep --at-once 4 --array 1-100 ./train --seed {}
    """
    numbers = quick_submit.queue_jobs(**given(context, "follow"), prints_ids=not follow)
    if follow:
        _follow(Directory(), numbers)
