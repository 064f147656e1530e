"""What governor may do to a command. This is the one place that decides it."""

from dataclasses import dataclass
from enum import Enum, auto


class Freeze(Enum):
    """When a command may be frozen for memory."""

    EARLY = auto()  # as soon as the jobs that grow might not all fit
    LATE = auto()  # only when they surely would not, since it may have a deadline
    NEVER = auto()


@dataclass(frozen=True, eq=False)
class Role:
    waits_for_cpu: bool
    waits_for_memory: bool
    gives_way: bool  # to other work, while it is busy
    freeze: Freeze
    reason: str


# fmt: off
#                    waits for  waits for  gives
#                    a CPU      memory     way    freeze
LEFT_OUT    = Role(  False,     False,     False, Freeze.NEVER, "it has LOAD=off, or is exempt")
OWN         = Role(  False,     False,     False, Freeze.NEVER, "it is part of governor")
BATCH       = Role(  True,      True,      True,  Freeze.EARLY, "it is a batch job")
BUILD_STEP  = Role(  True,      True,      True,  Freeze.EARLY, "it is a compiler or a linker")
NAMED       = Role(  True,      True,      True,  Freeze.LATE,  "someone has named it")
AT_TERMINAL = Role(  False,     False,     False, Freeze.NEVER, "it reads the terminal")
ON_DESKTOP  = Role(  False,     False,     False, Freeze.NEVER, "it uses the display or sound")
UNREADABLE  = Role(  False,     False,     False, Freeze.NEVER, "it may have had LOAD=off")
SERVER      = Role(  False,     False,     True,  Freeze.LATE,  "it listens on a socket")
BIG         = Role(  False,     True,      True,  Freeze.LATE,  "it was big last time")
PLAIN       = Role(  False,     False,     True,  Freeze.LATE,  "it may be heavy")
# fmt: on

IN_USE = (AT_TERMINAL, ON_DESKTOP)

TABLE = (  # the first fact that holds decides
    ("is_left_out", LEFT_OUT),
    ("is_own", OWN),
    ("is_batch", BATCH),
    ("is_build_step", BUILD_STEP),
    ("is_named", NAMED),
    ("is_at_terminal", AT_TERMINAL),
    ("is_on_desktop", ON_DESKTOP),
    ("has_lost_its_environment", UNREADABLE),
    ("listens", SERVER),
    ("was_big", BIG),
)


def classify(facts: object) -> Role:
    """`facts` has those of the table's facts that it can know. Each is read only if it matters."""
    return next((role for fact, role in TABLE if getattr(facts, fact, False)), PLAIN)
