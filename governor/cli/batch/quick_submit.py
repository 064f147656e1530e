"""The work of `submit`, and a way to reach it without typer. Scripts call it in loops."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from governor.cli import moments
from governor.cli.running import say
from governor.core import values
from governor.core.errors import Problem
from governor.shim import protocol, units

READERS: dict[str, Callable[[str], Any]] = {
    "--file": str,
    "--array": str,
    "--name": str,
    "--at-once": values.integer(0, 10**6),
    "--after": str,
    "--after-any": str,
    "--at": moments.read,
    "--cpus": units.cpus,
    "--memory": values.size,
    "--max-memory": values.size,
    "--gpus": units.gpus,
    "--gpu-memory": units.gpu_memory,
    "--time-limit": values.interval,
    "--retries": values.integer(0, 1000),
}
REPEATABLE = ("--after", "--after-any")


def parse(words: list[str]) -> dict[str, Any] | None:
    """Return the arguments for `queue_jobs`, or None to leave the words to typer.

    typer gets the other options, such as `--help`, and every mistake.
    """
    found: dict[str, Any] = {}
    rest = list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        option, equals, given = word.partition("=")
        try:
            value = READERS[option](given if equals else rest.pop(0))
        except (LookupError, ValueError):
            return None
        key = option[2:].replace("-", "_")
        found[key] = [*found.get(key, []), value] if option in REPEATABLE else value
    return found | {"command": rest}


def _read_file(name: str) -> list[list[bytes]]:
    from governor.batch import job_file

    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            return job_file.commands(file, "standard input" if name == "-" else name)
    except OSError as error:
        raise Problem(f"cannot read {name}: {error.strerror}") from None


def queue_jobs(
    command: Sequence[str] = (),
    file: str | None = None,
    array: str | None = None,
    name: str | None = None,
    at_once: int | None = None,
    after: Sequence[str] = (),
    after_any: Sequence[str] = (),
    at: float | None = None,
    prints_ids: bool = True,
    **needs: Any,
) -> range:
    """Queue jobs, see that they get started, and return their numbers. `needs` are `Options`."""
    from governor.batch import array as arrays
    from governor.batch import gpu_check, job_file, submission
    from governor.batch.store.directory import Directory
    from governor.batch.store.job import Options, Submission

    if bool(command) == (file is not None):
        raise Problem("give either a command or --file", status=2)
    if array is not None and not command:
        raise Problem("--array needs a command, not --file", status=2)
    options = Options(submission.checked_name(name), **needs).checked()
    items = [] if array is None else arrays.values(array)
    if command:
        argv = [os.fsencode(word) for word in command]
        commands = arrays.commands(argv, items) if items else [argv]
        for program in dict.fromkeys(each[0] for each in commands):
            submission.check_program(program)
    else:
        commands, options.shell = _read_file(file or ""), job_file.bash()
        options.has_lines = True
    if (visible := os.environb.get(protocol.VISIBLE_GPUS)) is not None:
        options.visible_gpus = visible[: protocol.MAX_VISIBLE].decode(errors="replace")
    gpu_check.check(options, map(b"\0".join, commands))
    conditions = after, after_any, at, at_once
    wanted = Submission(commands, submission.working_directory(), options, items, *conditions)
    numbers = submission.submit(directory := Directory(), wanted)
    notes = submission.start(directory)
    if prints_ids:
        sys.stdout.write("".join(f"b{number}\n" for number in numbers))
    for note in notes:
        say(note)
    return numbers
