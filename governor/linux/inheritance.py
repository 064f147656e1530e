"""What a process has inherited and cannot undo, so that its children have it too."""

import os
import resource
from contextlib import suppress

from msgspec import Struct

from governor.linux import proc
from governor.shim import files

RESOURCES = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})
# These end a program that passes them. The others differ between logins, and are rarely reached.
FATAL = (resource.RLIMIT_FSIZE, resource.RLIMIT_CPU, resource.RLIMIT_AS, resource.RLIMIT_DATA)
NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "time", "user", "uts")
STATUS = (b"Gid", b"Groups", b"CapBnd", b"CapAmb", b"NoNewPrivs", b"Seccomp", b"Seccomp_filters")
EVERY_UID = [b"0", b"0", b"4294967295"]


def unsigned(limit: int) -> int:
    """Make resource limits comparable. No limit is -1, which is then the largest."""
    return limit % 2**64


def fingerprint() -> bytes:
    """Describe this process. Two with the same description can start the same children."""
    status = files.read("/proc/self/status")
    found: list[object] = [proc.field(status, name) for name in STATUS]
    found += [resource.getrlimit(number)[1] for number in RESOURCES]
    found += os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)
    for name in ("personality", "attr/current"):  # the second is for AppArmor or SELinux
        with suppress(OSError):
            found.append(files.read(f"/proc/self/{name}"))
    for name in NAMESPACES:
        with suppress(FileNotFoundError):
            found.append(os.readlink(f"/proc/self/ns/{name}"))
    return repr(found).encode()


def _network(pid: int) -> int | None:
    with suppress(OSError):  # unlike ns/net, anyone may look at this
        return os.stat(f"/proc/{pid}/net/dev").st_ino
    return None


def _first_mount(pid: int) -> list[bytes]:
    return files.read(f"/proc/{pid}/mountinfo", 64).split()[:1]


def _sandbox(pid: int, status: bytes) -> list[str]:
    """Name what encloses a process, in terms that still hold after a reboot."""
    parts = {
        "user namespace": files.read(f"/proc/{pid}/uid_map").split() not in ([], EVERY_UID),
        "network namespace": _network(1) not in (None, _network(pid)),
        "mount namespace": _first_mount(1) not in ([], _first_mount(pid)),
        "seccomp filter": proc.field(status, b"Seccomp") not in ([], [b"0"]),
    }
    return [name for name, is_there in parts.items() if is_there]


class Restrictions(Struct):
    """What could make a program fail here that works elsewhere."""

    sandbox: list[str]
    no_new_privileges: bool
    hard_limits: list[int]  # those in FATAL

    @classmethod
    def of(cls, pid: int) -> "Restrictions":
        status = files.read(f"/proc/{pid}/status")
        limits = [resource.prlimit(pid, number)[1] for number in FATAL]
        return cls(_sandbox(pid, status), proc.field(status, b"NoNewPrivs") == [b"1"], limits)

    def sandbox_beyond(self, other: "Restrictions") -> str | None:
        return next((part for part in self.sandbox if part not in other.sandbox), None)

    def beyond(self, other: "Restrictions") -> str | None:
        """Name a restriction that these have and the others lack."""
        if self.no_new_privileges > other.no_new_privileges:
            return "NoNewPrivs flag"
        pairs = zip(self.hard_limits, other.hard_limits, strict=False)
        if any(unsigned(ours) < unsigned(theirs) for ours, theirs in pairs):
            return "hard ulimit"
        return self.sandbox_beyond(other)


def _lowliness(pid: int) -> int:
    is_idle = os.sched_getscheduler(pid) == os.SCHED_IDLE
    return 20 if is_idle else max(os.getpriority(os.PRIO_PROCESS, pid), 0)


def is_worse_off(pid: int) -> bool:
    """Whether a process is more restricted than this one in some way, and less in none."""
    try:
        its, ours = Restrictions.of(pid), Restrictions.of(os.getpid())
        lower_by = _lowliness(pid) - _lowliness(os.getpid())
    except OSError:  # it has gone, or is another user's
        return False
    return (bool(its.beyond(ours)) or lower_by > 0) and not (ours.beyond(its) or lower_by < 0)


def relax(pid: int) -> None:
    """Undo what can be undone, for a process that serves more than the command that started it."""
    import psutil

    with suppress(OSError, psutil.Error):
        for number in (*FATAL, resource.RLIMIT_NPROC, resource.RLIMIT_NOFILE):
            resource.prlimit(pid, number, (resource.prlimit(pid, number)[1],) * 2)
        psutil.Process(pid).ionice(psutil.IOPRIO_CLASS_NONE)
