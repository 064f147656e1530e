"""The systemd unit that a job starts in, and whether the job may leave it for our tree.

A move must not shorten a job's life, nor take it out of a limit or a sandbox that someone has set.
"""

import os
import re
from pathlib import PurePath
from typing import Any, NamedTuple

from governor.shim import cgroup, files
from governor.systemd import manager

ROOT = "/sys/fs/cgroup"
USER_SLICE = rf"(?P<slice>{ROOT}/user\.slice/user-(?P<uid>\d{{1,10}})\.slice)"
LOGIN = re.compile(rf"{USER_SLICE}/(?P<unit>session-\w+\.scope)")
# KDE starts an application as a service, and Konsole gives each tab a cgroup below its own.
# Ghostty before 1.3 does that inside `surfaces`.
APPLICATION = re.compile(
    rf"{USER_SLICE}/user@(?P=uid)\.service(/(?!governor\.slice)[^/]+\.slice)*"
    r"/(?P<unit>(?!init\.scope)[^/]+\.scope|app-[^/]+\.service)((/surfaces)?/[^/]+\.scope)?"
)
CONTAINERS = ("app-flatpak-", "libpod-", "docker-", "nerdctl-", "crun-", "runc-", "apptainer-")
# Each of these files is missing or empty, or begins with `max`, unless a limit is set.
LIMIT_FILES = (
    *("memory.max", "memory.high", "memory.swap.max", "memory.swap.high", "memory.zswap.max"),
    *("cpu.max", "cpuset.cpus", "cpuset.mems", "io.max", "pids.max"),
)
# The limits that no cgroup file shows, each with its value when it is not set.
LIMIT_SETTINGS = {
    "RuntimeMaxUSec": manager.INFINITY,
    "DevicePolicy": "auto",
    "DeviceAllow": [],
    "IPAddressDeny": [],
    "IPIngressFilterPath": [],
    "IPEgressFilterPath": [],
    "BPFProgram": [],
    "SocketBindDeny": [],
    "RestrictNetworkInterfaces": (False, []),
}


class Stays(Exception):
    """Says why jobs stay where they start."""


class Home(NamedTuple):
    directory: str
    user_slice: str
    uid: int  # whose login or desktop it is. After `sudo`, a job can have another owner.
    unit: str
    is_login: bool

    @property
    def user_manager(self) -> str:
        return f"{self.user_slice}/user@{self.uid}.service"

    @property
    def manager(self) -> int | None:
        """Return the user whose manager makes its tree, or None for the system's manager.

        Even root keeps a desktop's jobs below the user's manager. That is what systemd-oomd
        watches, and with the jobs elsewhere it would kill the editor for their pressure.
        """
        return None if self.is_login and os.geteuid() == 0 else self.uid

    @property
    def base(self) -> str:
        """Return the cgroup that its tree is made in."""
        return self.user_slice if self.manager is None else self.user_manager

    @property
    def needs_attaching(self) -> bool:
        """Whether only systemd may move a process out of it."""
        return self.is_login and os.geteuid() != 0

    @property
    def has_cpu_controller(self) -> bool:
        return b"cpu" in files.read(f"{self.base}/cgroup.controllers").split()


class Unit(NamedTuple):
    """What systemd has said of a home."""

    default_tasks: int
    settings: manager.Properties  # that make the jobs' scope end as the home would
    is_same_to_polkit: bool = True  # what has left it gets the same rights and password prompts


def is_possible() -> bool:
    """Whether systemd runs this machine, with cgroup v2 alone."""
    return os.path.isdir("/run/systemd/system") and cgroup.mount() == (ROOT.encode(), b"")


def of(pid: int, directory: str) -> Home:
    found = LOGIN.fullmatch(directory) or APPLICATION.fullmatch(directory)
    if not found:
        raise Stays("this is not a login or a desktop application")
    home = Home(directory, found["slice"], int(found["uid"]), found["unit"], found.re is LOGIN)
    if os.geteuid() not in (0, home.uid):
        raise Stays("this login is another user's")
    if _is_confined(pid, home.unit):
        raise Stays("this is a container or a sandbox")
    return home


def _is_confined(pid: int, unit: str) -> bool:
    try:
        # A classic snap, such as VS Code's, sees the machine's own root directory.
        is_strict_snap = unit.startswith("snap.") and not os.path.samefile(f"/proc/{pid}/root", "/")
        sees_our_cgroups = os.path.samefile(f"/proc/{pid}/ns/cgroup", "/proc/self/ns/cgroup")
    except OSError:
        return True
    return is_strict_snap or unit.startswith(CONTAINERS) or not sees_our_cgroups


def check_limits(home: Home, unit: Unit) -> None:
    """Refuse a move that would leave a limit behind, or would bring the job under a new one."""
    here, there = ({path, *path.parents} for path in map(PurePath, (home.directory, home.base)))
    for directory in sorted(here ^ there):
        for name in LIMIT_FILES:
            value = files.read(f"{directory}/{name}").split()[:1]
            is_default = name == "pids.max" and value == [b"%d" % unit.default_tasks]
            if value and value != [b"max"] and not is_default:
                raise Stays(f"{directory.name} has a limit of its own ({name})")


def ask_systemd(home: Home) -> Unit:
    """Learn how a home is set up. This call blocks."""
    try:
        with manager.connect(None if home.is_login else home.uid) as systemd:
            if home.is_login and systemd.kills_at_logout(home.uid):
                raise Stays("this login's processes are killed at logout (KillUserProcesses)")
            login = home.unit.removeprefix("session-").removesuffix(".scope")
            is_same = not home.is_login or systemd.is_like_main_login(home.uid, login)
            default_tasks = int(systemd.get(manager.MANAGER, "DefaultTasksMax"))
            settings = systemd.unit(home.unit)
        if home.needs_attaching:
            with manager.connect(home.uid):
                pass
        for name, unset in LIMIT_SETTINGS.items():
            if settings.get(name, unset) != unset:
                raise Stays(f"{home.unit} has a limit of its own ({name})")
        return Unit(default_tasks, _same_ending(home, settings), is_same)
    except OSError as error:
        raise Stays(f"systemd cannot be asked: {error.strerror or error}") from None
    except (LookupError, TypeError, ValueError, AttributeError):
        raise Stays("systemd cannot be asked: its answer cannot be read") from None


def _same_ending(home: Home, settings: dict[str, Any]) -> manager.Properties:
    copied: manager.Properties = {
        "TasksMax": ("t", int(settings["TasksMax"])),
        "SendSIGHUP": ("b", bool(settings["SendSIGHUP"])),
        "TimeoutStopUSec": ("t", int(settings["TimeoutStopUSec"])),
    }
    # `PartOf` passes on a stop that somebody asks for, but not the end of a unit that is empty.
    if settings["KillMode"] in ("control-group", "mixed") and not home.needs_attaching:
        copied["PartOf"] = ("as", [home.unit])
    return copied
