import codecs
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from governor.batch.directory import Directory
from governor.cli.common import say
from governor.cli.completion import batch_ids
from governor.core import text

POLL_S = 0.1
CHUNK = 2**16  # bytes


def _for_terminal() -> Callable[[bytes], bytes]:
    """Return a function that escapes what could drive a terminal, but keeps the layout."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def convert(chunk: bytes) -> bytes:
        shown = re.sub(r"[^\t\r\n]+", lambda run: text.printable(run[0]), decoder.decode(chunk))
        return shown.encode()

    return convert


def log(
    id_: Annotated[
        str,
        typer.Argument(metavar="ID", help="A batch job, such as b12.", autocompletion=batch_ids),
    ],
    follow: Annotated[
        bool, typer.Option("-f", "--follow", help="Keep printing until the job ends.")
    ] = False,
) -> None:
    """Print a batch job's output: stdout and stderr together.

    \b
    Example:
      governor log b1 --follow
    """
    from governor.batch import store
    from governor.batch.job import State, number_of

    directory, number, printed = Directory(), number_of(id_), 0
    convert = _for_terminal() if sys.stdout.isatty() else bytes
    while True:
        with store.opened(directory) as jobs:
            [job] = jobs.named([number])
            is_running = job.state is State.OFFERED and jobs.attempt(job).has_started()
        if is_running or (job.result and job.result.began):  # else it is an earlier run's
            with suppress(FileNotFoundError), directory.output(number).open("rb") as output:
                output.seek(printed)
                while chunk := output.read(CHUNK):
                    sys.stdout.buffer.write(convert(chunk))
                printed = output.tell()
            sys.stdout.buffer.flush()
        if job.result or not follow:
            break
        time.sleep(POLL_S)
        directory.resume(b"")
    if job.result and job.result.reason:
        say(f"{job.id} {job.result.describe()}")
    elif not (job.result or is_running):
        say(f"{job.id} has not started; --follow waits for it")
