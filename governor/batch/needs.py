"""Refusing a batch job that could never have its GPUs, or is over its owner's budget."""

import atexit
import time
from collections.abc import Iterable

from governor.api import api
from governor.batch.store.job import Options
from governor.core.errors import Problem
from governor.core.workspace import Budget

POLL_S = 0.02


def check(options: Options, commands: Iterable[bytes]) -> None:
    """Each command is given with its NULs."""
    ask = options.gpu_ask
    needs = Budget.needed(options.memory, options.cpus, ask.count if ask else 0, options.time_limit)
    if needs == Budget():
        return
    if not api.answers():
        if not ask:  # a later daemon keeps it to its budget
            return
        from governor.api.link import Link

        (link := Link(api.Request("shell"))).connect()
        atexit.register(link.close)  # by then the runner is on its way to the daemon
    names = {options.program(command).decode(errors="replace")[:255] for command in commands}
    programs = sorted(names)[: api.MAX_NAMES]
    # The daemon answers with nothing until it has read the driver, or has given up on it.
    while (cause := api.ask(api.Request("gpus", names=programs, gpus=ask, budget=needs))) is None:
        time.sleep(POLL_S)
    if cause:
        raise Problem(cause)
