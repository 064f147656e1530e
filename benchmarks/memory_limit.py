"""A memory cgroup with no swap, on cgroup v1 or v2, below the one that this process is in."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import cgroups
from benchmarks.report import Unavailable
from benchmarks.sandbox import Sandbox


@dataclass(frozen=True)
class Files:
    limit: str
    swap: str
    peak: str
    events: str


V1 = Files(
    "memory.limit_in_bytes",
    "memory.memsw.limit_in_bytes",
    "memory.max_usage_in_bytes",
    "memory.oom_control",
)
V2 = Files("memory.max", "memory.swap.max", "memory.peak", "memory.events")


@dataclass(frozen=True)
class MemoryCgroup:
    path: Path
    files: Files

    def inside(self, *command: str) -> tuple[str, ...]:
        """A command line that joins this cgroup, and then becomes `command`."""
        return "sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self.path / "cgroup.procs"), *command

    def set_limit(self, size: int) -> None:
        (self.path / self.files.limit).write_text(str(size))
        swap = self.path / self.files.swap
        if swap.exists():
            swap.write_text(str(size if self.files is V1 else 0))  # v1 limits memory plus swap
        elif psutil.swap_memory().total:
            raise Unavailable("this kernel cannot limit a cgroup's swap; boot with swapaccount=1")

    def peak(self) -> int:
        try:
            return int((self.path / self.files.peak).read_text())
        except FileNotFoundError:
            raise Unavailable("a cgroup's peak memory needs Linux 5.19 or later") from None

    def oom_kills(self) -> int:
        # v1 counts a kill only in the victim's own cgroup; v2 counts it in those above, too.
        pattern = f"**/{self.files.events}" if self.files is V1 else self.files.events
        tables = (dict(map(str.split, f.read_text().splitlines())) for f in self.path.glob(pattern))
        return sum(int(table["oom_kill"]) for table in tables)


@dataclass(frozen=True)
class MemoryCgroups:
    """Makes a new cgroup for each build, since not every kernel can reset the counters."""

    parent: Path
    files: Files

    def make(self, name: str, limit: int | None = None) -> MemoryCgroup:
        cgroup = MemoryCgroup(self.parent / name, self.files)
        cgroup.path.mkdir()
        if limit:
            cgroup.set_limit(limit)
        return cgroup


def memory_cgroups(box: Sandbox) -> MemoryCgroups:
    """Call this before starting anything in the sandbox, which removes the cgroups at its end."""
    home = cgroups.cgroup_of(os.getpid(), "memory")
    if home is None:
        return MemoryCgroups(_enable_on_v2(box), V2)
    parent = home / box.path.name
    try:
        parent.mkdir()
    except OSError as error:
        raise Unavailable(f"cannot make a memory cgroup: {error}; run as root") from None
    box.cleanup.callback(cgroups.remove, parent)
    box.cleanup.callback(box.end_processes)  # runs first: only an empty cgroup can be removed
    return MemoryCgroups(parent, V1)


def _enable_on_v2(box: Sandbox) -> Path:
    if not box.cgroup or "memory" not in (box.cgroup / "cgroup.controllers").read_text().split():
        raise Unavailable(
            "a cgroup below this one cannot have the memory controller; "
            "start from the root cgroup (as root: `echo $$ > /sys/fs/cgroup/cgroup.procs`)"
        )
    # A cgroup that passes a controller to its children may hold no process itself.
    (box.cgroup / "unlimited").mkdir()
    cgroups.join(box.cgroup / "unlimited")
    (box.cgroup / "cgroup.subtree_control").write_text("+memory")
    return box.cgroup
