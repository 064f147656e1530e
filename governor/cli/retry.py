from typing import Annotated

import typer

from governor.batch.directory import Directory
from governor.cli.common import BatchIds, Json, say
from governor.cli.selection import Touched, print_touched
from governor.core.errors import Problem


def retry(
    ids: BatchIds = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Every job that failed, timed out or was interrupted.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Queue batch jobs again, under the same ids.

    The jobs that were skipped because of them come back too.

    \b
    Example:
      governor retry --failed
    """
    from governor.batch import control, submission
    from governor.batch.job import number_of

    if not (ids or failed):
        raise Problem("no job was named; give ids or --failed", status=2)
    directory = Directory()
    submission.check_place(directory)
    jobs = control.retry(directory, [number_of(word) for word in ids or []], failed)
    for note in submission.start(directory) if jobs else []:
        say(note)
    print_touched(Touched([job.number for job in jobs]), "queued", as_json)
