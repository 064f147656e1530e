from governor.cli.batch import quick_wait
from governor.cli.common import BatchIds


def wait(ids: BatchIds = None) -> None:
    """Wait for these batch jobs, or all of yours.

    Exits with 0 only if all have succeeded.

    \b
    Examples:
      governor wait b1 b2
      governor wait sweep
    """
    quick_wait.wait_for(ids or [])
