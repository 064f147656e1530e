"""Which processes an installed daemon governs, although no `governor shell` is around them."""

import os
import re
from contextlib import suppress
from pathlib import Path

from governor.linux import proc
from governor.shim import locate
from governor.workspaces import environments

# Those that are left out are what a desktop session or a service may have.
TERMINAL_VARIABLE = re.compile(rb"TERM=(?!(dumb|linux|unknown)$).+")
# The cgroup of a service or a container. KDE starts applications as services too.
BACKGROUND = re.compile(rb"/((?!app-|user@)[^/\n]+\.service|(docker|libpod)-[^/\n]+\.scope)\b")
# A user's systemd manager is one. It begins with the variables of pid 1, which may have a TERM, and
# fails to start if it is moved to a job's cgroup.
SYSTEM_SERVICE = re.compile(
    rb"(?m):/system\.slice/|^(0:|\d+:name=systemd):.*/user@\d+\.service(/init\.scope)?$"
)
PACKAGE_MANAGERS = re.compile(r"apt(-get|itude)?|dpkg|dnf[-\d]*|yum|rpm|zypper|pacman|apk")


def is_system_service(pid: int) -> bool:
    return SYSTEM_SERVICE.search(proc.cgroups(pid)) is not None


def _is_root(process: proc.Process) -> bool:
    """Whether it runs as root. One that has just ended shows no other user."""
    who = proc.credentials(process.pid)
    return who is None or who.effective == 0


def may_change_the_system(process: proc.Process, ancestors: list[proc.Process]) -> bool:
    """Whether a user has run a process as root, or it works for root's package manager.

    If such work is ended halfway, the machine may be left broken.
    """
    if _is_root(process) and not all(map(_is_root, ancestors)):
        return True
    return any(PACKAGE_MANAGERS.fullmatch(p.name) and _is_root(p) for p in (process, *ancestors))


def _is_outside_containers(pid: int) -> bool:
    with suppress(OSError):
        return os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid")
    return False


class Logins:
    """All of one user's terminals or, for the system's daemon, everybody's."""

    def __init__(self, spool: Path) -> None:
        self.are_everybodys = bytes(spool) == locate.SYSTEM_SPOOL
        self.own_spool = locate.user_spool()

    def are_ours(self, uid: int) -> bool:
        """Whether to govern a user's terminals. Another installed daemon may go first.

        That is the system's or, if `su` has started us with no runtime directory, a later login's.
        """
        if self.are_everybodys:
            return True
        signs = (locate.CONTROL_SOCKET, locate.INSTALLED)
        return uid == os.geteuid() and not any(
            all(os.path.exists(spool + b"/" + name) for name in signs)
            for spool in {locate.SYSTEM_SPOOL, locate.user_spool()} - {self.own_spool}
        )

    def include(
        self, pid: int, ancestors: list[proc.Process], is_marked: bool, is_compiler: bool
    ) -> bool:
        """Whether a process comes from a terminal, or is a compiler that a person's IDE may run.

        A service may have a login's variables too: from `su -`, or as a desktop passes its own on.
        """
        if not (process := proc.find(pid)) or may_change_the_system(process, ancestors):
            return False
        if any(p.terminal and _is_outside_containers(p.pid) for p in (process, *ancestors)):
            return is_marked or not is_system_service(pid)  # sshd may keep logins in its own cgroup
        if is_system_service(pid):
            return False
        is_background = BACKGROUND.search(cgroups := proc.cgroups(pid))
        if is_marked and not is_background:
            return True
        if self.are_everybodys and b":/user.slice/" not in cgroups:
            return False  # with no systemd, nothing else tells a service from a person's program
        if is_compiler or is_background:
            return is_compiler
        # What has detached from its terminal, as a build server does, still has its variable.
        return any(
            _is_outside_containers(each.pid)
            and any(map(TERMINAL_VARIABLE.fullmatch, environments.of(each.pid)))
            for each in (process, *ancestors[::-1][:2])  # the first may be the user's manager
        )
