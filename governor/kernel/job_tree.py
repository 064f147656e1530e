"""The cgroup tree that jobs are moved to under systemd, and the way back from it.

    user@UID.service/governor.slice/     its weight is lowered
        governor-jobs-ORIGIN-N.scope/    one for each terminal or login, delegated to us
            keeper/                      a process that keeps the scope there between two jobs
            governor-TAG-PID-START/      a job

Root puts the scope for a login straight into `user-UID.slice`, and lowers the scope itself.
ORIGIN is the inode of the cgroup that the jobs came from, so the way back needs no record.
"""

import glob
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

from governor.kernel import manager, origins, systemd
from governor.kernel.origins import Origin, Unit
from governor.shim import files

SLICE = "governor.slice"
KEEPER = "keeper"
SCOPE = re.compile(
    rf"(?P<base>{origins.USER_SLICE}(?P<manager>/user@(?P=uid)\.service)?)"
    rf"(?(manager)/{re.escape(SLICE)})/governor-jobs-(?P<origin>\d+)-\w+\.scope"
)
RELEASED = re.compile(r"governor-released-(?P<origin>\d+)-\w+\.scope")
MAX_SLICE_DEPTH = 6  # to which a desktop nests its units, with room to spare
# A user's manager must be able to signal it. With no exec after setuid, the user cannot trace it.
KEEPER_CODE = "import os, sys; os.setuid(int(sys.argv[1])); os.write(1, b'.'); os.read(0, 1)"


def _new_name(kind: str, origin: int | str) -> str:
    return f"governor-{kind}-{origin}-{time.monotonic_ns():x}.scope"


def origin_id(origin: Origin) -> int:
    """Identify an origin. What we have released to a scope of its own keeps its first origin."""
    released = RELEASED.fullmatch(origin.unit)
    return int(released["origin"]) if released else os.stat(origin.directory).st_ino


def move(directory: str, pid: int) -> None:
    files.write(f"{directory}/cgroup.procs", b"%d" % pid)


def weighted(directory: str | None) -> str | None:
    """Return the cgroup whose CPU weight applies to a scope of ours, if it has a weight."""
    found = SCOPE.fullmatch(directory or "")
    top = found and (f"{found['base']}/{SLICE}" if found["manager"] else found[0])
    return top if top and os.access(f"{top}/cpu.weight", os.W_OK) else None


class Scope:
    """The scope for one origin's jobs. systemd removes it once the keeper and the jobs are gone."""

    def __init__(self, origin: Origin, unit: Unit) -> None:
        """Start the scope. This call blocks."""
        self.origin = origin
        self.origin_id = origin_id(origin)
        self.name = _new_name("jobs", self.origin_id)
        self.parent = origin.base if origin.manager is None else f"{origin.base}/{SLICE}"
        self.keeper = subprocess.Popen(
            [sys.executable, "-ISc", KEEPER_CODE, str(origin.manager or 0)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={},
            start_new_session=True,
        )
        try:
            assert self.keeper.stdout
            if not self.keeper.stdout.read(1):
                raise OSError("the daemon may not change its user; run `governor install` again")
            self._start(unit)
        except OSError:
            self.close()
            raise

    @property
    def directory(self) -> str:
        return f"{self.parent}/{self.name}"

    def _start(self, unit: Unit) -> None:
        # Turning `cpu` on where systemd has it off would end the autogroups of other programs.
        controllers = ["memory", *(["cpu"] if self.origin.has_cpu_controller else [])]
        settings = unit.settings | {
            "Description": ("s", "Governed jobs"),
            "Slice": ("s", os.path.basename(self.parent)),
            "DelegateControllers": ("as", controllers),
        }
        if RELEASED.fullmatch(self.origin.unit):
            settings.pop("PartOf", None)
        with manager.connect(self.origin.manager) as connection:
            try:
                is_new = not os.path.isdir(self.parent)
                also = {SLICE: {"StopWhenUnneeded": ("b", True)}} if is_new else {}
                connection.start_scope(self.name, [self.keeper.pid], settings, also)
            except manager.Refused:  # someone has given the slice a unit file of their own
                self.name = _new_name("jobs", self.origin_id)
                connection.start_scope(self.name, [self.keeper.pid], settings, {})
        if not systemd.await_scope(self.keeper.pid, self.name):
            raise OSError("the scope did not start")
        # Only a cgroup with no process of its own can pass a controller on.
        os.mkdir(f"{self.directory}/{KEEPER}")
        files.write(f"{self.directory}/{KEEPER}/cgroup.procs", b"%d" % self.keeper.pid)
        # systemd-oomd chooses among the cgroups that have this one, so it then kills a single job.
        if b"memory" in files.read(f"{self.directory}/cgroup.controllers").split():
            files.write(f"{self.directory}/cgroup.subtree_control", b"+memory")

    @property
    def is_alive(self) -> bool:
        return self.keeper.poll() is None

    @property
    def has_jobs(self) -> bool:
        return bool(glob.glob("governor-*", root_dir=self.directory))

    def take(self, directory: str, pid: int) -> None:
        """Move a process from the origin to a job's cgroup in this scope."""
        if self.origin.needs_attaching:
            with manager.connect(self.origin.manager) as connection:
                connection.attach(self.name, os.path.basename(directory), pid)
        else:
            move(directory, pid)

    def close(self) -> None:
        with self.keeper:
            self.keeper.kill()


def send_back(parent: str, pids: list[int]) -> None:
    """Move processes out of a job's cgroup, which is below `parent`. This call blocks.

    In the tree they return to their origin. If that has ended, or only root may enter it, they get
    a scope of their own. If systemd will not make one, they at least leave the job.
    """
    scope = SCOPE.fullmatch(parent)
    if not scope:
        _move_all(parent, pids)
        return
    with suppress(OSError):
        _move_all(_find_origin(scope) or _start_released(scope, pids), pids)
        return
    with suppress(FileExistsError):
        os.mkdir(f"{parent}/{KEEPER}")
    _move_all(f"{parent}/{KEEPER}", pids)


def _move_all(directory: str, pids: list[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            move(directory, pid)


def _find_origin(scope: re.Match[str]) -> str | None:
    """Look only where the scope's owner may move processes too, since a name can be forged."""
    level = [scope["base"]]
    for _ in range(MAX_SLICE_DEPTH if scope["manager"] else 1):
        level = [each for above in level for each in glob.glob(f"{glob.escape(above)}/*.s*")]
        for directory in level:
            released = RELEASED.fullmatch(os.path.basename(directory))
            with suppress(OSError):
                found = released["origin"] if released else str(os.stat(directory).st_ino)
                if found == scope["origin"]:
                    return directory
    return None


def _start_released(scope: re.Match[str], pids: list[int]) -> str:
    name = _new_name("released", scope["origin"])
    parent = f"{scope['base']}/app.slice" if scope["manager"] else scope["base"]
    settings: manager.Properties = {
        "Description": ("s", "Processes that were once governed jobs"),
        "Slice": ("s", os.path.basename(parent)),
        "TasksMax": ("t", manager.INFINITY),
        "DelegateControllers": ("as", []),  # so that one OOM kill does not stop the whole scope
    }
    with manager.connect(int(scope["uid"]) if scope["manager"] else None) as connection:
        connection.start_scope(name, pids, settings, {})
    for pid in pids:
        if systemd.await_scope(pid, name):
            break
    return f"{parent}/{name}"
