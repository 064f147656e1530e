"""The work of `wait`, which a script reaches without typer."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from governor.batch.store.directory import START_DAEMON, Directory
from governor.cli.running import say
from governor.core import text
from governor.core.errors import Problem
from governor.linux import polling
from governor.shim import files

if TYPE_CHECKING:
    from governor.batch.store.groups import Choice

CHECK_EVERY_S = 1.0  # that there is a runner, and that no result waits for one
MOST_STARTS = 5  # of a runner that crashes
EXIT_TIME_IS_UP = os.EX_TEMPFAIL  # not 124, which is for a job that has timed out
POLL_SHARE = 0.01  # of one CPU, however long the queue is


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int, str], None] | None]:
    """Yield a function that takes the jobs that have ended, all jobs, and a line about them."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda ended, total, line: bar.update(
            task, completed=ended, total=total, description=line, refresh=True
        )


class Signs(NamedTuple):
    """What can be told of the queue without opening it."""

    changes: bytes  # their count, from SQLite's header
    is_at_work: bool

    @classmethod
    def of(cls, directory: Directory) -> "Signs":
        changes = files.read(str(directory.database), 28)[24:]
        with suppress(OSError), os.scandir(directory.attempts) as attempts:
            return cls(changes, any(attempts))
        return cls(changes, False)


def _rest(
    directory: Directory, seen: Signs, least: float, steps: Iterator[float], deadline: float
) -> None:
    """Sleep until the last job has ended, or the store has changed and `least` has passed."""
    began = time.monotonic()
    while (slept := time.monotonic() - began) < min(max(CHECK_EVERY_S, least), deadline - began):
        now = Signs.of(directory)
        if now != seen and (slept >= least or not now.is_at_work):
            return
        time.sleep(next(steps))


def _await(directory: Directory, choice: "Choice", for_any: bool, deadline: float) -> set[int]:
    """Wait for jobs, and return the numbers of those that cannot end before this command."""
    from governor.batch import inside, views
    from governor.batch.store import store
    from governor.linux import helpers  # noqa: F401  (the package may be removed while we wait)

    message, told, numbers = START_DAEMON, "", choice.numbers
    with store.opened(directory) as jobs:
        own = inside.begin_wait(jobs, choice)
    starts, errors = 0, directory.errors.stat().st_size if directory.errors.exists() else 0
    check_wait, steps, checked_at = inside.WaitCheck(), polling.pauses(math.inf), time.monotonic()
    with _progress_bar() as show:
        while True:
            began, seen = time.process_time(), Signs.of(directory)
            # A runner that is at work stores the results, and must not have to wait for us.
            if is_check_due := time.monotonic() - checked_at >= CHECK_EVERY_S:
                checked_at = time.monotonic()
            is_late = time.monotonic() >= deadline
            with store.opened(directory, settles=is_check_due or is_late) as jobs:
                behind = inside.behind(jobs, own) - choice.by_id if own else set()
                is_over = not jobs.has_pending(numbers, behind)
                is_over |= for_any and jobs.first_ended(set(numbers) - behind) is not None
                if show or is_late:
                    figures = views.progress(jobs, numbers, without=behind)
                check_wait(jobs, numbers, behind)
            if show:
                total, left = sum(figures.values()), figures["running"] + figures["waiting"]
                show(total - left, total, views.summary(figures))
            if is_over:
                return behind
            starts += directory.resume(message) if message or is_check_due else 0
            if starts > MOST_STARTS and directory.errors.stat().st_size > errors:
                raise Problem(f"the runner of the queue keeps failing; see {directory.errors}")
            if is_late:
                raise Problem(f"the time is up: {views.summary(figures)}", EXIT_TIME_IS_UP)
            message = b""
            _rest(directory, seen, (time.process_time() - began) / POLL_SHARE, steps, deadline)
            if (obstacle := directory.obstacle()) not in ("", told):
                say(told := obstacle)


def wait_for(ids: list[str], for_any: bool = False, timeout: float | None = None) -> None:
    from governor.batch.store import store
    from governor.batch.store.job import FAILURES, PENDING, UNSUCCESSFUL, State

    directory, began = Directory(), time.time()
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    with store.opened(directory) as jobs:
        choice = jobs.groups.choose(ids)
        if for_any:
            choice.by_name.update(() if ids else jobs.numbers_in(*PENDING))
            choice.by_name.difference_update(jobs.numbers_in(State.REMOVED))
    behind = (
        _await(directory, choice, for_any, deadline) if choice.numbers or not for_any else set()
    )
    with store.opened(directory) as jobs:
        if for_any:
            if (first := jobs.first_ended(set(choice.numbers) - behind)) is None:
                raise Problem("there is no job to wait for")
            print(first.id)
            ended = [first]
        elif ids:
            ended = jobs.named(choice.numbers)
        else:  # of those that have succeeded, it only matters whether there are any
            ended = jobs.current(*UNSUCCESSFUL)
            ended += jobs.last_ended([State.FINISHED], 1 + len(behind), -math.inf)
    # A job that was removed before is no longer one of a name, or of "all of yours".
    results = {
        job.id: job.result
        for job in ended
        if job.number not in behind
        if job.result
        and (
            job.number in choice.by_id
            or job.state is not State.REMOVED
            or job.result.ended >= began
        )
    }
    bad = [(id_, result) for id_, result in results.items() if result.state is not State.FINISHED]
    if bad:
        id_, result = bad[0]
        more = f", and {text.count(len(bad) - 1, 'other job')} did not succeed" if bad[1:] else ""
        advice = "`governor history`" if more or result.reason else f"`governor log {id_}`"
        if sum(each.state in FAILURES for _, each in bad) > 1:
            advice += " and `governor log --failed --tail 5`"
        status = result.shell_status if len(results) == 1 else 1
        raise Problem(f"{id_} {result.describe()}{more}; see {advice}", status or 1)
