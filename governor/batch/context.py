"""What a job inherits from the process that submitted it."""

import os
import resource
from contextlib import suppress

from msgspec import Struct

from governor.batch import limits
from governor.batch.limits import Limit
from governor.shim import files, program

RESOURCES = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})


def find_program(name: bytes) -> bytes:
    """Look a command up as `governor run` does. Raises `program.CannotRun`."""
    return program.find(name, [name] if b"/" in name or not name else program.on_path(name))


class Context(Struct):
    environment: bytes  # as in /proc/PID/environ
    umask: int
    nice: int
    affinity: list[int]
    resources: dict[int, tuple[int, int]]  # `ulimit`
    limits: list[Limit]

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
        )

    def enter(self) -> None:
        """Take on what the daemon and Slurm need to see while the job waits."""
        os.environb.clear()
        for entry in reversed(self.environment.split(b"\0")):  # getenv finds the first of two
            name, equals, value = entry.partition(b"=")
            if name and equals:
                os.environb[name] = value
        os.umask(self.umask)
        with suppress(OSError):  # those CPUs have gone
            os.sched_setaffinity(0, self.affinity)
        with suppress(PermissionError):  # the runner's is higher
            os.setpriority(os.PRIO_PROCESS, 0, self.nice)

    def set_resource_limits(self) -> None:
        """Call this last: the limits may be too tight for Python."""
        for number, wanted in self.resources.items():
            ceiling = resource.getrlimit(number)[1]
            # No limit is -1, which is the largest value once it is unsigned.
            soft, hard = (min(each, ceiling, key=lambda n: n % 2**64) for each in wanted)
            resource.setrlimit(number, (soft, hard))
