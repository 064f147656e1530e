"""A job, its states, and the table of changes between them."""

from enum import Enum, StrEnum, auto
from functools import cached_property
from types import SimpleNamespace
from typing import Annotated

from msgspec import Meta, Struct, field, structs

from governor.core import gpu, programs, roles, text, values
from governor.core.workspace import Place, Workspace

Pid = Annotated[int, Meta(gt=0, lt=2**31)]  # to kill(2), 0 and below mean whole groups
CpuPool = tuple[str, float]  # the name and size of an affinity mask or a cgroup's quota

FREEZE_AFTER_S = 600.0  # longer than nearly every compile, test or request that has a timeout
OUT_OF_MEMORY = "out of memory"  # an outcome
# One of these ends a runaway's cause, unless it is governor that has ended it.
KERNEL_KILLED, OOMD_KILLED = "The kernel killed it.", "systemd-oomd killed it."
BATCH_TERMINAL = -1  # a user's batch jobs share as one terminal, though each leads a Unix session


class State(StrEnum):
    QUEUED = "queued"  # not yet started
    RUNNING = "running"
    FROZEN = "frozen"  # started, paused by the policy
    HELD = "held"  # paused by an admin or its owner, started or not
    REMOTE = "remote"  # handed to Slurm


class Origin(StrEnum):
    """How a process became a job."""

    SHIM = "shim"  # a shim or `governor run` asked
    CAUGHT = "caught"  # it was noticed as it started
    HEAVY = "heavy"  # it was found while it ran, for its CPU or memory; it never waits for a CPU
    SERVER = "server"  # the same for one that listens; it is frozen only if memory runs out
    BIG = "big"  # it was heavy last time, and was found as it started so as to wait for memory
    BATCH = "batch"  # it was submitted


def role_of(origin: Origin, path: str) -> roles.Role:
    """The way in which a process became a job tells what had been found out about it."""
    is_named = origin in (Origin.SHIM, Origin.CAUGHT)
    facts = SimpleNamespace(
        is_batch=origin is Origin.BATCH,
        is_build_step=is_named and programs.is_build_step(path),
        is_named=is_named,
        listens=origin is Origin.SERVER,
        was_big=origin is Origin.BIG,
    )
    return roles.classify(facts)


class Event(Enum):
    ADMIT = auto()
    PREEMPT = auto()
    HOLD = auto()
    REQUEUE = auto()  # its owner ends their hold, and it has yet to run
    RELEASE = auto()  # the same, for one that has run
    OVERFLOW = auto()
    RETURN = auto()  # Slurm has not started it, and now never will


TRANSITIONS = {
    (State.QUEUED, Event.ADMIT): State.RUNNING,
    (State.FROZEN, Event.ADMIT): State.RUNNING,
    (State.HELD, Event.ADMIT): State.RUNNING,
    (State.RUNNING, Event.PREEMPT): State.FROZEN,
    (State.QUEUED, Event.HOLD): State.HELD,
    (State.RUNNING, Event.HOLD): State.HELD,
    (State.FROZEN, Event.HOLD): State.HELD,
    (State.HELD, Event.REQUEUE): State.QUEUED,
    (State.HELD, Event.RELEASE): State.FROZEN,
    (State.QUEUED, Event.OVERFLOW): State.REMOTE,
    (State.REMOTE, Event.RETURN): State.QUEUED,
}


class Terms(Struct, omit_defaults=True):
    """What the config's rules say about one job. Each field with a reader is a key of a rule."""

    exempt: Annotated[bool, values.boolean] = False
    weight: Annotated[float, Meta(gt=0), values.number(0.01, 100)] = 1.0
    nice: Annotated[int | None, values.integer(0, 19)] = None
    max_time: Annotated[float | None, values.time] = None
    freeze_after: Annotated[float, values.time] = FREEZE_AFTER_S
    memory: Annotated[int | None, values.size] = None
    max_memory: Annotated[int | None, values.size] = None
    at_once: Annotated[int | None, values.integer(1, 10**6)] = None
    per_user: Annotated[bool, values.boolean] = False  # each user has `at_once` places
    at_once_rule: int = 0  # the jobs of one rule are counted together
    time_limit: Annotated[float | None, values.interval] = None  # of a batch job that states none
    overflow_after: Annotated[float | None, values.time] = None


class Slot(Struct, frozen=True):
    """All that decides a job's turn. An owner reorders their jobs by exchanging these."""

    terminal: int  # a user's terminals share equally
    # Within a terminal: by the outermost job's age, and then by its own.
    order: tuple[int, ...] = field(name="rank")
    position: int | None = None  # from an admin's `ctl move`; it goes ahead of all that have none


NO_SLOT = Slot(0, ())


