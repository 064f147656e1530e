"""What a policy is told, and what it answers."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from governor.core.job import CpuPool, Event, Job, State
from governor.core.trend import Trend
from governor.core.workspace import is_user

MACHINE = ""  # the memory pool that every job is in; the others are cgroups and workspaces
PAUSED = "the limit is 0"
SHORT_SHARE = 0.15  # of a pool; with less surely left, the OOM killer could strike at any time
FASTEST_GROWTH = 2 * 2**30  # bytes a second, for one process


def pools_of(job: Job) -> tuple[str, ...]:
    return (MACHINE, *job.pools, *job.place.within)


def is_waiting(job: Job) -> bool:
    """Whether it is up to the policy to let a job run."""
    return job.state in (State.QUEUED, State.FROZEN) and not (job.suspended or job.out_of_room)


@dataclass(slots=True)
class Usage:
    """One reading of a running job."""

    runnable: float = 0.0  # threads that want a CPU at this instant
    cpu: float = 0.0  # seconds used so far
    memory: int = 0  # bytes that cannot be dropped, also in swap, with shared pages counted once
    trend: Trend = field(default_factory=Trend)  # of that, while it ran and did not stall
    in_io: bool = False  # a thread is in uninterruptible sleep
    typed_at: bool = False
    listens: bool = False  # on a socket
    cpu_pool: CpuPool | None = None
    written: int = 0  # bytes so far, to files and pipes; it is read only for a batch job


class Headroom(NamedTuple):
    """How far a pool seems to be from running out. The kernel may yet find more, or less."""

    pool: str
    name: str  # for messages
    size: int
    used: int  # with swap
    left: int  # bytes, with swap, until the jobs that grow are frozen
    surely_left: int  # bytes, without swap and the caches that the kernel may be unable to drop
    margin: int  # bytes beyond `left` that may be used, where it is we who end a job
    is_kernels: bool = True  # else it is `memory_limit` or a budget
    pressure: float = 0.0  # the share of recent time in which something waited for its memory
    thrashes: bool = False  # everything has waited for half of the last 10 s, and swap cannot help

    @property
    def is_budget(self) -> bool:
        return not self.is_kernels and self.pool != MACHINE

    def holds(self, job: Job) -> bool:
        return self.pool in pools_of(job)


@dataclass(slots=True)
class Sample:
    """One reading of the machine."""

    now: float
    load_average: float = 0.0
    others: float = 0.0  # runnable threads of normal priority outside every job, at this instant
    usage: dict[Job, Usage] = field(default_factory=dict)  # of the jobs that were read this time
    free: dict[str, int] = field(default_factory=dict)  # bytes above the reserve, by memory pool
    reserve: int = 0  # the machine's, in bytes
    memory_pressure: float = 0.0  # fraction of recent time lost to stalls
    io_pressure: float = 0.0
    cost: float = 0.0  # CPU seconds that the reading took
    headroom: list[Headroom] = field(default_factory=list)
    total_memory: int = 0
    available_memory: int = 0
    free_swap: int = 0
    is_exact_for: Job | None = None  # the sizes that decide on this job were just read exactly
    is_shared: bool = False  # several users have jobs, or commands that hold memory

    def honours_protection(self, room: Headroom) -> bool:
        """A user's protection must cost no other user anything, nor lift the user's own budget."""
        return not (is_user(room.pool) if room.is_budget else self.is_shared)


@dataclass(frozen=True, slots=True)
class Action:
    job: Job
    event: Literal[Event.ADMIT, Event.PREEMPT]
    reason: str
    pin: bool = False  # the job is not to be frozen again
