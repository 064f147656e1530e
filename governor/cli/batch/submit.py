import signal
import sys
from typing import Annotated, Any

import typer

from governor.batch.store.directory import Directory
from governor.cli.batch import log, quick_submit, quick_wait
from governor.cli.common import Command, parsed
from governor.cli.running import say
from governor.cli.selection import carry_out, selection
from governor.core import text

# The options that begin each part of the help.
SECTIONS = {
    "--array": "Many jobs",
    "--after-each": "When to start",
    "--retries": "Failures and limits",
    "--gpus": "GPUs",
}


class SubmitCommand(Command):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections, title = dict[str, list[tuple[str, str]]](), "Options"
        for parameter in self.get_params(ctx):
            title = (
                "Options" if "--help" in parameter.opts else SECTIONS.get(parameter.opts[0], title)
            )
            if record := parameter.get_help_record(ctx):
                sections.setdefault(title, []).append(record)
        width = max(len(option) for each in sections.values() for option, _ in each)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl([(option.ljust(width), help) for option, help in records])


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
MaxFails = Annotated[
    int | None, _option("--max-fails", "N", "After N failures, skip the rest of the group.")
]
KillAfter = Annotated[
    float | None, _option("--kill-after", "TIME", "From SIGTERM to SIGKILL. By default, 5s.")
]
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
    quick_wait.wait_for([job.id for job in own])


def given(context: typer.Context, *but: str) -> dict[str, Any]:
    return {k: v for k, v in context.params.items() if v is not None and k not in but}


def submit(
    context: typer.Context,
    command: Annotated[list[str] | None, typer.Argument(metavar="[--] CMD...", hidden=True)] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The group that it belongs to.")
    ] = None,
    cpus: Cpus = None,
    memory: Memory = None,
    time_limit: TimeLimit = None,
    after: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Start when this job or name has succeeded."),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Show its output, and exit with its status.")
    ] = False,
    array: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]LIST", help="A job for each of 1-9 or a,b; repeat for a grid."
        ),
    ] = None,
    array_from: Annotated[
        str | None, typer.Option(metavar="FILE", help="A job for each value in it; - is stdin.")
    ] = None,
    file: Annotated[
        str | None,
        typer.Option("--file", metavar="FILE", help="A job for each line, for bash; - is stdin."),
    ] = None,
    at_once: AtOnce = None,
    after_each: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Each starts after that group's job with its values."),
    ] = None,
    after_any: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Start when it has ended in any way.")
    ] = None,
    at: Annotated[
        float | None, _option("--at", "TIME", "Not before this time, such as 22:00 or +2h.")
    ] = None,
    retries: Retries = None,
    max_fails: MaxFails = None,
    kill_after: KillAfter = None,
    max_memory: MaxMemory = None,
    gpus: Gpus = None,
    gpu_memory: GpuMemory = None,
) -> None:
    """Queue a command to run in the background, and print its id.

    {} or {NAME} stands for an array's value. {.} is that without its extension, {/} without its
    directory, {/.} without both, and {//} is its directory.

    \b
    Examples:
      governor submit --name build make
      governor submit --array lr=0.1,0.01 --array seed=1-3 ./train {lr} {seed}
      governor submit --array-from files.txt ffmpeg -i {} {.}.mp3
    """
    numbers = quick_submit.queue_jobs(**given(context, "follow"), prints_ids=not follow)
    if follow:
        _follow(Directory(), numbers)
