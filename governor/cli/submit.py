import os
import signal
import sys
from datetime import datetime
from typing import Annotated

import typer

from governor.batch.directory import Directory
from governor.cli import log, wait
from governor.cli.common import parsed, say
from governor.cli.selection import carry_out, selection
from governor.core import text, values
from governor.core.errors import Problem
from governor.shim import units

Cpus = Annotated[
    float | None,
    parsed(lambda value: units.cpus(str(value)), "N", "--cpus", help="The CPUs that it needs."),
]
Memory = Annotated[
    int | None,
    parsed(values.size, "SIZE", "--memory", help="The memory that it needs, such as 8G."),
]
TimeLimit = Annotated[
    float | None,
    parsed(values.interval, "TIME", "--time-limit", help="End it when it has run this long."),
]
Retries = Annotated[
    int | None,
    parsed(values.integer(0, 1000), "N", "--retries", help="If it fails, try up to N more times."),
]
AtOnce = Annotated[
    int | None,
    parsed(
        values.integer(0, 10**6), "N", "--at-once", help="Run at most N of this name; 0 for any."
    ),
]


def _start_time(value: object) -> float:
    from governor.batch import start_time

    return start_time.read(str(value), datetime.now())


def _read_file(name: str) -> list[list[bytes]]:
    from governor.batch import job_file

    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            return job_file.commands(file, "standard input" if name == "-" else name)
    except OSError as error:
        raise Problem(f"cannot read {name}: {error.strerror}") from None


def _follow(directory: Directory, numbers: range) -> None:
    """Show the jobs' output, and exit as `wait` does. Ctrl-C removes them."""
    from governor.batch import store
    from governor.batch.job import PENDING

    try:
        say(
            f"following {text.batch_ids(numbers)}; Ctrl-C removes {'them' if numbers[1:] else 'it'}"
        )
        with store.opened(directory) as jobs:
            own = jobs.named(numbers)
        log.show(own, None, follow=True, has_headings=len(own) > 1, tells_outcome=False)
    except KeyboardInterrupt:
        with store.opened(directory) as jobs:
            left = [job.id for job in jobs.named(numbers) if job.state in PENDING]
        if left:
            carry_out(selection("rm", left))
        sys.exit(128 + signal.SIGINT)
    wait.wait([job.id for job in own])


def submit(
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
        float | None, parsed(_start_time, "TIME", "--at", help="Not before 22:00, say, or +2h.")
    ] = None,
    cpus: Cpus = None,
    memory: Memory = None,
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
    from governor.batch import array as arrays
    from governor.batch import job_file, submission
    from governor.batch.job import Options, Submission

    if bool(command) == (file is not None):
        raise Problem("give either a command or --file", status=2)
    if array is not None and not command:
        raise Problem("--array needs a command, not --file", status=2)
    options = Options(submission.checked_name(name), cpus, memory, time_limit, retries or 0)
    items = [] if array is None else arrays.values(array)
    if command:
        argv = [os.fsencode(word) for word in command]
        commands = arrays.commands(argv, items) if items else [argv]
        for program in dict.fromkeys(each[0] for each in commands):
            submission.check_program(program)
    else:
        commands, options.shell = _read_file(file or ""), job_file.bash()
    conditions = after or [], after_any or [], at, at_once
    wanted = Submission(commands, submission.working_directory(), options, items, *conditions)
    numbers = submission.submit(directory := Directory(), wanted)
    notes = submission.start(directory)
    if not follow:
        sys.stdout.write("".join(f"b{number}\n" for number in numbers))
    for note in notes:
        say(note)
    if follow:
        _follow(directory, numbers)
