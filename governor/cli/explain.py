import os
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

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

if TYPE_CHECKING:
    from governor.report.explanation import Event, Job

LATELY_S = 86400.0
PAST = partial(moments.read, is_past=True)
LINES = 8  # under each heading


def _here() -> "tuple[str, Callable[[Job], bool]]":
    """Return a word for where we are, and the test. A sandbox may hide our terminal from us."""
    us, shell = proc.find(os.getpid()), os.environ.get(protocol.SHELL_MARK.decode(), "")
    session = terminals.session_of(us, proc.ancestors(us)) if us else 0
    if ours := {session, shell if shell.isdecimal() else 0} - {0}:
        return "terminal", lambda job: not ours.isdisjoint((job.terminal, job.shell))
    directory = proc.working_directory(os.getpid()).rstrip("/")
    return "directory", lambda job: f"{job.folder}/".startswith(f"{directory}/")


def _chosen(word: str, jobs: "list[Job]") -> "list[Job]":
    """Return the latest job with this id, or the jobs of this build."""
    own = [job for job in jobs if job.folder is not None]
    named = [job for job in own if word in (str(job.id), (job.batch or "-").partition(".")[0])]
    if not named and word.startswith("b"):  # the daemon has yet to hear of it, or has forgotten
        from governor.batch import views

        stored: list[Job] = [*views.history(Directory(), []), *views.queue(Directory(), []).jobs]
        named = [job for job in stored if job.id == word]
    if found := named[-1:] or [job for job in own if str(job.build) == word]:
        return found
    if other := next((job for job in jobs if str(job.id) == word), None):
        raise Problem(f"job {word} is another user's {other.program}")
    raise Problem(f"governor knows of no job or build {word}; see `governor history`")


def _print(events: "list[Event]", most: int | None = None) -> None:
    for event in events[:most]:
        print(f"{clock_time(event.time)} {text.printable(event.text)}")
    if most and len(events) > most:
        print(f"And {len(events) - most} more, which --json lists.")


def _report(events: "list[Event]", since: float, seen: int, place: str) -> None:
    from governor.report.explanation import is_grave

    if not events:
        ran = f"{text.count(seen, 'job')} ran, and none" if seen else "No job"
        print(f"governor has done nothing to your commands since {clock_time(since)}.")
        print(f"{ran} waited for as long as a second, or was ended.")
        return
    if grave := list(filter(is_grave, events)):
        print("Stopped because of memory:")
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
        typer.Argument(metavar="[ID]", help="Only this job or build.", autocompletion=job_ids),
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
    Example:
      governor explain --since 10m
    """
    from governor.report import explanation

    queue, history = view.queue(), view.history()
    if since is None:
        since = 0.0 if id_ else time.time() - LATELY_S
    jobs: list[Job] = [*history, *queue]
    jobs = _chosen(id_, jobs) if id_ else jobs
    jobs = [job for job in jobs if job.folder is not None and explanation.moment_of(job) >= since]
    place, is_here = _here()
    events = explanation.events(jobs, is_here)
    events = [event for event in events if id_ or event.kind != "none"]
    if as_json:
        print_json({"since": round(since, 2), "jobs": len(jobs), "events": events})
    elif id_ and events:
        _print(events)
    else:
        _report(events, since, len(jobs), place)
