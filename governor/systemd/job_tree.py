"""The cgroup tree that jobs are moved to under systemd, and the way back from it.

    user@UID.service/governor.slice/     its weight is lowered
        governor-jobs-HOME-N.scope/    one for each workspace in a terminal or login
            keeper/                      a process that keeps the scope there between two jobs
            governor-TAG-PID-START/      a job

Root puts the scope for a login straight into `user-UID.slice`, and lowers the scope itself.
HOME is the inode of the cgroup that the jobs came from, so the way back needs no record.
"""

import glob
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from governor.linux import helpers, proc
from governor.shim import files
from governor.shim.login import SLICE, scope_prefix
from governor.systemd import homes, manager, systemd
from governor.systemd.homes import Home, Unit

KEEPER = "keeper"
NORMAL_WEIGHT = 100
HOME = r"(?P<home>\d+)"
SCOPE = re.compile(
    rf"(?P<base>{homes.USER_SLICE}(?P<manager>/user@(?P=uid)\.service)?)"
    rf"(?(manager)/{re.escape(SLICE)})/{scope_prefix('jobs', HOME)}\w+\.scope"
)
RELEASED = re.compile(rf"{scope_prefix('released', HOME)}\w+\.scope")
HOME_NAMES = ("*.s*", "surfaces/*.scope")  # units, and the tabs of `homes.APPLICATION`
MAX_SLICE_DEPTH = 6  # to which a desktop nests its units, with room to spare
# A user's manager must be able to signal it. With no exec after setuid, the user cannot trace it.
KEEPER_CODE = "import os, sys; os.setuid(int(sys.argv[1])); os.write(1, b'.'); os.read(0, 1)"

_started: "WeakValueDictionary[str, Scope]" = WeakValueDictionary()  # by us, by directory


def _new_name(kind: str, home: int | str) -> str:
    return f"{scope_prefix(kind, home)}{time.monotonic_ns():x}.scope"


def home_id(home: Home) -> int:
    """Identify a home. What we have released to a scope of its own keeps its first home."""
    released = RELEASED.fullmatch(home.unit)
    return int(released["home"]) if released else os.stat(home.directory).st_ino


def move(directory: str, pid: int) -> None:
    files.write(f"{directory}/cgroup.procs", b"%d" % pid)


def weighted(directory: str | None) -> str | None:
    """Return the cgroup whose CPU weight applies to a scope of ours, if it has a weight."""
    found = SCOPE.fullmatch(directory or "")
    top = found and (f"{found['base']}/{SLICE}" if found["manager"] else found[0])
    return top if top and os.access(f"{top}/cpu.weight", os.W_OK) else None


def start_helper(command: list[str]) -> helpers.Helper:
    """Start a keeper or an anchor. The end of its standard input tells it that we have gone."""
    return helpers.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={})


class Portion(NamedTuple):
    """The CPU time that the kernel gives a scope."""

    cpus: float | None = None  # at most
    weight: float = 1.0


class Scope:
    """The scope for a workspace's jobs. systemd removes it once they and the keeper are gone."""

    def __init__(self, home: Home, unit: Unit) -> None:
        """Start the scope. This call blocks."""
        self.home = home
        self.home_id = home_id(home)
        self.portion = Portion()
        self.name = _new_name("jobs", self.home_id)
        self.parent = home.base if home.manager is None else f"{home.base}/{SLICE}"
        self.keeper = start_helper([sys.executable, "-ISc", KEEPER_CODE, str(home.manager or 0)])
        try:
            assert self.keeper.stdout
            if not select.select([self.keeper.stdout], [], [], manager.PATIENCE_S)[0]:
                raise OSError("the scope's keeper did not start")
            if not self.keeper.stdout.read(1):
                raise OSError("the daemon may not change its user; run `governor install` again")
            self._start(unit)
        except OSError:
            self.close()
            raise
        _started[self.directory] = self

    @property
    def directory(self) -> str:
        return f"{self.parent}/{self.name}"

    def _start(self, unit: Unit) -> None:
        # Turning `cpu` on where systemd has it off would end the autogroups of other programs.
        controllers = ["memory", *(["cpu"] if self.home.has_cpu_controller else [])]
        settings = unit.settings | {
            "Description": ("s", "Governed jobs"),
            "Slice": ("s", os.path.basename(self.parent)),
            "DelegateControllers": ("as", controllers),
        }
        if RELEASED.fullmatch(self.home.unit):
            settings.pop("PartOf", None)
        with manager.connect(self.home.manager) as connection:
            try:
                is_new = not os.path.isdir(self.parent)
                also = {SLICE: {"StopWhenUnneeded": ("b", True)}} if is_new else {}
                connection.start_scope(self.name, [self.keeper.pid], settings, also)
            except manager.Refused:  # someone has given the slice a unit file of their own
                self.name = _new_name("jobs", self.home_id)
                connection.start_scope(self.name, [self.keeper.pid], settings, {})
        if not systemd.await_scope(self.keeper.pid, self.name):
            raise OSError("the scope did not start")
        # Only a cgroup with no process of its own can pass a controller on.
        os.mkdir(f"{self.directory}/{KEEPER}")
        move(f"{self.directory}/{KEEPER}", self.keeper.pid)
        # systemd-oomd chooses among the cgroups that have this one, so it then kills a single job.
        if b"memory" in files.read(f"{self.directory}/cgroup.controllers").split():
            files.write(f"{self.directory}/cgroup.subtree_control", b"+memory")

    @property
    def is_alive(self) -> bool:
        """When systemd stops the scope, the keeper gets SIGTERM together with the jobs."""
        is_told_to_end = proc.pending_signals(self.keeper.pid) & proc.bit(signal.SIGTERM)
        return not is_told_to_end and self.keeper.poll() is None

    @property
    def has_jobs(self) -> bool:
        return bool(glob.glob("governor-*", root_dir=self.directory))

    def apportion(self, portion: Portion) -> None:
        """This call blocks."""
        quota = round(portion.cpus * 1e6) if portion.cpus else manager.INFINITY
        settings: manager.Properties = {"CPUQuotaPerSecUSec": ("t", quota)}
        if self.home.manager is not None:  # else it is this scope's weight that we lower
            settings["CPUWeight"] = "t", round(NORMAL_WEIGHT * portion.weight)
        if self.home.has_cpu_controller:
            with manager.connect(self.home.manager) as connection:
                connection.change(self.name, settings)
        self.portion = portion

    def take(self, directory: str, pid: int) -> None:
        """Move a process from the home to a job's cgroup in this scope."""
        if self.home.needs_attaching:
            with manager.connect(self.home.manager) as connection:
                connection.attach(self.name, os.path.basename(directory), pid)
        else:
            move(directory, pid)

    def close(self) -> None:
        with self.keeper:
            self.keeper.kill()


