"""The processes that are to pay for memory: telling them why, and noticing that one is killed."""

import asyncio
import os
import signal
from collections.abc import Callable

from governor.core import programs, roles
from governor.core.job import Job
from governor.linux import proc
from governor.memory import oom_kills
from governor.memory.suspects import Part
from governor.report.notices import Notices, Stderr
from governor.workspaces import naming


def name_of(job: Job, process: proc.Process) -> str:
    if process.pid == job.pid:
        return f"{job.program} (job {job.pid})"
    return f"{programs.name_of(naming.named_argv(process))} (in job {job.pid})"


def _is_killed(process: proc.Process) -> bool:
    is_dying = proc.pending_signals(process.pid) & proc.bit(signal.SIGKILL)
    return bool(is_dying) or not proc.find(process.pid, process.start)


class Target:
    """Keeps what is needed to say why a command has died, since that goes when it dies."""

    def __init__(
        self, job: Job, part: Part, counter: str, notices: Notices, on_exit: Callable[[], None]
    ) -> None:
        """`counter` is the file that counts the OOM killer's victims around the job."""
        self.job, self.part, self.notices = job, part, notices
        self.root = root = part.roots[0]
        self.name = name_of(job, root)
        self.cause = ""
        self.counter, self.kills = counter, oom_kills.count(counter)
        self.ancestors = list(proc.ancestors(root))
        self.stream = proc.link(root.pid, "fd/2")
        self.is_owner_told = False
        # In a big build the biggest compiler changes all the time, and `make` reports its death.
        self.is_build_step = job.role is roles.BUILD_STEP
        self.stderr: Stderr | None = None
        if not self.is_build_step:
            self.stderr = notices.open_stderr(self._way_to_stderr(), job.uid)
        self.handle = proc.open_handle(root.pid, root.start)
        if self.handle is not None:
            asyncio.get_running_loop().add_reader(self.handle, on_exit)

    def _way_to_stderr(self) -> proc.Process:
        """One that cannot be frozen may die at any moment, so go through the shell above it."""
        above = () if self.part.facts.may_stop else self.ancestors[:1]
        return next(
            (each for each in above if proc.link(each.pid, "fd/2") == self.stream), self.root
        )

    def is_still(self, part: Part) -> bool:
        """Whether it is the part that grows. We must not keep a stream open that it has closed."""
        is_root = any(each.pid == self.root.pid for each in part.roots)
        return is_root and proc.link(self.root.pid, "fd/2") == self.stream

    def was_hit(self) -> bool:
        """Whether the OOM killer has struck since the last call, and a big process has died.

        If so, only the commands that have lost one are still the target.
        """
        before, self.kills = self.kills, oom_kills.count(self.counter)
        if self.kills <= before:
            return False
        biggest = max(each.rss for each in self.part.processes)
        victims = [p for p in self.part.processes if 2 * p.rss >= biggest and _is_killed(p)]
        if victims:
            self.part = self.part.around(victims)
        return bool(victims)

    def tell(self, news: str, is_last: bool = False) -> None:
        """Write to its stderr and to its owner. A cache would keep a living compiler's stderr."""
        line, uid = f"{self.name} {news}", self.job.uid
        if is_last and not self.stderr:
            self.stderr = self.notices.open_stderr(self._nearest_alive(), uid)
        if self.stderr:
            self.stderr.say(line)
        if not (is_last and self.is_owner_told):
            is_on_terminal = bool(self.stderr) and self.stream.startswith(("/dev/pts", "/dev/tty"))
            self.notices.to_owner(self._nearest_alive(), uid, line, not is_on_terminal)
        self.is_owner_told = True

    def _nearest_alive(self) -> proc.Process:
        line = (self.root, *self.ancestors)
        return next((each for each in line if not _is_killed(each)), self.root)

    def close(self) -> "asyncio.Task[None] | None":
        """Return a task that ends when all that it was told has been written."""
        if self.handle is not None:
            asyncio.get_running_loop().remove_reader(self.handle)
            os.close(self.handle)
        return self.stderr.close() if self.stderr else None
