"""Refusing at once a batch job that could never have the GPUs that it asks for."""

import os
import time
from collections.abc import Iterable

from governor.batch.job import Options
from governor.core.errors import Problem
from governor.core.gpu import Ask
from governor.jobs import api

POLL_S = 0.02


def _refusal_without_daemon(ask: Ask, programs: list[str]) -> str:
    """Judge as the daemon will that is about to be started."""
    from governor.config import loading, paths
    from governor.kernel import gpu_driver

    settings = loading.load(paths.default_config(), False, {})
    if settings.may_overflow(programs, os.geteuid(), [os.getegid(), *os.getgroups()]):
        return ""
    return gpu_driver.read_once().refusal(ask)


def check(options: Options, commands: Iterable[bytes]) -> None:
    """Each command is given with its NULs."""
    if not options.gpu_count:
        return
    visible = options.visible_gpus
    ask = Ask(options.gpu_count, options.gpu_memory or 0, visible)
    names = {options.program(command).decode(errors="replace")[:255] for command in commands}
    programs = sorted(names)[: api.MAX_NAMES]
    try:
        # The daemon answers with nothing until it has read the driver, or has given up on it.
        while (cause := api.ask(api.Request("gpus", names=programs, gpus=ask))) is None:
            time.sleep(POLL_S)
    except api.NoDaemon:
        cause = _refusal_without_daemon(ask, programs)
    if cause:
        raise Problem(cause)
