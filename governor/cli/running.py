"""Running a command, so that every failure becomes a line and an exit status."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from governor.batch.store import lock_holders
from governor.core import text
from governor.core.errors import Problem


def say(line: str) -> None:
    print(f"governor: {text.printable(line)}", file=sys.stderr)


def confirm(question: str, otherwise: str) -> None:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Problem(otherwise)


def status_of(command: Callable[[], object]) -> int:
    lock_holders.accept_nudges()
    try:
        status = command()
        sys.stdout.flush()
    except Problem as problem:
        for line in str(problem).splitlines():
            say(line)
        return problem.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `governor queue | head`
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        say(f"{error}; `governor doctor` may say more")
        with suppress(OSError):  # if the output is what failed, Python would say so again
            sys.stdout.close()
        return 1
    return status if isinstance(status, int) else 0