class Rival(Struct):
    """A job that was in another's way. Of another user's job, only the name is kept."""

    program: str
    folder: str | None = None
    memory: int | None = None  # bytes
    build: int | None = None

    @classmethod
    def seen_by(
        cls, job: "Job", uid: int, program: str, folder: str, memory: int, build: int | None
    ) -> "Rival":
        name = program[-text.MAX_PATH :]
        return cls(name, folder[-text.MAX_PATH :], memory, build) if uid == job.uid else cls(name)

    @staticmethod
    def listed(rivals: list["Rival"]) -> str:
        """Return words such as `redis-server (600 MiB), another user's java`."""
        return ", ".join(
            f"another user's {each.program}"
            if each.memory is None
            else f"{each.program} ({text.size(each.memory)})"
            for each in rivals
        )


class Delay(Struct):
    """What a job has mostly waited for."""

    resource: str  # such as "cpus" or "memory"
    reason: str
    in_the_way: list[Rival] = []
    leftovers: int = 0  # the bytes that its owner's leftovers held


class Aim(Struct):
    """What it takes to undo the aiming of the OOM killer at a job's processes."""

    since: int  # clock ticks from boot; a process that is younger may have inherited the score
    scores: list[tuple[Pid, int, int]]  # each one's pid, start and earlier `oom_score_adj`


class Passing:
    """What is known of a job only while one daemon has it. The next one finds it out again."""

    is_ticket: bool = False  # a batch job with no process; see `jobs/tickets.py`
    outers: tuple["Job", ...] = ()  # the jobs that it runs inside
    workspaces: tuple[Workspace, ...] = ()  # those that its `place` names
    callers: tuple[tuple[int, int], ...] = ()  # the pid and start of each ancestor, nearest first
    supervisor: int = 0  # the pid of the parent that has spawned it, and adopts its orphans
    joins: bool = False  # its shim enters its cgroup by itself, once it is answered
    reason: str = ""  # for its last change of state
    preemptible: bool = True  # False where a shell would see the stop
    spared_until: float = 0.0  # it is not to be frozen before then
    waits_until: float = 0.0  # a command in it has said that it waits for batch jobs
    suspended: bool = False  # its own user stopped it, so a turn would be wasted on it
    in_use: bool = False  # a person has turned out to be using it
    refusal: str = ""  # why it can never start
    stays_local: str = ""  # why it cannot overflow
    memory: int = 0  # bytes, at the last reading
    released: bool = False  # it is no longer a job, though its process lives
    exit_status: int | None = None  # negative for a signal; None if the kernel has not told us


