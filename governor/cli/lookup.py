"""Finding the jobs that some words name, to show them."""

import os
from collections.abc import Sequence

from governor.batch.store.directory import Directory
from governor.cli.selection import owned_id
from governor.core.errors import Problem
from governor.report import view
from governor.report.view import Ended, Pending, View


def _is_named(job: View, word: str) -> bool:
    return word in (str(job.pid), str(job.id))


def jobs(words: Sequence[str], with_ended: bool) -> list[Pending | Ended]:
    """A word is a pid, or a batch job's id or name."""
    from governor.batch import views
    from governor.batch.store import store

    directory, known = Directory(), view.queue()
    found: list[Pending | Ended] = []
    own = []
    for word in dict.fromkeys(word.strip() for word in words):
        owner, id_ = owned_id(word) or (os.geteuid(), word)
        job: Pending | Ended | None = next((job for job in known if _is_named(job, word)), None)
        if job is None and (owner != os.geteuid() or word.isdecimal()):
            with store.opened(directory) as stored:
                is_name = bool(stored.groups.members(word))
            job = (
                None
                if is_name
                else next((j for j in view.history()[::-1] if _is_named(j, word)), None)
            )
            if not (job or is_name):
                raise Problem(f"there is no job {word}; `governor queue` and `history` list them")
        if job is None:
            own.append(id_)
        elif job.is_own_batch_job:
            own.append(str(job.id).rpartition("/")[2])
        elif with_ended or isinstance(job, Pending):
            found.append(job)
    return found + (views.named(directory, own, known, with_ended) if own else [])
