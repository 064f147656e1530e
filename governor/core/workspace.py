"""A workspace and its budget, and where in one a command or a job comes from."""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, structs

from governor.core import text
from governor.core.values import LEAST_MEMORY_LIMIT

MAX_WEIGHT = 100
Weight = Annotated[float, Meta(ge=1, le=MAX_WEIGHT)]
Holder = Literal["", "owner", "admin"]


class Kind(StrEnum):
    TERMINAL = "terminal"
    SHELL = "shell"  # a `governor shell`
    BATCH = "batch"  # a user's batch queue
    USER = "user"  # no workspace to its owner, but the root of all theirs, and their budget
    SESSION = "session"  # a Unix session with no terminal, such as an IDE's


class Budget(Struct, frozen=True, omit_defaults=True):
    """The most that some jobs and commands may use together."""

    memory: Annotated[int, Meta(ge=LEAST_MEMORY_LIMIT, le=2**62)] | None = None  # bytes
    cpus: Annotated[float, Meta(ge=0.01, le=1e6)] | None = None
    gpus: Annotated[int, Meta(ge=0)] | None = None  # that they have all or a share of
    time_limit: Annotated[float, Meta(gt=0)] | None = None  # seconds, for each batch job

    def within(self, other: "Budget") -> "Budget":
        pairs = zip(structs.astuple(self), structs.astuple(other), strict=True)
        return Budget(*(min((n for n in each if n is not None), default=None) for each in pairs))

    def refusal(self, needs: "Budget") -> str:
        """Say why a job with these needs could never start."""
        for key, show in text.BUDGET_PARTS.items():
            asked, most = getattr(needs, key), getattr(self, key)
            if asked and most is not None and asked > (math.ceil(most) if key == "cpus" else most):
                return f"the job asks for {show(asked)}, and your budget allows {show(most)}"
        return ""

    @classmethod
    def needed(
        cls, memory: int | None, cpus: float | None, gpus: int, time_limit: float | None = None
    ) -> "Budget":
        size = max(memory, LEAST_MEMORY_LIMIT) if memory else None
        return cls(size, cpus or None, gpus or None, time_limit)


def user_id(uid: int) -> str:
    return f"u{uid}"


def is_user(pool: str) -> bool:
    return pool.startswith("u")


def whose(pool: str) -> str:
    """Return a word for what has a budget."""
    return "user" if is_user(pool) else "workspace"


class Workspace(Struct, eq=False, kw_only=True, omit_defaults=True):
    """This is also its record in the spool."""

    id: str  # such as "w3"; it also names its pool of memory
    uid: int
    groups: list[int] = []
    kind: Kind
    leader: int = 0  # the pid of its shell
    start: int = 0  # of that process; 0 if we have never seen it
    outer: str = ""  # the workspace that it was opened in, or else its user
    name: str = ""  # if someone has given it one
    directory: str = ""  # as last seen
    agent: str = ""  # the name of the agent or editor that was last seen in it
    asked: Budget = Budget()  # by its owner
    imposed: Budget = Budget()  # by an admin
    budget: Budget = Budget()  # the lowest of those and the config's
    weight: Weight = 1.0
    held_by: Holder = ""

    @property
    def title(self) -> str:
        """Return a name such as `claude@api`."""
        if self.name or self.kind is Kind.BATCH:
            return self.name or "batch"
        folder = self.directory.rpartition("/")[2] or self.directory
        return "@".join(filter(None, (self.agent, folder))) or self.id


def weight_of(workspaces: Iterable[Workspace]) -> float:
    """Return the weight of a workspace, given with those around it."""
    return max((each.weight for each in workspaces), default=1.0)


class Agent(NamedTuple):
    """A program that runs commands for a person. An editor or a REPL counts as one."""

    name: str
    pid: int
    start: int


class Place(Struct, frozen=True, omit_defaults=True):
    """What a command or a job inherits from whatever started it, and keeps if it detaches."""

    within: tuple[str, ...] = ()  # the id of its workspace, of those around that, and of its user
    agent: Agent | None = None
    protected: bool = False

    @property
    def workspace(self) -> str:
        return self.within[0] if self.within else ""
