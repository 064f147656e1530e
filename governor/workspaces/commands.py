"""Which processes make up one command: a program with its workers, or a pipeline."""

import re
from collections import defaultdict
from collections.abc import Callable
from itertools import takewhile

import psutil

from governor.core import programs
from governor.core.job import Job
from governor.linux import proc
from governor.linux.job_control import BUILD_TOOLS, SHELLS

MAX_ARGUMENTS = 4096  # bytes that are compared
MAX_SIBLINGS = 64
MAX_DESCRIPTORS = 256
MOST_OF_GROWTH = 2 / 3
FAIR_PART = 1 / 5
NODE_CHANNEL = b"NODE_CHANNEL_FD="  # node's fork() sets it, and its spawn() does not


def _pattern(pid: int) -> list[bytes]:
    return [re.sub(rb"\d+", b"0", word) for word in proc.arguments(pid, MAX_ARGUMENTS)]


def is_worker(process: proc.Process) -> bool:
    """Whether a process does its parent's own work, and is not a command that the parent runs.

    In doubt it is a command, since a runaway's workers are ended with it and its agent is not.
    """
    program = proc.link(process.pid, "exe")
    if not program or program != proc.link(process.parent, "exe"):
        return False
    if program.rpartition("/")[2] in SHELLS:
        return False
    own, parents = _pattern(process.pid), proc.find(process.parent)
    if parents and parents.image == process.image:  # a fork
        return True
    if any(each.startswith(NODE_CHANNEL) for each in proc.environment(process.pid)):
        return True
    if programs.script_argv(own) or not programs.INTERPRETER.fullmatch(programs.name_of(own)):
        return False
    # One of a pool of `python -c ...`
    siblings = set(proc.children(process.parent)[-MAX_SIBLINGS:]) - {process.pid}
    return any(_pattern(pid) == own for pid in siblings)


def is_helper(process: proc.Process, argv: list[bytes], job: Job) -> bool:
    """Whether a process goes by the name of the job that it is in, with no shell in between."""
    above = takewhile(lambda each: each.pid != job.pid, proc.ancestors(process))
    return programs.name_of(argv) == job.program and all(p.name not in SHELLS for p in above)


def driver_of(process: proc.Process, may_be: Callable[[int], bool]) -> proc.Process:
    """Return the process whose worker this is, or else itself. `may_be` is asked about pids."""
    for parent in proc.ancestors(process):
        if not (may_be(parent.pid) and is_worker(process)):
            break
        process = parent
    return process


def growers(processes: list[proc.Process], growth: Callable[[int], float]) -> list[proc.Process]:
    """Return the fewest commands that account for most of some processes' growth.

    A command is left out if one that it has started has a fair part in that, as its agent may be.
    A worker that accounts for it alone is taken without the program that it works for.
    """
    pids = {process.pid for process in processes}
    grown: defaultdict[int, float] = defaultdict(float)
    rest = MOST_OF_GROWTH * (total := sum(map(growth, pids)))
    drivers = {}
    for process in processes:
        is_alone = growth(process.pid) > rest
        driver = process if is_alone else driver_of(process, pids.__contains__)
        drivers[driver.pid] = driver
        grown[driver.pid] += growth(process.pid)
    big = [pid for pid in grown if grown[pid] > FAIR_PART * total]
    above = {each.pid for pid in big for each in proc.ancestors(drivers[pid])}
    found = []
    for pid in sorted(grown, key=grown.__getitem__, reverse=True):
        if pid not in above:
            found.append(drivers[pid])
        if (rest := rest - grown[pid]) <= 0 and found:
            break
    return found


def with_descendants(
    roots: list[proc.Process], among: list[proc.Process] | None = None
) -> list[proc.Process]:
    """Add what these have started, except for the terminals that they have opened."""
    children: dict[int, list[proc.Process]] = {}
    for process in among or filter(None, map(proc.find, psutil.pids())):
        children.setdefault(process.parent, []).append(process)
    found = {root.pid: root for root in roots if proc.find(root.pid, root.start)}
    parents = list(found.values())
    for parent in parents:
        for child in children.pop(parent.pid, []):
            if child.terminal in (0, parent.terminal) and child.pid not in found:
                parents.append(found.setdefault(child.pid, child))
    return parents


def pipeline(process: proc.Process, parent: proc.Process) -> int:
    """Return the pid that has started a process's pipeline, or 0 if it is in none.

    Whoever joins two programs by a pipe keeps neither end of it.
    """
    if parent.name in BUILD_TOOLS:
        return 0
    ends = {proc.link(process.pid, f"fd/{number}") for number in (0, 1)}
    pipes = {end for end in ends if end.startswith("pipe:")}
    for name in proc.entries(f"/proc/{parent.pid}/fd")[:MAX_DESCRIPTORS] if pipes else ():
        pipes.discard(proc.link(parent.pid, f"fd/{name}"))
        if not pipes:
            break
    return parent.pid if pipes else 0
