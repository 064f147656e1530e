import sys

from governor.api import api
from governor.batch.store import lock_holders
from governor.batch.store.directory import Directory
from governor.core.errors import Problem


def top() -> None:
    """Watch workspaces and jobs live, and act on them.

    \b
    Example:
      governor top
    """
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Problem("`top` needs a terminal; use `governor ps` in a script")
    if not Directory().exists():  # batch jobs can be shown with no daemon
        api.status()

    from governor.cli.dashboard.app import Top

    with lock_holders.unstoppable():  # its threads use the store
        Top().run()
