from governor.batch.directory import Directory
from governor.cli.common import BatchIds, Json, print_count
from governor.core.errors import Problem


def clean(ids: BatchIds = None, as_json: Json = False) -> None:
    """Delete ended batch jobs and their output.

    With no id, it deletes all of yours.

    \b
    Example:
      governor clean b1
    """
    from governor.batch import store
    from governor.batch.job import ENDED, number_of

    numbers = {number_of(word) for word in ids or []}
    with store.opened(Directory()) as jobs:
        count = jobs.forget(jobs.named(numbers) if numbers else jobs.in_state(*ENDED))
    if count < len(numbers):
        raise Problem("a job is kept until it has ended, and while another job comes after it")
    print_count(count, "deleted", as_json)
