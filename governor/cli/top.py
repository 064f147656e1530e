import sys

from governor import api
from governor.errors import Problem


def top() -> None:
    """Watch the load and the jobs, and act on them."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Problem("`top` needs a terminal; use `governor queue` in a script")
    api.ask(api.Request("status"))

    from governor.top.app import Top

    Top().run()
