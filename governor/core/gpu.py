"""What a job asks of the GPUs, what it is given, and what the driver says of them."""

from typing import Annotated

from msgspec import Meta, Struct

from governor.core import text
from governor.shim import units

AUTO = units.AUTO
WHOLE = 0  # in place of a size: no other job shares the GPU
NO_DRIVER = "this machine has no NVIDIA driver, and only NVIDIA's GPUs are supported"
NO_MIG = "MIG is not supported"
FRESH_S = 3.0  # no GPU is given on an older reading


class Ask(Struct, frozen=True, omit_defaults=True):
    count: Annotated[int, Meta(ge=1)] = 1
    memory: Annotated[int, Meta(ge=AUTO, le=2**62)] = WHOLE  # bytes on each GPU, WHOLE or AUTO
    visible: Annotated[str, Meta(max_length=4096)] | None = None  # its CUDA_VISIBLE_DEVICES
    group: int = 0  # a digest of a batch job's name
    lenders: tuple[int, ...] = ()  # the pids of the jobs with GPUs that it runs inside


class Grant(Struct, frozen=True):
    uuids: tuple[str, ...]
    indices: tuple[int, ...]  # the same GPUs, as the job is told of them
    share: int  # bytes on each, or WHOLE
    since: float


class GpuUse(Struct):
    """What `queue` and `history` show of a job's GPUs."""

    count: int
    indices: list[int] = []  # none before it starts
    memory: int | None = None  # its share of each GPU, if they are not whole
    peak_memory: int = 0


class Gpu(Struct):
    """One GPU at one moment. Sizes are in bytes."""

    index: int  # in the order of the PCI bus
    uuid: str
    name: str
    total: int
    free: int
    processes: list[tuple[int, int | None]] = []  # those that compute: each pid, and its size
    unlisted: int = 0  # used by the driver itself, or by processes that it does not list
    is_busy: bool = False  # it has been working for much of the last moment
    is_exclusive: bool = False  # the driver admits one process at a time
    unusable: str = ""  # why no job can have it

    # The daemon fills in the rest.
    used: dict[int, int] = {}  # by the pid of each job that has been given GPUs
    has_strangers: bool = False  # something computes on it that is not known to be such a job
    promised: int | None = None  # to other daemons' jobs, and not yet used; None with no such job


class Reading(Struct):
    gpus: list[Gpu] = []
    problem: str = ""  # why the driver cannot be read
    at: float = 0.0
    orphans: dict[int, Grant] = {}  # by pid: what an earlier daemon gave to jobs that it let go

    def allowed(self, ask: Ask) -> list[Gpu]:
        """Return the GPUs that a caller's CUDA_VISIBLE_DEVICES leaves it.

        As for CUDA, an entry is an index or the start of one UUID, and a wrong one ends the list.
        """
        if ask.visible is None:
            return self.gpus
        found: dict[int, Gpu] = {}
        for entry in map(str.strip, ask.visible.split(",")):
            named = [gpu for gpu in self.gpus if _is_called(gpu, entry)]
            if len(named) != 1 or named[0].index in found:
                break
            found[named[0].index] = named[0]
        return list(found.values())

    def refusal(self, ask: Ask) -> str:
        """Say why a job could not have its GPUs even if all were idle."""
        if self.problem:
            return self.problem
        if "MIG-" in (ask.visible or ""):
            return f"CUDA_VISIBLE_DEVICES names a MIG device, and {NO_MIG}"
        allowed = self.allowed(ask)
        usable = [gpu for gpu in allowed if not gpu.unusable]
        if sum(gpu.total >= ask.memory for gpu in usable) >= ask.count:
            return ""
        needs = f"the job needs {text.count(ask.count, 'GPU')}"
        if len(usable) >= ask.count:
            sizes = ", ".join(text.size(gpu.total) for gpu in usable)
            return f"{needs} with {text.size(ask.memory)}, and those that it may use have {sizes}"
        if len(allowed) >= ask.count:
            gpu = next(gpu for gpu in allowed if gpu.unusable)
            return f"{needs}, and GPU {gpu.index} {gpu.unusable}"
        if len(self.gpus) >= ask.count:
            return f"{needs}, and CUDA_VISIBLE_DEVICES allows {len(allowed)}"
        return f"{needs}, and this machine has {len(self.gpus)}"


def _is_called(gpu: Gpu, entry: str) -> bool:
    return entry == str(gpu.index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
