"""Naming, filling, listing and removing jobs' cgroups."""

import errno
import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from governor.core.job import Job
from governor.linux import helpers, proc
from governor.shim import cgroup, files, locate
from governor.systemd import job_tree

MAX_PASSES = 50  # a job can fork as fast as we catch up with its processes
EXIT_PAUSE_S = 0.01  # an exiting process cannot be moved, and keeps its cgroup busy for a moment
# systemd removes a scope, and our cgroups with it, at logout. ENODEV: it went while we had it open.
GONE = (errno.ENOENT, errno.ENODEV)


def prefix(spool: Path) -> str:
    """Return how the names of a spool's cgroups begin. `spool` has no symbolic links in it."""
    return f"governor-{locate.digest(bytes(spool)).decode()}-"


def write(directory: str, name: str, content: bytes) -> None:
    """Write to a cgroup's file, unless the cgroup has gone."""
    try:
        files.write(f"{directory}/{name}", content)
    except OSError as error:
        if error.errno not in GONE:
            raise


def _walk(top: str, stop_at: str | None = None) -> list[str]:
    """List a cgroup and those below it, parents first.

    os.walk would recurse, and any user can nest cgroups a thousand deep.
    """
    directories = [top]
    for directory in directories:
        with suppress(OSError):
            is_end = stop_at is not None and os.path.basename(directory).startswith(stop_at)
            if not is_end and os.stat(directory).st_nlink > 2:  # else it has no directory inside
                with os.scandir(directory) as entries:
                    directories += [entry.path for entry in entries if entry.is_dir()]
    return directories


def _own_pids(directory: str) -> list[int]:
    return [int(pid) for pid in files.read(f"{directory}/cgroup.procs").split()]


def pids_in(top: str) -> list[int]:
    pids = []
    for directory in _walk(top):
        with suppress(OSError):  # a threaded cgroup's processes are listed by its parent
            pids += _own_pids(directory)
    return [pid for pid in pids if pid]  # 0 stands for a process in another pid namespace


def is_in(job: Job, directory: str) -> bool:
    """Whether a job is still in a cgroup. It may have put itself under a limit elsewhere."""
    return job.pid in _own_pids(directory) and proc.find(job.pid, job.start) is not None


def move_in(
    job: Job,
    source: str,
    directory: str,
    only: Collection[int] | None,
    move: Callable[[str, int], None] = job_tree.move,
) -> None:
    """Move a job into a new cgroup, with its descendants or `only` some. Moves are slow."""
    if not is_in(job, source):
        raise ProcessLookupError(job.pid)
    os.mkdir(directory, 0o755)  # one that exists could be a whole session under a forged name
    try:
        files.write(f"{directory}/cgroup.freeze", b"0")  # missing before Linux 5.2
        move(directory, job.pid)
    except OSError:
        remove_if_empty(directory)
        raise
    tried = {job.pid}
    for _ in range(MAX_PASSES if job.launched else 0):
        neighbours = set(_own_pids(source))
        neighbours.intersection_update(neighbours if only is None else only)
        if not (children := _left_behind(job, directory, neighbours - tried)):
            break
        tried.update(children)
        for pid in children:
            with suppress(OSError):  # it has ended, or is not ours to move
                move(directory, pid)


def _orphans(job: Job) -> list[int]:
    """A batch job's supervisor has adopted them, and has no other child but its understudy."""
    siblings = proc.children(job.supervisor) if job.supervisor else []
    return [pid for pid in siblings if helpers.UNDERSTUDY not in proc.arguments(pid, 4096)]


def _left_behind(job: Job, directory: str, candidates: set[int]) -> list[int]:
    members = filter(None, map(proc.find, {*pids_in(directory), *_orphans(job)}))
    family = proc.with_descendants(members, lambda _, child: child.pid in candidates)
    return [each.pid for each in family if each.pid in candidates]


def remove_if_empty(directory: str) -> bool:
    try:
        os.rmdir(directory)
    except OSError as error:
        return error.errno in GONE
    return True


def dissolve(top: str) -> None:
    """Thaw a job's cgroup, send back what is in it, and remove it. Moves can be slow."""
    write(top, "cgroup.freeze", b"0")
    for _ in range(MAX_PASSES):
        if pids_in(top):
            with suppress(FileNotFoundError):  # the parent has gone, and we with it
                job_tree.send_back(os.path.dirname(top), lambda: pids_in(top))
        removed = [remove_if_empty(directory) for directory in reversed(_walk(top))]
        if all(removed):
            return
        time.sleep(EXIT_PAUSE_S)
    os.rmdir(top)


def of_spool(spool: Path) -> Iterator[tuple[str, int, int]]:
    """Yield the directory, pid and start of every cgroup that has this spool's tag in its name."""
    mount = cgroup.mount()
    if mount is None:
        return
    for directory in _walk(os.fsdecode(mount[0]), stop_at=prefix(spool)):
        name = os.path.basename(directory)
        if found := re.fullmatch(rf"{prefix(spool)}(\d{{1,9}})-(\d+)", name, re.ASCII):
            yield directory, int(found[1]), int(found[2])
