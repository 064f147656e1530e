"""The ways to run a storm. Each prepares itself in a sandbox, and says how to start the work."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.autogroup import need_autogroups
from benchmarks.product import Governor, need_root
from benchmarks.report import Failed, Unavailable
from benchmarks.sandbox import Command, Sandbox
from benchmarks.workload import need

MAKE_VARIABLE = "BENCHMARK_MAKE"


@dataclass(frozen=True)
class Launch:
    job: str  # stands for the work program in a job's command line
    build: tuple[str, ...] = ("make", "-j8")  # run in a directory with `Makefile` and `jobs.sh`
    lowered: bool = False  # whether the terminal's autogroup is at nice 19
    shell: tuple[Command, ...] = ()  # what each terminal's shell runs inside


Peer = Callable[[Sandbox, Path], AbstractContextManager[Launch]]


@contextmanager
def nothing(box: Sandbox, work: Path) -> Iterator[Launch]:
    yield Launch(str(work))


@contextmanager
def nice(box: Sandbox, work: Path) -> Iterator[Launch]:
    yield Launch(str(work), ("nice", "make", "-j8"))


@contextmanager
def idle_group(box: Sandbox, work: Path) -> Iterator[Launch]:
    need_autogroups()
    yield Launch(str(work), lowered=True)


@contextmanager
def make_j(box: Sandbox, work: Path) -> Iterator[Launch]:
    yield Launch(str(work), ("make", f"-j{len(box.cpus)}"))


@contextmanager
def make_l(box: Sandbox, work: Path) -> Iterator[Launch]:
    yield Launch(str(work), (_recent_make(box), "-j8", f"-l{len(box.cpus)}"))


@contextmanager
def task_spooler(box: Sandbox, work: Path) -> Iterator[Launch]:
    tsp = need("tsp", "task-spooler")
    box.env["TS_SOCKET"] = str(box.path / "tsp.socket")
    box.spawn(tsp, "-S", str(len(box.cpus))).wait()
    yield Launch(f"{tsp} -n -f {work}")


def gnu_parallel(box: Sandbox) -> str:
    program = need("parallel", "parallel")
    if "GNU" not in box.run(program, "--version"):
        raise Unavailable(f"{program} is not GNU parallel (Debian: apt install parallel)")
    return program


@contextmanager
def parallel(box: Sandbox, work: Path) -> Iterator[Launch]:
    program = gnu_parallel(box)
    yield Launch(str(work), (program, "-j8", "--load", str(len(box.cpus)), "-a", "jobs.sh"))


@contextmanager
def classic(box: Sandbox, work: Path) -> Iterator[Launch]:
    product = Governor(box)
    with product.daemon("--policy", "classic"):
        yield Launch(str(product.wrap(work.name)))


@contextmanager
def governor(box: Sandbox, work: Path) -> Iterator[Launch]:
    product = Governor(box)
    with product.daemon():
        yield Launch(str(product.wrap(work.name)))


@contextmanager
def watch(box: Sandbox, work: Path) -> Iterator[Launch]:
    need_root()
    with Governor(box).daemon(config=f'watch = ["{work.name}"]'):
        yield Launch(str(work))


@contextmanager
def shell(box: Sandbox, work: Path) -> Iterator[Launch]:
    product = Governor(box)
    with product.daemon():
        yield Launch(str(as_compiler(work)), shell=(product.command, "shell", "--"))


@contextmanager
def make_in_shell(box: Sandbox, work: Path) -> Iterator[Launch]:
    """`governor shell -- make -j8` with no daemon running yet. `work` must be a real compiler."""
    yield Launch(str(work), (str(Governor(box).command), "shell", "--", "make", "-j8"))


def as_compiler(work: Path) -> Path:
    """Copies the work program to a name that a governed shell takes for a compiler's."""
    return shutil.copy(work, work.with_name("work-gcc"))


def _recent_make(box: Sandbox) -> str:
    """GNU make 4.4 or later, whose -l counts what is runnable now rather than the average."""
    for name in filter(None, (os.environ.get(MAKE_VARIABLE), "make", "gmake")):
        if path := shutil.which(name):
            path = os.path.abspath(path)
            version = re.match(r"GNU Make (\d+)\.(\d+)", box.run(path, "--version"))
            if version and (int(version[1]), int(version[2])) >= (4, 4):
                return path
    remedy = f"put GNU make 4.4 on PATH or in ${MAKE_VARIABLE}"
    micromamba = shutil.which("micromamba")
    if micromamba is None:
        raise Unavailable(f"{remedy}, or install micromamba, which can fetch it")
    prefix = Path(shelf().name, "make")
    create = [micromamba, "create", "--yes", "--root-prefix", box.path / "mamba"]
    try:
        if not (prefix / "bin/make").exists():
            box.run(*create, "--prefix", prefix, "--channel", "conda-forge", "make>=4.4")
    except Failed:
        raise Unavailable(f"micromamba could not fetch make; {remedy}") from None
    return str(prefix / "bin/make")


@cache
def shelf() -> TemporaryDirectory[str]:
    """Keeps a download from one sandbox to the next, and is removed when this program ends."""
    return TemporaryDirectory(prefix="benchmark-")


PEERS: dict[str, Peer] = {
    "nothing": nothing,
    "nice": nice,
    "idle-group": idle_group,
    "make-l": make_l,
    "task-spooler": task_spooler,
    "parallel": parallel,
    "classic": classic,
    "governor": governor,
    "shell": shell,
    "watch": watch,
}
DEFAULT_PEERS = [name for name in PEERS if name not in ("nice", "parallel", "classic", "watch")]
