"""The kinds of storm, as data, with the governor's target in each."""

from dataclasses import dataclass
from enum import Enum, auto

from benchmarks.sandbox import CORES


class Kind(Enum):
    BUILD = auto()  # governed jobs under `make -j8`
    COMPILE = auto()  # the same, but each job is a real C++ compile
    SCRIPT = auto()  # governed calls one after another, which someone waits for
    UNGOVERNED = auto()  # work that someone waits for, and that no peer is told of


@dataclass(frozen=True)
class Terminal:
    jobs: int
    cpu_s: float  # in each process; for a real compile, a generous guess, used only for a time-out
    wait_s: float = 0
    width: int = 1
    kind: Kind = Kind.BUILD
    after_s: float = 0

    @property
    def foreground(self) -> bool:
        return self.kind in (Kind.SCRIPT, Kind.UNGOVERNED)


@dataclass(frozen=True)
class Scene:
    about: str
    terminals: list[Terminal]
    targets: dict[str, float]

    @property
    def cpu_s(self) -> float:
        return sum(t.jobs * t.width * t.cpu_s for t in self.terminals)

    @property
    def idle_s(self) -> float:
        """How long it is until any job can use a core."""
        return min(t.after_s + t.wait_s for t in self.terminals)


EDITOR = {"key": 1.05, "key95": 1.5}

SCENES = {
    "burst": Scene(
        "8 terminals, each with 4 jobs of 0.5 s",
        8 * [Terminal(4, 0.5)],
        {"time": 1.04, "started": 2 * CORES, **EDITOR},
    ),
    "short": Scene(
        "8 terminals, each with 40 jobs of 50 ms",
        8 * [Terminal(40, 0.05)],
        {"time": 1.15, **EDITOR},
    ),
    "wide": Scene(
        "8 terminals, each with a job of 4 processes of 0.4 s",
        8 * [Terminal(1, 0.4, width=4)],
        {"time": 1.04, **EDITOR},
    ),
    "sleepy": Scene(
        "8 terminals, each with 4 jobs that wait 0.7 s, then work 0.3 s",
        8 * [Terminal(4, 0.3, wait_s=0.7)],
        {"time": 1.10, **EDITOR},
    ),
    "rush": Scene(
        "ungoverned work wants both cores for 1.5 s, a second after 4 jobs of 2.5 s began",
        4 * [Terminal(1, 2.5)] + 2 * [Terminal(1, 1.5, kind=Kind.UNGOVERNED, after_s=1)],
        {"time": 1.10, "fg": 1.10},
    ),
    "serial": Scene(
        "50 governed calls of 20 ms in a row, beside 2 builds of 24 jobs of 0.5 s",
        # The builds outlast the calls even under a peer that makes each call wait for a job.
        2 * [Terminal(24, 0.5)] + [Terminal(50, 0.02, kind=Kind.SCRIPT, after_s=0.5)],
        {"time": 1.04, "fg": 1.6},
    ),
    "builds": Scene(
        "4 terminals, each with 4 real C++ compiles",
        4 * [Terminal(4, 1.5, kind=Kind.COMPILE)],
        {"time": 1.03, **EDITOR},
    ),
}

CAUGHT_TARGETS = {name: dict(scene.targets) for name, scene in SCENES.items()}
CAUGHT_TARGETS["short"]["time"] = 1.06  # there is no shim to pay for
del CAUGHT_TARGETS["burst"]["started"]  # a job begins before it can be frozen
