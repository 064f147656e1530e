"""Where an OOM kill takes more than its victim: `memory.oom.group`, and systemd's OOMPolicy."""

import os
import re
from pathlib import Path

from governor.jobs import job_cgroups
from governor.shim import files
from governor.systemd import homes, job_tree, manager

UNIT = re.compile(r"(?P<path>.*/(?P<name>[^/]+\.(scope|service)))(/|$)")
USERS_MANAGER = re.compile(r"/user@(\d{1,10})\.service/")


def has_others(directory: str, pids: set[int]) -> bool:
    return not pids.issuperset(job_cgroups.pids_in(directory))


def is_killed_whole(directory: Path) -> bool:
    return files.read(f"{directory}/memory.oom.group").strip() == b"1"


def unit_around(directory: str) -> str | None:
    """Return the cgroup of the unit whose OOMPolicy applies here, unless it is one of ours."""
    found = UNIT.match(directory) if homes.is_possible() else None
    return found["path"] if found and not job_tree.SCOPE.fullmatch(found["path"]) else None


def is_stopped_by_a_kill(unit: str) -> bool:
    """Ask systemd whether it stops a unit that has lost a process to the OOM killer. It blocks."""
    user = USERS_MANAGER.search(unit)
    try:
        with manager.connect(int(user[1]) if user else None) as systemd:
            # Before systemd 253 a scope may have no such setting, and then goes on.
            policy = systemd.unit(os.path.basename(unit)).get("OOMPolicy", "continue")
    except (OSError, TypeError, ValueError):
        return True
    return bool(policy != "continue")
