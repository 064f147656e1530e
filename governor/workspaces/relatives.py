"""How processes belong together: as a program and its workers, or as a pipeline."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from governor.core import programs
from governor.linux import proc
from governor.linux.job_control import BUILD_TOOLS, SHELLS

MAX_ARGUMENTS = 4096  # bytes that are compared
MAX_SIBLINGS = 64
MAX_DESCRIPTORS = 256
MOST, FAIR_PART = 2 / 3, 1 / 5  # of some growth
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
    name = program.rpartition("/")[2]
    if name in SHELLS or name in BUILD_TOOLS:
        return False
    own, parents = _pattern(process.pid), proc.find(process.parent)
    is_fork = parents is not None and parents.image == process.image
    if is_fork or not programs.INTERPRETER.fullmatch(name):  # as a browser's renderers
        return True
    if any(each.startswith(NODE_CHANNEL) for each in proc.environment(process.pid)):
        return True
    if programs.script_argv(own) or not programs.INTERPRETER.fullmatch(programs.name_of(own)):
        return False
    # One of a pool of `python -c ...`
    siblings = set(proc.children(process.parent)[-MAX_SIBLINGS:]) - {process.pid}
    return any(_pattern(pid) == own for pid in siblings)


def growers(processes: list[proc.Process], gains: Mapping[int, int]) -> list[proc.Process]:
    """Return the tops of the smallest subtrees that have taken most of some processes' growth.

    A command with a fair part in it is taken without the one above it, which may be its agent.
    Workers are taken with their program, unless one of them has taken most of it alone.
    """
    pids = {process.pid for process in processes}
    children: defaultdict[int, list[proc.Process]] = defaultdict(list)
    for process in processes:
        children[process.parent if process.parent in pids else 0].append(process)
    downwards = list(children[0])
    for process in downwards:
        downwards += children[process.pid]
    grown = Counter({pid: gains.get(pid, 0) for pid in pids})  # by each subtree
    for process in reversed(downwards):
        grown[process.parent if process.parent in pids else 0] += grown[process.pid]

    def taken_alone(pid: int) -> list[proc.Process]:
        fair = (each for each in children[pid] if grown[each.pid] > FAIR_PART * grown[pid])
        return [p for p in fair if grown[p.pid] > MOST * grown[pid] or not is_worker(p)]

    found, tops = [], taken_alone(0) or children[0]
    for top in tops:
        if below := taken_alone(top.pid):
            tops += below
        else:
            found.append(top)
    return sorted(found, key=lambda each: grown[each.pid], reverse=True)


def with_descendants(roots: list[proc.Process]) -> list[proc.Process]:
    """Add what these have started, except for the terminals that they have opened."""
    return proc.with_descendants(roots, lambda parent, it: it.terminal in (0, parent.terminal))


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
