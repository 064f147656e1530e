from governor.batch.store.directory import Directory
from governor.cli.common import BatchIds, Json
from governor.cli.selection import Touched, print_touched
from governor.core import text
from governor.core.errors import Problem


def clean(ids: BatchIds = None, as_json: Json = False) -> None:
    """Delete ended batch jobs and their output.

    With no id, it deletes all of yours.

    \b
    Example:
      governor clean b1
    """
    from governor.batch.store import database, store
    from governor.batch.store.job import ENDED

    directory = Directory()
    with database.using_reserve(directory), store.opened(directory) as jobs:
        choice = jobs.groups.choose(ids or [], with_replaced=True)
        chosen = jobs.named(choice.numbers) if ids else jobs.in_state(*ENDED)
        deleted = jobs.forget(chosen)
    expected = choice.by_id | {job.number for job in chosen if job.result and ids}
    kept = expected.difference(deleted)
    if deleted or not kept:
        print_touched(Touched(deleted), "deleted", as_json)
    if kept:
        raise Problem(
            f"kept {text.batch_ids(kept)}: "
            "a job is kept until it has ended, and while another job comes after it"
        )