def send_back(parent: str, members: Callable[[], list[int]]) -> None:
    """Move processes out of a job's cgroup, which is below `parent`. This call blocks.

    In the tree they return home. If that has ended, or only root may enter it, one of them starts a
    scope that the rest join at the next call. Failing both, they at least leave the job.

    The processes are listed just before they are moved, since a pid can be used again.
    """
    scope = SCOPE.fullmatch(parent)
    if not scope:
        _move_all(parent, members())
        return
    # If the home is being stopped too, systemd may find it empty just before they arrive.
    may_be_stopping = (ours := _started.get(parent)) and not ours.is_alive
    with suppress(OSError):
        if not may_be_stopping and (home := _find_home(scope)):
            _move_all(home, members())
            return
        # Root does not wait for a user's manager here, or one user could delay every thaw.
        may_ask = not scope["manager"] or int(scope["uid"]) == os.geteuid()
        if may_ask and all(_start_released(scope, pid) for pid in members()[:1]):
            return
    with suppress(FileExistsError):
        os.mkdir(f"{parent}/{KEEPER}")
    _move_all(f"{parent}/{KEEPER}", members())


def _move_all(directory: str, pids: list[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            move(directory, pid)


def _find_home(scope: re.Match[str]) -> str | None:
    """Look only where the scope's owner may move processes too, since a name can be forged."""
    level = [scope["base"]]
    for _ in range(MAX_SLICE_DEPTH if scope["manager"] else 1):
        patterns = (f"{glob.escape(above)}/{name}" for above in level for name in HOME_NAMES)
        level = [each for pattern in patterns for each in glob.glob(pattern)]
        for directory in level:
            released = RELEASED.fullmatch(os.path.basename(directory))
            with suppress(OSError):
                found = released["home"] if released else str(os.stat(directory).st_ino)
                if found == scope["home"] and not _has_ended(directory):
                    return directory
    return None


def _has_ended(directory: str) -> bool:
    """An empty scope has, even before systemd removes it. Nothing that joins it would be killed."""
    is_empty = b"populated 0" in files.read(f"{directory}/cgroup.events")
    return is_empty and directory.endswith(".scope")


def _start_released(scope: re.Match[str], pid: int) -> bool:
    """Give a process a scope of its own. Returns whether it has left the job, if only by ending."""
    name = _new_name("released", scope["home"])
    settings: manager.Properties = {
        "Description": ("s", "Processes that were once governed jobs"),
        "Slice": ("s", "app.slice" if scope["manager"] else os.path.basename(scope["base"])),
        "TasksMax": ("t", manager.INFINITY),
        "DelegateControllers": ("as", []),  # so that one OOM kill does not stop the whole scope
    }
    with manager.connect(int(scope["uid"]) if scope["manager"] else None) as connection:
        if not connection.is_active(os.path.basename(scope[0])):
            return False  # it is being stopped, and what outlasts the SIGTERM is due a SIGKILL
        with suppress(manager.Refused):
            connection.start_scope(name, [pid], settings, {})
            systemd.await_scope(pid, name)
    return name.encode() in proc.cgroups(pid) or not proc.find(pid)
