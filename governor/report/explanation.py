"""Putting into sentences what governor did to jobs, and ordering those by how much they matter."""

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Literal, get_args

from msgspec import Struct

from governor.core import programs, text
from governor.core.job import KERNEL_KILLED, OOMD_KILLED, OUT_OF_MEMORY, Delay, Rival
from governor.report.view import Ended, Pending

NOTABLE_S = 1.0  # a shorter wait is how jobs take turns, and trips no timeout
NOTABLE_MEMORY = 100 * 2**20  # bytes; a smaller job is in the way only with what it may grow into
WAITED_FOR = {
    "cpus": "a CPU",
    "budgets": "a CPU",
    "memory": "memory",
    "places": "its turn",
    "gpus": "a GPU",
}

Job = Pending | Ended
# The gravest first. A job is "stopped" for its own memory, and "killed" by others while it waits.
Kind = Literal["ended", "stopped", "killed", "waiting", "failed", "waited", "none"]
KINDS = get_args(Kind)


class Event(Struct):
    """What happened to one job, or in the same way to several."""

    time: float
    kind: Kind
    here: bool  # in the caller's terminal
    ids: list[int | str]
    program: str
    folder: str | None
    seconds: float  # the longest wait
    delay: Delay | None
    text: str


def _lost(job: Job) -> float:
    return job.waited + job.frozen


def kind_of(job: Job) -> Kind:
    if isinstance(job, Ended) and job.outcome == OUT_OF_MEMORY:
        return "ended"
    if job.cause:
        return "ended" if job.oom_killed else "stopped"
    if isinstance(job, Pending) and job.state in ("queued", "frozen", "held"):
        return "waiting"
    if _lost(job) < NOTABLE_S:
        return "none"
    if isinstance(job, Ended) and job.outcome.startswith(("killed while", "gave up")):
        return "killed"
    # A compiler has no timeout, so its failure is its own. A batch job's clock stops as it waits.
    has_deadline = not (programs.is_build_step(job.argv[0]) or job.batch)
    has_failed = isinstance(job, Ended) and job.outcome == "failed"
    return "failed" if has_failed and has_deadline else "waited"


