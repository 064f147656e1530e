import codecs
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from governor.batch.store.directory import Directory
from governor.cli.common import BatchIds
from governor.cli.running import say
from governor.core import text
from governor.core.errors import Problem

if TYPE_CHECKING:
    from governor.batch.store.job import BatchJob


def _for_terminal() -> Callable[[bytes], bytes]:
    """Return a function that escapes what could drive a terminal, but keeps the layout."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def convert(chunk: bytes) -> bytes:
        shown = re.sub(r"[^\t\r\n]+", lambda run: text.printable(run[0]), decoder.decode(chunk))
        return shown.encode()

    return convert


def _heading(job: "BatchJob") -> str:
    command = text.command(word.decode(errors="backslashreplace") for word in job.argv)
    outcome = f" {text.printable(job.result.describe())}" if job.result else ""
    return f"==> {job.id}{outcome}: {command} <=="


def show(
    jobs: list["BatchJob"],
    tail: int | None,
    follow: bool,
    has_headings: bool,
    tells_outcome: bool = True,
) -> None:
    from governor.batch import inside, logs
    from governor.batch.store import store

    directory, last = Directory(), b"\n"
    if follow and jobs:
        with store.opened(directory) as opened:
            inside.put_first(opened, [job.number for job in jobs])
    convert = _for_terminal() if sys.stdout.isatty() else bytes

    def write(chunk: bytes) -> None:
        nonlocal last
        last = chunk[-1:]
        sys.stdout.buffer.write(convert(chunk))
        sys.stdout.buffer.flush()

    for job in jobs:
        if has_headings:
            write(b"\n" * (last != b"\n") + f"{_heading(job)}\n".encode())
        now, has_started = logs.copy(directory, job.number, write, tail, follow)
        if has_headings or not tells_outcome:
            continue
        if now.result and now.result.reason:
            say(f"{job.id} {now.result.describe()}")
        elif not (now.result or has_started):
            say(f"{job.id} has not started; --follow waits for it")


def log(
    ids: BatchIds = None,
    follow: Annotated[
        bool, typer.Option("-f", "--follow", help="Keep printing until each job ends.")
    ] = False,
    tail: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Only the last N lines of each.")
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only the jobs that failed.")] = False,
) -> None:
    """Print batch jobs' output: stdout and stderr together.

    \b
    Examples:
      governor log b1 --follow
      governor log --failed --tail 5 sweep
    """
    from governor.batch.store import store
    from governor.batch.store.job import FAILURES

    if not (ids or failed):
        raise Problem("no job was named; give ids, names or --failed", status=2)
    with store.opened(Directory()) as jobs:
        chosen = jobs.named(jobs.groups.choose(ids).numbers) if ids else jobs.current(*FAILURES)
    chosen = [job for job in chosen if job.state in FAILURES or not failed]
    if not chosen:
        say("no such job has failed")
    show(chosen, tail, follow, has_headings=failed or len(chosen) > 1)
