import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from governor.api import api
from governor.batch.store.directory import Directory
from governor.cli import moments
from governor.cli.common import Json, clock_time, parsed, print_json
from governor.cli.completion import job_ids
from governor.core import text
from governor.core.errors import Problem
from governor.linux import proc
from governor.report import view
from governor.shim import protocol
from governor.workspaces import terminals
from governor.workspaces.views import ProcessView

if TYPE_CHECKING:
    from governor.report.explanation import Event, Job

LATELY_S = 86400.0
PAST = partial(moments.read, is_past=True)
TITLE = 60  # characters of a command
MOST_STORED = 5000  # batch jobs, as many as the daemon remembers
LINES = 8  # under each heading


def _here() -> "tuple[str, Callable[[Job], bool]]":
    """Return a word for where we are, and the test. A sandbox may hide our terminal from us."""
    us, shell = proc.find(os.getpid()), os.environ.get(protocol.SHELL_MARK.decode(), "")
    session = terminals.session_of(us, proc.ancestors(us)) if us else 0
    if ours := {session, shell if shell.isdecimal() else 0} - {0}:
        return "terminal", lambda job: not ours.isdisjoint((job.terminal, job.shell))
    directory = proc.working_directory(os.getpid()).rstrip("/")
    return "directory", lambda job: f"{job.folder}/".startswith(f"{directory}/")


def _stored(words: list[str], since: float, known: "list[Job]") -> "list[Job]":
    """Return the batch jobs that the daemon has yet to hear of, has forgotten, or never saw."""
    from governor.batch import views

    if not (directory := Directory()).exists():
        return []
    stored: list[Job] = []
    with suppress(Problem):  # the word is no id or name of theirs
        stored += views.history(directory, words, limit=MOST_STORED, since=since)
        stored += views.named(directory, words, [], with_ended=False) if words else []
    ids = {_short_id(job) for job in known if job.is_own_batch_job}
    return [job for job in stored if job.id not in ids]


def _short_id(job: "Job") -> str:
    return str(job.id).rpartition("/")[2] if job.is_own_batch_job else str(job.id)


def _chosen(word: str, jobs: "list[Job]") -> "list[Job]":
    """Return the latest job with this id, or the jobs of this build or name."""
    own = [job for job in jobs if job.folder is not None]
    named = [job for job in own if word in (str(job.id), str(job.pid), _short_id(job))]
    group = [job for job in own if job.is_own_batch_job and job.name == word]
    if found := named[-1:] or [job for job in own if str(job.build) == word] or group:
        return found
    if other := next((job for job in jobs if word in (str(job.id), str(job.pid))), None):
        raise Problem(f"job {word} is another user's {other.program}")
    raise Problem(f"governor knows of no job, build or process {word}; see `governor history`")


def _print(events: "list[Event]", most: int | None = None) -> None:
    for event in events[:most]:
        print(f"{clock_time(event.time)} {text.printable(event.text)}")
    if most and len(events) > most:
        print(f"And {len(events) - most} more, which --json lists.")


def _opening(jobs: "list[Job]", since: float, is_default: bool, history: list[view.Ended]) -> str:
    from governor.report import explanation
    from governor.report.history import MAX_ENTRIES

    if len(history) >= MAX_ENTRIES and history[-MAX_ENTRIES].ended > since:  # it has dropped some
        since, is_default = history[-MAX_ENTRIES].ended, False
    return f"Since {'yesterday' if is_default else clock_time(since)}: {explanation.summary(jobs)}"


def _process(word: str) -> ProcessView | None:
    """Ask what governor does with a process that is still running."""
    with suppress(Problem):  # there is no daemon, or it cannot be asked from here
        if word.isdecimal() and len(word) < 10:
            return msgspec.convert(api.ask(api.Request("process", [int(word)])), ProcessView | None)
    return None


def _jobs_of(process: ProcessView, jobs: "list[Job]") -> "list[Job]":
    """Return its own job, or else those of its command and its build."""
    inside = set(process.command.jobs if process.command else ())
    jobs = [job for job in jobs if job.started >= process.started - 1]  # its pid may be reused
    own = [job for job in jobs if job.pid == process.pid]
    return own[-1:] or [job for job in jobs if job.pid in inside or job.build == process.pid]


def _about(process: ProcessView) -> str:
    who = f"{process.program} (pid {process.pid})"
    if process.is_anothers:
        raise Problem(f"process {process.pid} is another user's {process.program}")
    if (command := process.command) is None:
        return f"{who} is not governed, as {process.why_outside}."
    is_first = command.id == process.pid
    what = f"the command `{text.shortened(['', command.title], TITLE)[1]}`"
    what = (
        f"Pid {process.pid} is {what}"
        if is_first
        else f"{who} is part of {what} (pid {command.id})"
    )
    by = f", and was started by {command.agent}" if command.agent else ""
    left = " It is a leftover, which `governor rm --leftovers` would end." * command.leftover
    state = (
        f"Its jobs are {command.treatment}" if command.jobs[1:] else f"It is {command.treatment}"
    )
    return f"{what} in workspace {process.workspace}{by}. {state}: {command.reason}.{left}"


def _report(events: "list[Event]", since: float, place: str) -> None:
    from governor.report.explanation import is_grave

    if grave := list(filter(is_grave, events)):
        print("\nStopped because of memory:")
        _print(grave, LINES)
    print()
    if here := [event for event in events if event.here and not is_grave(event)]:
        print(f"In this {place}:")
        _print(here, LINES)
    else:
        nothing = "nothing else" if any(event.here for event in grave) else "nothing"
        print(f"In this {place}, {nothing} has had to wait since {clock_time(since)}.")
    if elsewhere := [event for event in events if not event.here and not is_grave(event)]:
        print("\nElsewhere:")
        _print(elsewhere, LINES)


def explain(
    id_: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID]", help="Only this job, build or process.", autocompletion=job_ids
        ),
    ] = None,
    since: Annotated[
        float | None,
        parsed(PAST, "TIME", "--since", help="Such as 10m or 22:00. By default, a day."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say what governor did lately, to which command, and why.

    Run it after a timeout, or after a night away. It needs no daemon.

    \b
    Examples:
      governor explain --since 10m
      governor explain 4312
    """
    from governor.report import explanation

    queue, history, is_default = view.queue(), view.history(), since is None
    if since is None:
        since = 0.0 if id_ else time.time() - LATELY_S
    jobs: list[Job] = [*history, *queue]
    jobs = [*_stored([id_] if id_ else [], since, jobs), *jobs]
    if process := _process(id_ or ""):
        jobs = _jobs_of(process, jobs)
    elif id_:
        jobs = _chosen(id_, jobs)
    jobs = [job for job in jobs if job.folder is not None and explanation.moment_of(job) >= since]
    place, is_here = _here()
    events = explanation.events(jobs, is_here)
    events = [event for event in events if event.kind != "none" or (id_ and not process)]
    opening = text.printable(
        _about(process) if process else _opening(jobs, since, is_default, history)
    )
    if as_json:
        about = {"summary": opening, "process": process}
        print_json({"since": round(since, 2), "jobs": len(jobs), "events": events, **about})
        return
    if process or not (id_ and events):
        print(opening)
    if id_:
        _print(events)
    elif events:
        _report(events, since, place)
    elif jobs:
        print("No job waited for as long as a second, or was ended.")
