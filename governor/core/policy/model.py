"""What a policy is told, and what it answers."""

from dataclasses import dataclass, field

from governor.core.job import Event, Job

MACHINE = ""  # the memory pool that every job is in


@dataclass(slots=True)
class Usage:
    """One reading of a running job."""

    runnable: float = 0.0  # threads that want a CPU at this instant
    cpu: float = 0.0  # seconds used so far
    memory: int = 0  # resident bytes
    in_io: bool = False  # a thread is in uninterruptible sleep
    typed_at: bool = False


@dataclass(slots=True)
class Sample:
    """One reading of the machine."""

    now: float
    load_average: float = 0.0
    others: float = 0.0  # runnable threads outside every job, at this instant
    usage: dict[int, Usage] = field(default_factory=dict)  # by job
    free: dict[str, int] = field(default_factory=dict)  # bytes above the reserve, by memory pool
    memory_pressure: float = 0.0  # fraction of recent time lost to stalls
    io_pressure: float = 0.0


@dataclass(frozen=True, slots=True)
class Action:
    job: Job
    event: Event
    reason: str
    pin: bool = False  # the job is not to be frozen again
