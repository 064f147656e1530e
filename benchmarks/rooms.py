"""Running a command where a real kernel limit leaves it a set amount of memory.

That is a memory cgroup or, inside a guest, the whole machine. Commands run as an ordinary user.
"""

import os
import pwd
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import guest, workload
from benchmarks.memory_limit import V1, MemoryCgroup, memory_cgroups
from benchmarks.product import Governor
from benchmarks.report import Unavailable
from benchmarks.sandbox import Sandbox, sandbox

MIB = 2**20
PATIENCE_S = 180  # a command that takes longer counts as lost
POLL_S = 0.02


def _table(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}


@dataclass
class InCgroup:
    cgroup: MemoryCgroup

    def enter(self, *command: str) -> tuple[str, ...]:
        return self.cgroup.inside(*command)

    def leave_room_for(self, size: int) -> None:
        self.cgroup.set_limit(size)

    def used(self) -> int:
        """The bytes that the kernel cannot drop."""
        name = "memory.usage_in_bytes" if self.cgroup.files is V1 else "memory.current"
        stats = _table(self.cgroup.path / "memory.stat")
        usage = int((self.cgroup.path / name).read_text())
        return usage - stats["active_file"] - stats["inactive_file"]


@dataclass
class WholeMachine:
    ballast: Path
    before: int = 0

    def enter(self, *command: str) -> tuple[str, ...]:
        return command

    def _free(self) -> int:
        """Code that is in use does not count as free, since a program cannot run without it."""
        info = _table(Path("/proc/meminfo"))
        return (info["MemAvailable:"] - max(info["Mapped:"] - info["Shmem:"], 0)) * 1024

    def leave_room_for(self, size: int) -> None:
        with self.ballast.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, max(self._free() - size, 1))
        self.before = self._free()

    def used(self) -> int:
        return self.before - self._free()


@dataclass
class Room:
    """Commands are lines for `sh`, which find the benchmarks' programs in $PROGRAMS."""

    box: Sandbox
    memory: InCgroup | WholeMachine
    prefix: tuple[str | Path, ...] = ()

    def start(self, line: str) -> subprocess.Popen[bytes]:
        directory = tempfile.mkdtemp(dir=self.box.path)
        os.chown(directory, self.box.user.pw_uid, self.box.user.pw_gid)
        return self.box.spawn(*self.prefix, *self.memory.enter("sh", "-c", line), cwd=directory)

    def time(self, line: str, meanwhile: Callable[[], object] = lambda: None) -> float | None:
        """Return the seconds that a command takes, without its shell's start, or None if lost."""
        stamps = self.box.path / "stamps"
        stamps.unlink(missing_ok=True)
        stamp = f"date +%s.%N >>{stamps}"
        process = self.start(f"{stamp}; ({line}) && {stamp}")
        deadline = time.monotonic() + PATIENCE_S
        while process.poll() is None and time.monotonic() < deadline:
            meanwhile()
            time.sleep(POLL_S)
        if process.poll() != 0:
            return None
        began, ended = map(float, stamps.read_text().split())
        return ended - began


@contextmanager
def room(
    peer: str,
    size: int,
    whole_machine: bool = False,
    freezer: str = "auto",
    config: str = "",
) -> Iterator[Room]:
    """The peer is `nothing`, `governor`, or the path of an OOM daemon, which is for guests only.

    The size is left after the peer has started, so the peer's own memory is not part of it.
    """
    if os.geteuid():
        raise Unavailable("it needs root, to set memory limits")
    with sandbox(freezer) as box:
        box.env["PROGRAMS"] = str(shutil.copytree(workload.PROGRAMS, box.path / "programs"))
        box.env["PATH"] = f"{Governor(box).command.parent}:/usr/bin:/bin"
        if whole_machine:
            guest.check_inside()
            memory = WholeMachine(Path(box.env["XDG_RUNTIME_DIR"], "ballast"))
        else:
            memory = InCgroup(memory_cgroups(box).make("room"))
            shutil.chown(memory.cgroup.path / "cgroup.procs", "nobody")
        if peer not in ("nothing", "governor"):
            assert whole_machine
            box.spawn(peer)
        box.hand_to(pwd.getpwnam("nobody"))
        found = Room(box, memory)
        if peer == "governor":
            (product := Governor(box)).start(config=config)
            found.prefix = product.command, "shell", "--"
        memory.leave_room_for(size)
        yield found
