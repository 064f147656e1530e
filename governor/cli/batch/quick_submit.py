"""The work of `submit`, and a way to reach it without typer. Scripts call it in loops."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from governor.cli import moments
from governor.cli.running import say
from governor.core import values
from governor.core.errors import Problem
from governor.shim import protocol, units

if TYPE_CHECKING:
    from governor.batch.store.job import Values

READERS: dict[str, Callable[[str], Any]] = {
    "--name": str,
    "--cpus": units.cpus,
    "--memory": values.size,
    "--time-limit": values.interval,
    "--after": str,
    "--array": str,
    "--array-from": str,
    "--file": str,
    "--at-once": values.integer(0, 10**6),
    "--after-each": str,
    "--after-any": str,
    "--at": moments.read,
    "--retries": values.integer(0, 1000),
    "--max-fails": values.integer(0, 10**6),
    "--kill-after": values.time,
    "--max-memory": values.size,
    "--gpus": units.gpus,
    "--gpu-memory": units.gpu_memory,
}
REPEATABLE = ("--array", "--after", "--after-any", "--after-each")

T = TypeVar("T")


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
        if key in found and option not in REPEATABLE:
            return None
        found[key] = [*found.get(key, []), value] if option in REPEATABLE else value
    return found | {"command": rest}


def _read_file(name: str, read: Callable[[BinaryIO, str], T]) -> T:
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            return read(file, "standard input" if name == "-" else name)
    except OSError as error:
        raise Problem(f"cannot read {name}: {error.strerror}") from None


def _expand(
    argv: list[bytes], lists: Sequence[str], file: str | None
) -> "tuple[list[list[bytes]], list[Values]]":
    """Return the commands of an array, and the values of each."""
    from governor.batch import array
    from governor.batch.run import variables
    from governor.batch.template import Template

    arrays = list(map(array.from_option, lists))
    if file is not None:
        arrays.insert(0, _read_file(file, array.from_file))
    jobs, template = array.combinations(arrays), Template(argv, dict(arrays))
    for name in template.unused:
        variable = variables.index(name).decode()
        say(f"the command has no {{{name.decode()}}}, so that value is only in ${variable}")
    return template.commands(jobs), jobs


def queue_jobs(
    command: Sequence[str] = (),
    file: str | None = None,
    array: Sequence[str] = (),
    array_from: str | None = None,
    name: str | None = None,
    at_once: int | None = None,
    after: Sequence[str] = (),
    after_any: Sequence[str] = (),
    after_each: Sequence[str] = (),
    at: float | None = None,
    prints_ids: bool = True,
    **needs: Any,
) -> range:
    """Queue jobs, see that they get started, and return their numbers. `needs` are `Options`."""
    from governor.batch import job_file, submission
    from governor.batch.needs import check
    from governor.batch.store.directory import Directory
    from governor.batch.store.job import Options, Submission

    if bool(command) == (file is not None):
        raise Problem("give either a command or --file", status=2)
    is_array = bool(array) or array_from is not None
    if is_array and not command:
        raise Problem("--array needs a command, not --file", status=2)
    if after_each and not is_array:
        raise Problem("--after-each pairs jobs by their values, so give an array too", status=2)
    options = Options(submission.checked_name(name), **needs).checked()
    items: list[Values] = []
    if command:
        argv = [os.fsencode(word) for word in command]
        commands, items = _expand(argv, array, array_from) if is_array else ([argv], [])
        for program in dict.fromkeys(each[0] for each in commands):
            submission.check_program(program)
    else:
        commands, options.shell = _read_file(file or "", job_file.commands), job_file.bash()
        options.has_lines = True
    if (visible := os.environb.get(protocol.VISIBLE_GPUS)) is not None:
        options.visible_gpus = visible[: protocol.MAX_VISIBLE].decode(errors="replace")
    check(options, map(b"\0".join, commands))
    conditions = after, after_any, after_each, at, at_once
    wanted = Submission(commands, submission.working_directory(), options, items, *conditions)
    numbers = submission.submit(directory := Directory(), wanted)
    notes = submission.start(directory)
    if prints_ids:
        sys.stdout.write("".join(f"b{number}\n" for number in numbers))
    for note in notes:
        say(note)
    return numbers