class Job(Struct, Passing, eq=False, kw_only=True, omit_defaults=True, dict=True, weakref=True):
    """A job, and its record in the spool. To rename or retype a field, see `spool.decode_record`.

    Intake fills in a new job. After that each field has one owner, which is mostly the registry.

    Times are on the monotonic clock, which neither a step of the date nor a suspend moves.
    """

    pid: Pid  # doubles as the job's id
    start: int  # clock ticks from boot to the process's start; tells a reused pid apart
    uid: int
    argv: Annotated[list[str], Meta(min_length=1)]
    build: int  # the process group of the typed command
    seniority: tuple[int, int]  # (start, pid) of the outermost job around this one, or its own
    since: float  # when the job entered its state
    origin: Origin = Origin.SHIM
    slot: Slot = NO_SLOT  # if none is given, it gets the one of its arrival
    state: State = State.QUEUED
    directory: str = field(default="", name="folder")
    command: str = ""  # the key of its estimate
    session: int = 0  # the terminal that it came from, which is its outermost job's Unix session
    typed_in: int = 0  # the session of the nearest real terminal above it, which may be an agent's
    outer: int | None = None
    shell: str = ""  # the governed shell that counts it
    place: Place = field(default=Place(), name="from")  # version 1 had another `place`
    batch: str | None = None  # a batch job's label: its id, and which attempt this is
    name: str = ""  # a batch job's `--name`
    terms: Terms = field(default_factory=Terms)
    pools: tuple[str, ...] = ()  # the enclosing cgroups that limit its memory
    pipeline: int = 0  # the pid that has started it and the other stages
    launcher: int = 0  # the pid of the `mpirun` or the like that has started it
    task: str = ""  # which of that launcher's ranks it is part of
    nice: int = 0  # the value that it has been given, if any
    nice_before: int = 0
    cpu_pool: CpuPool | None = None  # if it may use fewer CPUs than the daemon
    asked_memory: int | None = None  # by `governor run --memory`
    asked_max_memory: int | None = None  # by `governor run --max-memory`
    stated_cpus: float | None = None  # by `governor run --cpus`
    gpu_ask: gpu.Ask | None = None  # by `--gpus` and `--gpu-memory`
    has_place: bool = False  # its owner limits such jobs with `submit --at-once`

    cgroup: str | None = None  # None: governed by signals
    stopped_by_us: list[tuple[Pid, int]] = field(default_factory=list)  # pids and their starts
    shim_image: int | None = None  # identifies the shim's memory map; None once it is told to run
    first_image: int | None = None  # the same, but kept
    has_timeout: bool = False
    gpus: gpu.Grant | None = None  # from its start to its end
    peak_gpu_memory: int = 0  # bytes, on one GPU
    slurm_id: int | None = None

    held_by_owner: bool = False  # stays set after the hold, until the job next runs
    pinned: bool = False  # runs whatever the load
    removed: bool = False
    ended_as: str = ""  # its outcome, if governor is ending it
    cause: str = ""  # a sentence on why governor has stopped it, if that was for its own memory
    delay: Delay | None = None  # kept by `report/waits`
    out_of_room: bool = False  # it is frozen since memory has run out, and not by the policy
    aim: Aim | None = None
    spent: dict[State, float] = field(default_factory=dict)  # seconds in earlier states
    cpu: float = 0.0  # seconds
    peak_memory: int = 0
    oom_killed: bool = False
    crowd: tuple[int, int] | None = None  # kept by `report/crowds`

    def __post_init__(self) -> None:
        if not self.slot.order:
            order = (*self.seniority, self.start, self.pid)
            self.slot = Slot(self.session or self.build, order, self.slot.position)

    @cached_property
    def role(self) -> roles.Role:
        return role_of(self.origin, self.argv[0])

    @cached_property
    def inner(self) -> set["Job"]:
        """The jobs that run inside it, at any depth."""
        return set()

    def take_on(self, name: str, directory: str, command: str) -> None:
        """Take what only a batch job's runner can tell."""
        self.name, self.directory, self.command = name, directory, command

    def note_holder(self, is_owner: bool) -> None:
        """Call this before a hold. An admin's hold stays an admin's."""
        self.held_by_owner = is_owner and not self.is_held_by_admin
        self.pinned = False

    @property
    def is_held_by_admin(self) -> bool:
        return self.state is State.HELD and not self.held_by_owner

    @property
    def holders(self) -> set[str]:
        """Who holds its workspaces."""
        return {each.held_by for each in self.workspaces if each.held_by}

    def put_inside(self, *outers: "Job") -> None:
        for outer in outers:
            self.outers += () if self in outer.inner else (outer,)
            outer.inner.add(self)

    def leave_tree(self) -> None:
        """It keeps its `outers`, so that its end can be accounted for."""
        for outer in self.outers:
            outer.inner.discard(self)
        for job in self.inner:
            job.outers = tuple(each for each in job.outers if each is not self)
        self.inner.clear()

    @property
    def heavy(self) -> bool:
        return not self.role.waits_for_cpu

    @property
    def program(self) -> str:
        return self.argv[0].rpartition("/")[2]

    @property
    def terminal(self) -> int:
        return self.slot.terminal

    @property
    def stated_memory(self) -> int | None:
        return self.asked_memory or self.terms.memory

    @property
    def max_memory(self) -> int | None:
        """The bytes above which it is ended: the lower of its owner's limit and its rule's."""
        return min(filter(None, (self.asked_max_memory, self.terms.max_memory)), default=None)

    @property
    def launched(self) -> bool:
        """Whether the process is the program by now, rather than a shim that has yet to ask."""
        return self.shim_image is None

    @property
    def lacks_gpus(self) -> bool:
        """Whether it must not start, however it would come to, before it is given GPUs."""
        return self.gpu_ask is not None and not (self.gpus or self.launched or self.removed)

    @property
    def has_run(self) -> bool:
        """Whether it was ever admitted. A process that was caught running may wait before that."""
        return self.state is State.RUNNING or State.RUNNING in self.spent

    @property
    def waiting_since(self) -> float:
        """Return when its wait began. A failed attempt in Slurm does not restart it."""
        earlier = self.spent.get(State.QUEUED, 0.0) + self.spent.get(State.REMOTE, 0.0)
        return self.since - (earlier if self.state is State.QUEUED else 0.0)

    @property
    def order(self) -> tuple[int, ...]:
        return self.slot.order

    def can(self, event: Event) -> bool:
        return (self.state, event) in TRANSITIONS

    def apply(self, event: Event, now: float) -> None:
        following = TRANSITIONS[self.state, event]
        self.spent[self.state] = self.time_in(self.state, now)
        self.state, self.since = following, now
        if self.slot.position is not None and event not in (Event.OVERFLOW, Event.RETURN):
            self.slot = structs.replace(self.slot, position=None)
        if event is not Event.PREEMPT:
            self.out_of_room = False
        if event is Event.ADMIT:
            self.held_by_owner = False

    def time_in(self, state: State, now: float) -> float:
        return self.spent.get(state, 0.0) + (now - self.since if state is self.state else 0.0)
