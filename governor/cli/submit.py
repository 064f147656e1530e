import os
import sys
from typing import Annotated

import typer

from governor.batch.directory import Directory
from governor.cli.common import parsed, say
from governor.core import values
from governor.core.errors import Problem
from governor.shim import units

MAX_NAME = 200  # characters


def _read_file(name: str) -> list[list[bytes]]:
    from governor.batch import job_file

    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            return job_file.commands(file, "standard input" if name == "-" else name)
    except OSError as error:
        raise Problem(f"cannot read {name}: {error.strerror}") from None


def _checked(command: list[str]) -> list[bytes]:
    from governor.batch.context import find_program
    from governor.shim.program import CannotRun

    argv = [os.fsencode(word) for word in command]
    try:
        find_program(argv[0])
    except CannotRun as problem:
        hint = "; for a shell's command line, use `sh -c`" if " " in command[0] else ""
        raise Problem(f"{problem}{hint}", problem.status) from None
    return argv


def _working_directory() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        raise Problem("the current directory has been removed; change to another") from None


def submit(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[--] CMD...", help="The command.")
    ] = None,
    file: Annotated[
        str | None,
        typer.Option("--file", metavar="FILE", help="A job for each line, for bash; - is stdin."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="A name to list it under.")
    ] = None,
    after: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Start only when this job has succeeded.")
    ] = None,
    cpus: Annotated[
        float | None,
        parsed(lambda value: units.cpus(str(value)), "N", "--cpus", help="The CPUs that it needs."),
    ] = None,
    memory: Annotated[
        int | None,
        parsed(values.size, "SIZE", "--memory", help="The memory that it needs, such as 8G."),
    ] = None,
    time_limit: Annotated[
        float | None,
        parsed(values.interval, "TIME", "--time-limit", help="End it when it has run this long."),
    ] = None,
) -> None:
    """Queue a command to run in the background, and print its id.

    \b
    Examples:
      governor submit --name build -- make
      governor submit --after b1 --time-limit 1h -- make check
      governor submit --file commands.txt
    """
    from governor.batch import job_file, store, submission
    from governor.batch.context import Context
    from governor.batch.job import Options, number_of

    if bool(command) == (file is not None):
        raise Problem("give either a command or --file", status=2)
    if name is not None:
        if len(name) > MAX_NAME:
            raise Problem(f"--name: give at most {MAX_NAME} characters", status=2)
        name = os.fsencode(name).decode(errors="backslashreplace")
    needs = [number_of(word) for words in after or [] for word in values.names(words) or [words]]
    commands = [_checked(command)] if command else _read_file(file or "")
    options = Options(name, cpus, memory, time_limit, None if command else job_file.bash())
    context = Context.of_this_process()
    directory = Directory()
    submission.check_place(directory)
    with store.opened(directory, create=True) as jobs:
        numbers = jobs.submit(commands, _working_directory(), options, context, needs)
    notes = submission.start(directory)
    sys.stdout.write("".join(f"b{number}\n" for number in numbers))
    for note in notes:
        say(note)
