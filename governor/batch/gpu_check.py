"""Refusing a batch job that could never have its GPUs, and a wait that keeps them from it."""

import math
import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from governor.api import api
from governor.batch.store.attempt import Start
from governor.batch.store.job import Options
from governor.batch.store.store import Store
from governor.core.errors import Problem
from governor.core.gpu import Ask
from governor.shim import protocol

POLL_S = 0.02
REPORT_EVERY_S = 1.0
ENDLESS = (
    "the job around this command has GPUs that an awaited job needs, so the wait would never end; "
    "use `governor run` here, which can borrow them"
)


class EndlessWait(Problem):
    pass


def _ask_of(options: Options) -> Ask:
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
    ask = _ask_of(options)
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


def _report(ask: Ask | None, started: list[int]) -> object:
    with suppress(Problem):  # there is no daemon, or one of an earlier release
        return api.ask(api.Request("gpu wait", ids=started, gpus=ask))
    return False


class WaitCheck:
    """A command that waits for batch jobs calls this at each look."""

    def __init__(self) -> None:
        self.due_at = time.monotonic() + REPORT_EVERY_S  # a short wait needs no daemon

    def __call__(self, jobs: Store, numbers: Collection[int], without: Collection[int]) -> None:
        if time.monotonic() < self.due_at:
            return
        self.due_at = time.monotonic() + REPORT_EVERY_S
        starts = [(job, jobs.attempt(job).read(Start)) for job in jobs.awaited(numbers, without)]
        started = [start.process[0] for _, start in starts if start]
        asks = {
            _ask_of(job.options) for job, start in starts if job.options.gpu_count and not start
        }
        if (is_endless := _report(None, started)) is None:  # this command is in no job
            self.due_at = math.inf
        elif is_endless or any(_report(ask, []) for ask in asks):
            raise EndlessWait(ENDLESS, protocol.EXIT_REFUSED)
