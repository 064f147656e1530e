"""What a job inherits from the process that submitted it."""

import os
import posix
import resource
from contextlib import suppress

from msgspec import Struct

from governor.batch.store import limits
from governor.batch.store.limits import Limit
from governor.linux import io_priority
from governor.linux.inheritance import FATAL, RESOURCES, Restrictions, unsigned
from governor.shim import files

PR_SET_NO_NEW_PRIVS = 38
FILES = resource.RLIMIT_NOFILE
LEAST_FILES = 64  # for a supervisor to spawn a job under the job's own limit


class Context(Struct):
    """The fields with a default were not stored in the first format."""

    environment: bytes  # as in /proc/PID/environ
    umask: int
    nice: int
    affinity: list[int]
    resources: dict[int, tuple[int, int]]  # `ulimit`
    limits: list[Limit]
    scheduling: tuple[int, int] = (os.SCHED_OTHER, 0)  # the policy and its priority
    io_priority: tuple[int, int] = (0, 0)  # the class and the level
    restrictions: Restrictions | None = None

    @classmethod
    def of_this_process(cls) -> "Context":
        umask = os.umask(0o077)
        os.umask(umask)
        return cls(
            files.read("/proc/self/environ"),  # Python has added to `os.environ`
            umask,
            os.getpriority(os.PRIO_PROCESS, 0),
            sorted(os.sched_getaffinity(0)),
            {number: resource.getrlimit(number) for number in RESOURCES},
            limits.of(os.getpid()),
            (os.sched_getscheduler(0), os.sched_getparam(0).sched_priority),
            io_priority.current(),
            Restrictions.of(os.getpid()),
        )

    def escape(self) -> str | None:
        """Say how the job would be freer in this process than its submission was."""
        if limit := limits.escaped_by(os.getpid(), self.limits):
            return f"it cannot be kept under {limit}"
        if self.restrictions and self.restrictions.sandbox:
            part = self.restrictions.sandbox_beyond(Restrictions.of(os.getpid()))
            return part and f"the {part} of its submission has gone"
        return None

    def can_be_spawned_from(self, own: "Context") -> bool:
        """Whether this process, which has `own`, could give it to a child and stay as it is."""
        soft = self.resources.get(FILES, (0, 0))[0]
        resources = own.resources | {FILES: (soft, own.resources[FILES][1])}
        lasting = (
            (each.nice, each.affinity, each.scheduling, each.io_priority, each.restrictions)
            for each in (self, own)
        )
        is_same = next(lasting) == next(lasting) and self.resources == resources
        has_fatal_limit = any(resources[number][0] != resource.RLIM_INFINITY for number in FATAL)
        return is_same and soft >= LEAST_FILES and not (has_fatal_limit or self.escape())

    def variables(self) -> dict[bytes, bytes]:
        entries = (entry.partition(b"=") for entry in self.environment.split(b"\0"))
        found: dict[bytes, bytes] = {}
        for name, equals, value in entries:
            if name and equals:
                found.setdefault(name, value)  # getenv finds the first of two
        return found

    def enter(self, wanted: dict[bytes, bytes]) -> None:
        """Take on these variables, and all else that the daemon and Slurm see of a waiting job."""
        for name in posix.environ.keys() - wanted.keys():
            del os.environb[name]
        os.environb.update(wanted.items() - posix.environ.items())
        os.umask(self.umask)
        with suppress(OSError):  # those CPUs have gone
            os.sched_setaffinity(0, self.affinity)
        # These fail only if the job has outlived its own runner, as at a reboot.
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, self.nice)
        with suppress(OSError):
            os.sched_setscheduler(0, self.scheduling[0], os.sched_param(self.scheduling[1]))
        io_priority.change(*self.io_priority)
        if self.restrictions and self.restrictions.no_new_privileges:
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    def set_resource_limits(self) -> None:
        """Take on the `ulimit`s. Call this last, since they may be too tight for Python."""
        for number, wanted in self.resources.items():
            ceiling = resource.getrlimit(number)[1]
            soft, hard = (min(each, ceiling, key=unsigned) for each in wanted)
            resource.setrlimit(number, (soft, hard))
