"""A directory, spool, environment and cgroup for one measurement, which leaves nothing behind."""

import ctypes
import os
import pwd
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks import cgroups
from benchmarks.report import ENDING_SIGNALS, Failed

CORES = 2  # the scenes are sized for this many, and their targets are set for it
PATIENCE_S = 60  # far longer than any step should take
PR_SET_CHILD_SUBREAPER = 36
OUTSIDE_SETTINGS = ("GOVERNOR_", "LOAD", "MAKE", "MFLAGS", "PARALLEL", "PYTHON", "TS_", "XDG_")

Command = str | Path


@dataclass
class Sandbox:
    path: Path
    env: dict[str, str]
    cpus: list[int]
    cgroup: Path | None
    strangers: set[psutil.Process]  # children from before, such as the `tee` of `> >(tee log)`
    freezer: str  # for any daemon that is started here
    cleanup: ExitStack
    spawned: list[subprocess.Popen[bytes]] = field(default_factory=list)
    user: pwd.struct_passwd | None = None  # who runs the commands, if not we

    def hand_to(self, user: pwd.struct_passwd) -> None:
        """Run all further commands as a user, to whom the directories and cgroups are given."""
        self.user = user
        cgroup_files = self.cgroup.glob("**/cgroup.procs") if self.cgroup else ()
        cgroups = [each for file in cgroup_files for each in (file, file.parent)]
        for path in (self.path, self.env["XDG_RUNTIME_DIR"], *cgroups):
            os.chown(path, user.pw_uid, user.pw_gid)

    def spawn(self, *command: Command, **popen: Any) -> subprocess.Popen[bytes]:
        """Starts a command in a Unix session of its own, as a terminal would.

        The governor lowers the priority of a session that has jobs, so none may be in the caller's.
        """
        with (self.path / "output").open("ab") as output:
            defaults = {
                "cwd": self.path,
                "env": self.env,
                "stdin": subprocess.DEVNULL,
                "stdout": output,
                "stderr": output,
                "start_new_session": True,
            }
            if self.user:
                defaults |= {"user": self.user.pw_uid, "group": self.user.pw_gid}
                defaults["extra_groups"] = []
            self.spawned.append(subprocess.Popen(command, **defaults | popen))
        return self.spawned[-1]

    def run(self, *command: Command) -> str:
        """Runs a command that must succeed, and returns what it printed."""
        process = self.spawn(*command, stdout=subprocess.PIPE)
        try:
            printed, _ = process.communicate(timeout=PATIENCE_S)
        except subprocess.TimeoutExpired:
            raise self.failure(f"{command[0]} took over {PATIENCE_S} s") from None
        self.check(process)
        return printed.decode()

    def check(self, process: subprocess.Popen[bytes]) -> None:
        if process.poll():
            command = shlex.join(map(str, process.args))
            raise self.failure(f"`{command}` ended with status {process.returncode}")

    def failure(self, what: str) -> Failed:
        last_lines = (self.path / "output").read_text(errors="replace").splitlines()[-10:]
        return Failed("\n  ".join([what, *last_lines]))

    def wait_until(self, done: Callable[[], object], what: str, every_s: float = 0.01) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not done():
            if time.monotonic() > deadline:
                raise self.failure(f"waited {PATIENCE_S} s for {what}")
            time.sleep(every_s)

    def processes(self) -> list[psutil.Process]:
        """Everything started here, orphans included."""
        found = set(psutil.Process().children(recursive=True))
        for stranger in self.strangers:
            with suppress(psutil.NoSuchProcess):
                found -= {stranger, *stranger.children(recursive=True)}
        return list(found)

    def end_processes(self) -> None:
        """SIGKILL also ends a process that is frozen or stopped."""
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            for child in self.spawned:
                child.wait()
            with suppress(OSError):  # EINVAL, for one that is reaped just then
                psutil.wait_procs(processes, timeout=0.1)


def _enter_cgroup(name: str, cleanup: ExitStack) -> Path | None:
    home = cgroups.cgroup_of(os.getpid())
    if home is None:
        return None
    try:
        (home / name).mkdir(0o755)
        cleanup.callback(cgroups.remove, home / name)
        cgroups.join(home / name)
    except OSError:  # not delegated to this user; the governor will use signals
        return None
    cleanup.callback(cgroups.join, home)
    return home / name


def _environment(path: Path, runtime: Path) -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if not k.startswith(OUTSIDE_SETTINGS)}
    for kind in ("CACHE", "CONFIG", "DATA", "STATE"):
        env[f"XDG_{kind}_HOME"] = str(path / kind.lower())
    return env | {
        "HOME": str(path),
        "TMPDIR": str(path),
        "XDG_RUNTIME_DIR": str(runtime),
        "GOVERNOR_SPOOL": str(runtime / "spool"),
        "CCACHE_DISABLE": "1",
    }


@contextmanager
def _uninterrupted() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def sandbox(freezer: str = "auto") -> Iterator[Sandbox]:
    """Moves this process into a new sandbox on `CORES` CPUs; what it starts inherits that."""
    cleanup = ExitStack()

    def scratch(parent: str | None) -> Path:
        directory = tempfile.TemporaryDirectory(prefix="benchmark-", dir=parent)
        return Path(cleanup.enter_context(directory))

    try:
        with _uninterrupted():
            # Orphans, such as a daemon that detaches, stay our descendants and so can be found.
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
            path = scratch(None)
            runtime = scratch("/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
            allowed = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, allowed[:CORES])
            cleanup.callback(os.sched_setaffinity, 0, allowed)
            box = Sandbox(
                path=path,
                env=_environment(path, runtime),
                cpus=allowed[:CORES],
                cgroup=_enter_cgroup(path.name, cleanup),
                strangers=set(psutil.Process().children()),
                freezer=freezer,
                cleanup=cleanup,
            )
            cleanup.callback(box.end_processes)
        yield box
    finally:
        with _uninterrupted():
            cleanup.close()
