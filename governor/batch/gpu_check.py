"""Refusing a batch job that could never have its GPUs."""

import os
import time
from collections.abc import Iterable

from governor.api import api
from governor.batch.store.job import Options
from governor.core.errors import Problem
from governor.core.gpu import Ask

POLL_S = 0.02


def ask_of(options: Options) -> Ask:
    return Ask(options.gpu_count, options.gpu_memory or 0, options.visible_gpus)


def _refusal_without_daemon(ask: Ask, programs: list[str]) -> str:
    """Judge as the daemon will that is about to be started."""
    from governor.config import loading, paths
    from governor.gpus import gpu_driver

    settings = loading.load(paths.default_config(), False, {})
    if settings.may_overflow(programs, os.geteuid(), [os.getegid(), *os.getgroups()]):
        return ""
    return gpu_driver.read_once().refusal(ask)


def check(options: Options, commands: Iterable[bytes]) -> None:
    """Each command is given with its NULs."""
    if not options.gpu_count:
        return
    ask = ask_of(options)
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