def short_path(folder: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    return "~" + folder[len(home) :] if home and f"{folder}/".startswith(f"{home}/") else folder


def _rival(rival: Rival) -> str:
    if rival.folder is None:
        return f"another user's {rival.program}"
    return f"{rival.program} in {short_path(rival.folder)}"


def _why(job: Job) -> str:
    """Return what follows `waited 9.0s`."""
    if job.held > _lost(job) / 2:
        return ", because it was held with `governor ctl freeze`"
    if (delay := job.delay) is None:
        return ""
    what = f" for {WAITED_FOR[delay.resource]}" if delay.resource in WAITED_FOR else ""
    rivals, reason = delay.in_the_way, delay.reason
    reason += f"; {text.leftovers(delay.leftovers)}" if delay.leftovers else ""
    if not rivals:
        return f"{what} ({reason})"
    if delay.resource == "memory" and (size := rivals[0].memory or 0) >= NOTABLE_MEMORY:
        grown = f"{_rival(rivals[0])} had grown to {text.size(size)}"
        beside = f", beside {Rival.listed(rivals[1:])}" if rivals[1:] else ""
        return f"{what}, because {grown}{beside} ({reason})"
    names = dict.fromkeys(
        "its own build" if each.build == job.build else _rival(each) for each in rivals
    )
    return f"{what}, behind {' and '.join(list(names)[:2])} ({reason})"


def _fate(job: Job) -> str:
    if isinstance(job, Pending):
        return f"It is {job.state} now."
    if job.signal:
        return f"It ended with {text.signal_name(job.signal)}."
    if job.exit_status is None:
        return f"Its outcome was `{job.outcome}`."
    return f"It exited with status {job.exit_status}."


def _sentence(words: str) -> str:
    return words[:1].upper() + words[1:].rstrip(".") + "."


def _story(kind: Kind, job: Job, count: int) -> str:
    """Tell of a job, which waited longest of `count` like it."""
    who = job.program + (f" ({count} jobs)" if count > 1 else "")
    who += f" in {short_path(job.folder)}" if job.folder else ""
    who += f", run by {job.user}," if job.uid != os.geteuid() else ""
    long = ("up to " if count > 1 else "") + text.duration(_lost(job))
    is_frozen = job.frozen - job.held > job.waited
    waited = f"{who} {'was frozen and waited' if is_frozen else 'waited'} {long}{_why(job)}."
    match kind:
        case "ended" if job.cause.endswith((KERNEL_KILLED, OOMD_KILLED)):
            return f"{who} ran out of memory. {job.cause}"
        case "ended" if not (isinstance(job, Ended) and job.outcome == OUT_OF_MEMORY):
            return f"{who} had a process ended by governor. {_sentence(job.cause)} {_fate(job)}"
        case "ended" if job.cause:
            return f"{who} was ended by governor. {_sentence(job.cause)}"
        case "ended":
            size = text.size(job.peak_memory)
            return f"{who} was ended by the kernel's OOM killer, not by governor, at {size}."
        case "stopped":
            return f"{who} was frozen for {long}. {_sentence(job.cause)} {_fate(job)}"
        case "waiting":
            why = _why(job) or f" ({job.reason})"
            return f"{who} has waited {long} so far{why}. It is not hung."
        case "killed" if isinstance(job, Ended) and job.outcome.startswith("gave up"):
            return f"{waited} Its --timeout passed, so it never ran."
        case "killed":
            advice = "That was not a failure of its own; run it again."
            return f"{waited} Something killed it meanwhile, such as a timeout or Ctrl-C. {advice}"
        case "failed":
            return f"{waited} {_fate(job)} If it timed out, the wait may be why; run it again."
        case "waited":
            return waited
    lost = f"waited only {long}" if _lost(job) >= 0.05 else "did not wait"
    return f"{who} {lost}. {_fate(job)}"


def moment_of(job: Job) -> float:
    return job.ended if isinstance(job, Ended) else time.time()


def _likeness(job: Job) -> object:
    """Return what jobs have in common if one sentence can tell of them all."""
    cause = re.sub(r"[\d.]+ [MG]iB", "", job.cause.partition(" Memory is also")[0])
    end = job.cause and (job.cause.endswith(KERNEL_KILLED), isinstance(job, Ended) and job.outcome)
    return job.uid, job.program, job.folder, cause, end, job.held > _lost(job) / 2


def summary(jobs: list[Job]) -> str:
    """Count what governor has done. It cannot know what would have happened without it."""
    ran = [job for job in jobs if job.ran]
    compilers = [job for job in ran if programs.is_build_step(job.argv[0]) and not job.batch]
    said = []
    if compilers:
        crowds = [job.crowd for job in compilers if job.crowd] or [(0, 0)]
        at_once, asked = map(max, zip(*crowds, strict=True))
        crowd = f", at most {at_once} at once" * (at_once > 0 and len(compilers) > 1)
        crowd += f" of the {asked} that were asked for" * (asked > at_once > 0)
        said.append(f"{text.count(len(compilers), 'compiler')} ran{crowd}.")
    if others := len(ran) - len(compilers):
        said.append(f"{text.count(others, 'other job' if compilers else 'job')} ran.")
    kinds = Counter(map(kind_of, jobs))
    waited = sum(_lost(job) >= NOTABLE_S and kind_of(job) not in KINDS[:2] for job in jobs)
    for count, what in (
        (waited, "waited for a second or more"),
        (kinds["stopped"], "had to stop for memory"),
        (kinds["ended"], "ran out of memory"),
    ):
        said += [f"{text.count(count, 'job')} {what}."] * bool(count)
    return " ".join(said) or "no job has run."


def events(jobs: Iterable[Job], is_here: Callable[[Job], bool]) -> list[Event]:
    """Describe jobs. What governor stopped comes first, and then the caller's own terminal."""
    alike: defaultdict[tuple[Kind, bool, object], list[Job]] = defaultdict(list)
    for job in jobs:
        kind = kind_of(job)
        alike[kind, is_here(job), _likeness(job)].append(job)
    found = []
    for (kind, here, _), group in alike.items():
        job, when = max(group, key=_lost), max(map(moment_of, group))
        about = job.program, job.folder, round(_lost(job), 3), job.delay
        story = _story(kind, job, len(group))
        found.append(Event(round(when, 2), kind, here, [each.id for each in group], *about, story))
    return sorted(found, key=_order)


def is_grave(event: Event) -> bool:
    return event.kind in ("ended", "stopped")


def _order(event: Event) -> tuple[float, ...]:
    if is_grave(event):
        return 0, not event.here, KINDS.index(event.kind), -event.time
    if event.here:  # whoever asks has just seen something go wrong
        return 1, event.kind != "waiting", -event.time
    return 2, KINDS.index(event.kind), -event.seconds
