"""The jobs that a command names: those of the daemon by pid, and batch jobs by id."""

import os
import re
from typing import NamedTuple

from governor.batch.directory import Directory
from governor.core.errors import Problem
from governor.jobs import api
from governor.jobs.api import Operation, Request
from governor.kernel import users


class Selection(NamedTuple):
    request: Request
    batch: list[int]


def selection(
    operation: Operation,
    ids: list[str] | None,
    everything: bool = False,
    user: str | None = None,
    builds: list[int] | None = None,
) -> Selection:
    if not (ids or everything or user or builds):
        raise Problem("no job was named; give ids, --build, --user or --all", status=2)
    uid = users.uid_of(user) if user else None
    chosen = Selection(Request(operation, [], everything, uid, builds or []), [])
    for word in ids or []:
        if not (found := re.fullmatch(r"\s*(b?)([0-9]{1,10})\s*", word)):
            raise Problem(f"{word!r} is not a job's id; give one such as 4312 or b12", status=2)
        (chosen.batch if found[1] else chosen.request.ids).append(int(found[2]))
    return chosen


def carry_out(chosen: Selection) -> int:
    """Act on the jobs, and return how many there were."""
    request, directory = chosen.request, Directory()
    all_own = request.uid == os.geteuid() or (request.everything and request.uid is None)
    if not (chosen.batch or (all_own and directory.exists())):
        return int(api.ask(request))

    from governor.batch.control import Control

    control = Control(directory, None if all_own else chosen.batch)

    def ask_daemon() -> None:
        try:
            control.count += api.ask(request)
        except Problem as problem:
            control.problems.append(str(problem))

    is_named = request.ids or request.builds or request.uid not in (None, os.geteuid())
    is_for_daemon = is_named or (all_own and api.answers())
    if all_own and request.operation == "thaw":
        if is_for_daemon:  # first: an admin's thaw starts every job that the daemon has
            ask_daemon()
        control.carry_out("thaw")
    else:
        control.carry_out(request.operation, request.position)
        request.ids += [] if all_own else control.pids
        if is_for_daemon or control.pids:
            ask_daemon()
    if control.problems:
        raise Problem("\n".join(control.problems))
    return control.count
