"""The jobs that a command names: those of the daemon by pid, and batch jobs by id or name."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from governor.api import api
from governor.api.api import Operation, Request
from governor.batch.store.directory import Directory
from governor.cli.common import print_json
from governor.core import text
from governor.core.errors import Problem
from governor.linux import users
from governor.report import view


class Selection(NamedTuple):
    request: Request
    batch: list[str]  # ids and names


@dataclass
class Touched:
    """The jobs that a command has acted on."""

    batch: list[int] = field(default_factory=list)
    others: list[int | str] = field(default_factory=list)  # the ids that the daemon has given
    unnamed: int = 0  # the rest, such as those in other users' backlogs

    def __len__(self) -> int:
        return len(self.batch) + len(self.others) + self.unnamed


def print_touched(touched: Touched, done: str, as_json: bool) -> None:
    if as_json:
        print_json({"jobs": len(touched)})
        return
    parts = [text.batch_ids(touched.batch), *map(str, touched.others)]
    if touched.unnamed and any(parts):
        parts.append(f"and {touched.unnamed} more")
    listed = ", ".join(filter(None, parts))
    print(f"{done} {text.count(len(touched), 'job')}{listed and ': '}{listed}")


def owned_id(word: str) -> tuple[int, str] | None:
    """Return the owner and the id of a batch job that is given as in `alice/b7`."""
    if found := re.fullmatch(r"\s*([^/]+)/(b[0-9]{1,18})\s*", word):
        with suppress(ValueError):  # then it is a name
            return users.existing_uid(found[1]), found[2]
    return None


def selection(
    operation: Operation,
    ids: list[str] | None,
    everything: bool = False,
    user: str | None = None,
    builds: list[int] | None = None,
) -> Selection:
    if not (ids or everything or user or builds):
        raise Problem("no job was named; give ids, --build, --workspace, --user or --all", status=2)
    uid = users.uid_of(user) if user else None
    chosen = Selection(Request(operation, [], everything, uid, builds or []), [])
    for word in ids or []:
        if re.fullmatch(r"\s*[0-9]{1,10}\s*", word):
            chosen.request.ids.append(int(word))
        elif (owned := owned_id(word)) and owned[0] != os.geteuid():
            chosen.request.batch.append("{}/{}".format(*owned))
        elif owned:
            chosen.batch.append(owned[1])
        else:
            chosen.batch.append(word.strip() if re.fullmatch(r"\s*b[0-9]+\s*", word) else word)
    return chosen


def _ask_daemon(request: Request) -> Touched:
    reply = api.exchange(request)
    return Touched([], reply.ids, reply.result - len(reply.ids))


def _find_batch_jobs(chosen: Selection, directory: Directory) -> None:
    """Take a number for the name of batch jobs, if it is one and no job has it as its id.

    For `rm`, a batch job's pid also stands for its id, since the daemon knows no `--kill-after`.
    """
    from governor.batch.store import store

    request, labels = chosen.request, {job.pid: job.batch for job in view.queue()}
    with suppress(Problem), store.opened(directory) as jobs:
        offered = jobs.offered() if request.operation == "rm" else {}
        words = {n: str(n) for n in request.ids if n not in labels and jobs.groups.members(str(n))}
        given = [*request.ids, *request.builds]  # a batch job is a build too
        words |= {n: f"b{offered[k]}" for n in given if (k := labels.get(n) or "") in offered}
        chosen.batch.extend(words.values())
        request.ids = [pid for pid in request.ids if pid not in words]
        request.builds = [pid for pid in request.builds if pid not in words or pid not in labels]


def carry_out(chosen: Selection) -> Touched:
    request, directory = chosen.request, Directory()
    if (request.ids or request.builds) and directory.exists():
        _find_batch_jobs(chosen, directory)
    all_own = request.uid == os.geteuid() or (request.everything and request.uid is None)
    if not (chosen.batch or (all_own and directory.exists())):
        return _ask_daemon(request)

    from governor.batch.control import Control

    control, touched = Control(directory, None if all_own else chosen.batch), Touched()
    is_named = (
        request.ids or request.batch or request.builds or request.uid not in (None, os.geteuid())
    )
    is_for_daemon = is_named or (all_own and api.answers())
    is_daemon_first = all_own and request.operation == "thaw"  # an admin's starts all that it has
    if not is_daemon_first:
        control.carry_out(request.operation, request.position)
        request.labels += [] if all_own else [job.label for job in control.for_daemon]
    if is_for_daemon or control.for_daemon:
        try:
            touched = _ask_daemon(request)
        except Problem as problem:
            control.problems.append(str(problem))
    if is_daemon_first:
        control.carry_out("thaw")
    if control.problems:
        raise Problem("\n".join(control.problems))
    touched.batch = control.done
    return touched
