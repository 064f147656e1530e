import shutil
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from governor.batch.directory import Directory
from governor.cli.common import say

POLL_S = 0.1


def log(
    id_: Annotated[str, typer.Argument(metavar="ID", help="A batch job, such as b12.")],
    follow: Annotated[
        bool, typer.Option("-f", "--follow", help="Keep printing until the job ends.")
    ] = False,
) -> None:
    """Print a batch job's output: stdout and stderr together, as it wrote them."""
    from governor.batch import store
    from governor.batch.job import State, number_of

    directory, number, printed = Directory(), number_of(id_), 0
    while True:
        with store.opened(directory) as jobs:
            [job] = jobs.named([number])
            is_running = job.state is State.OFFERED and jobs.attempt(job).has_started()
        if is_running or (job.result and job.result.began):  # else it is an earlier run's
            with suppress(FileNotFoundError), directory.output(number).open("rb") as output:
                output.seek(printed)
                shutil.copyfileobj(output, sys.stdout.buffer)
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
