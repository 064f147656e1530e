"""Which processes an installed daemon governs, although no `governor shell` is around them."""

import os
import re
from contextlib import suppress
from pathlib import Path

from governor.kernel import proc
from governor.shim import locate

# Those that are left out are what a desktop session or a service may have.
TERMINAL_VARIABLE = re.compile(rb"TERM=(?!(dumb|linux|unknown)$).+")


def is_system_service(pid: int) -> bool:
    return b":/system.slice/" in proc.cgroups(pid)


def _is_outside_containers(pid: int) -> bool:
    with suppress(OSError):
        return os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid")
    return False


class Terminals:
    """All of one user's terminals or, for the system's daemon, everybody's."""

    def __init__(self, spool: Path) -> None:
        self.are_everybodys = bytes(spool) == locate.SYSTEM_SPOOL

    def are_ours(self, uid: int) -> bool:
        """Whether to govern a user's terminals. The system's daemon goes first, as for shims."""
        if self.are_everybodys:
            return True
        signs = (locate.CONTROL_SOCKET, locate.INSTALLED)
        is_taken = all(os.path.exists(locate.SYSTEM_SPOOL + b"/" + name) for name in signs)
        return uid == os.geteuid() and not is_taken

    def include(self, pid: int, ancestors: list[proc.Process], is_compiler: bool) -> bool:
        """Whether a process comes from a terminal, or is a compiler that a person's IDE may run."""
        process = proc.find(pid)
        if not process or is_system_service(pid):
            return False
        if any(p.terminal and _is_outside_containers(p.pid) for p in (process, *ancestors)):
            return True
        if self.are_everybodys and b":/user.slice/" not in proc.cgroups(pid):
            return False  # with no systemd, nothing else tells a service from a person's program
        # What has detached from its terminal, as a build server does, still has its variable.
        return is_compiler or any(
            _is_outside_containers(each.pid)
            and any(map(TERMINAL_VARIABLE.fullmatch, proc.environment(each.pid)))
            for each in (process, *ancestors[::-1][:2])  # the first may be the user's manager
        )
