"""Telling an agent's hook what governor did to the tool call that has just ended.

A call is known by what it started: the jobs below the same agent, whose own session has ended.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from governor.core import programs
from governor.core.job import Job, State
from governor.jobs.registry import Observer, Registry
from governor.linux import proc
from governor.linux.job_control import SHELLS
from governor.report import explanation, history
from governor.report.explanation import NOTABLE_S, Kind
from governor.report.view import Ended, Pending

MAX_KEPT = 500  # ended jobs, for each user
MAX_DESCRIBED = 200  # of the jobs that still wait
START_S = 1.0  # from the end of a call until its hook asks, on a busy machine
ADVICE: dict[Kind, str] = {
    "ended": "Before you run it again, free some memory, or make it use less.",
    "stopped": "Memory is short, so run less at once.",
    "waiting": "Let it go on; if you restart it, it goes to the back of the queue.",
    "waited": "Nothing is wrong with the command, but allow for such waits in timeouts.",
}
AFTER_A_FAILURE = "If it timed out, run it again with a longer timeout before you change any code."


class Past(NamedTuple):
    job: Job
    entry: dict[str, Any]


def _is_notable(job: Job) -> bool:
    lost = sum(
        job.time_in(state, time.monotonic()) for state in (State.QUEUED, State.FROZEN, State.HELD)
    )
    return bool(job.cause or job.oom_killed or lost >= NOTABLE_S)


class Calls(Observer):
    def __init__(self, registry: Registry, describe: Callable[[Job], dict[str, Any]]) -> None:
        """`describe` gives a job as `queue` does."""
        self.registry, self.describe = registry, describe
        self.past: defaultdict[int, deque[Past]] = defaultdict(lambda: deque(maxlen=MAX_KEPT))
        self.told: WeakKeyDictionary[Job, Kind] = WeakKeyDictionary()

    def ended(self, job: Job) -> None:
        if _is_notable(job):
            self.past[job.uid].append(Past(job, history.entry_of(job)))

    def tell(self, pid: int, uid: int, duration: float | None, has_failed: bool) -> str:
        """Return a few sentences for the hook with this pid, or nothing. Nothing is told twice."""
        hook = proc.find(pid)
        above = proc.ancestors(hook) if hook else iter(())
        agent = next(
            (p for p in above if p.name not in SHELLS and not programs.is_own(p.name)), None
        )
        if agent is None:
            return ""

        def is_from_the_call(job: Job) -> bool:
            is_recent = proc.age(job.start) <= (
                math.inf if duration is None else duration + START_S
            )
            return job.uid == uid and (agent.pid, agent.start) in job.callers and is_recent

        def has_ended(job: Job) -> bool:
            """Whether its call has. Another may still be running beside the one that asks."""
            position = job.callers.index((agent.pid, agent.start))
            call = proc.find(*job.callers[position - 1]) if position else None
            return call is None or call.session == agent.session

        present = (j for j in self.registry.jobs.values() if is_from_the_call(j) and _is_notable(j))
        views: dict[Job, explanation.Job] = {
            job: msgspec.convert(msgspec.to_builtins(entry), Ended)
            for job, entry in self.past[uid]
            if is_from_the_call(job) and has_ended(job)
        }
        for job, _ in zip(present, range(MAX_DESCRIBED), strict=False):
            views[job] = msgspec.convert(msgspec.to_builtins(self.describe(job)), Pending)
        kinds = {job: explanation.kind_of(view) for job, view in views.items()}
        fresh = [views[job] for job, kind in kinds.items() if self._is_news(job, kind)]
        self.told.update(kinds)
        events = explanation.events(fresh, lambda job: True)
        if not (event := min(events, key=lambda e: explanation.KINDS.index(e.kind), default=None)):
            return ""
        advice = (
            AFTER_A_FAILURE if has_failed and event.kind == "waited" else ADVICE.get(event.kind)
        )
        return " ".join(filter(None, (event.text, advice)))

    def _is_news(self, job: Job, kind: Kind) -> bool:
        """After a job has been told of, only something graver is."""
        return explanation.KINDS.index(kind) < explanation.KINDS.index(self.told.get(job, "none"))
