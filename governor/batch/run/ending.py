"""Ending a batch job, with or without its supervisor."""

import os
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from governor.api import api
from governor.batch.store.attempt import Attempt, Refusal, Start
from governor.batch.store.job import BatchJob, State
from governor.core.errors import Problem
from governor.linux import helpers, polling, proc
from governor.linux.endings import DYING_S, KILL_AFTER_S, Ending

REMOVE = signal.SIGUSR1  # to a supervisor: its job may have got a `Refusal`, and its turn is over
SERVERS = re.compile(rb"-m governor( runner| daemon|\.jobs\.anchor)\b")


def kill_after(job: BatchJob) -> float:
    return KILL_AFTER_S if job.options.kill_after is None else job.options.kill_after


def over_within(job: BatchJob) -> float:
    return kill_after(job) + DYING_S


def begin(
    job: BatchJob,
    pid: int,
    state: State,
    spools: list[Path] | None,
    roots: Callable[[], list[proc.Process]],
) -> Ending:
    """Signal `roots` and all below, but for a runner, daemon or anchor that started there."""

    def is_inside(_: proc.Process, child: proc.Process) -> bool:
        words = proc.arguments(child.pid, 4096)
        is_ours = SERVERS.match(b" ".join(words[2:5])) or helpers.UNDERSTUDY in words
        return child.pid == pid or not is_ours

    def find(left: list[proc.Process]) -> list[proc.Process]:
        return [p for p in proc.with_descendants(roots() + left, is_inside) if p.pid != os.getpid()]

    outcome: api.Ending = "timed out" if state is State.TIMED_OUT else "removed"
    with suppress(Problem):  # the daemon's history would otherwise call it a failure
        api.ask(
            api.Request("ending", ids=[pid], outcome=outcome, kill_after=kill_after(job)),
            spools,
        )
    ending = Ending(os.geteuid(), find, kill_after=kill_after(job))
    ending.send(signal.SIGTERM, signal.SIGCONT)
    return ending


def end_alone(job: BatchJob, start: Start, state: State, spools: list[Path] | None = None) -> None:
    """End a job that has no supervisor. It leads a Unix session, which its orphans keep."""
    pid = start.process[0]
    ending = begin(
        job, pid, state, spools, lambda: [p for p in proc.everything() if p.session == pid]
    )
    polling.until(ending.is_over, over_within(job))


def remove(attempt: Attempt) -> Start | None:
    """Have a job removed. Returns its start if no supervisor will end it, so the caller must.

    The note says which job is meant, since its supervisor may have gone on to another.
    """
    with suppress(OSError):  # it has been settled, or someone else is ending it too
        attempt.write(Refusal(State.REMOVED, ""))
    start = attempt.read(Start)  # if it is yet to come, the supervisor finds the note by itself
    if not (start and start.is_alive()):
        return None
    if attempt.has(Refusal) and proc.find(*start.supervisor):
        proc.send(*start.supervisor, REMOVE)
        return None
    return start
