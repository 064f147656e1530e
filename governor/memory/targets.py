"""The processes that are to pay for memory: telling them why, and noticing that one is killed."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice, takewhile

from governor.core import programs, roles
from governor.core.job import Job
from governor.linux import proc
from governor.memory import oom_kills
from governor.memory.suspects import Part
from governor.report.notices import Notices
from governor.workspaces import naming, relatives


def name_of(job: Job, process: proc.Process) -> str:
    if process.pid == job.pid:
        return f"{job.program} (job {job.pid})"
    return f"{programs.name_of(naming.named_argv(process))} (in job {job.pid})"


def _stderr(process: proc.Process) -> str:
    return proc.link(process.pid, "fd/2")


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
        self.stream = _stderr(root)
        # In a big build the biggest compiler changes all the time, and `make` reports its death.
        ways = [] if job.role is roles.BUILD_STEP else self._ways_to_stderr()
        self.stderrs = [notices.open_stderr(each, job.uid) for each in ways]
        self.handle = proc.open_handle(root.pid, root.start)
        if self.handle is not None:
            asyncio.get_running_loop().add_reader(self.handle, on_exit)

    def _ways_to_stderr(self) -> Iterator[proc.Process]:
        # One that cannot be frozen may die at any moment, so go through the shell above it.
        near = () if self.part.facts.may_stop else self.ancestors[:1]
        yield next((each for each in near if _stderr(each) == self.stream), self.root)
        if relatives.is_worker(self.root):  # whatever starts a browser may discard its stderr
            inside = takewhile(lambda each: each.name != "governor", self.ancestors)
            above = islice((each for each in inside if _stderr(each) != self.stream), 1)
            yield from (each for each in above if not _stderr(each).startswith("/"))

    def is_still(self, part: Part) -> bool:
        """Whether it is the part that grows. We must not keep a stream open that it has closed."""
        is_root = any(each.pid == self.root.pid for each in part.roots)
        return is_root and _stderr(self.root) == self.stream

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
        line, uid, above = f"{self.name} {news}", self.job.uid, self.ancestors
        if is_last and not self.stderrs:
            self.stderrs = [self.notices.open_stderr(self._first_alive(self.root, *above), uid)]
        for each in self.stderrs:
            each.say(line)
        is_on_terminal = self.stderrs and self.stream.startswith(("/dev/pts", "/dev/tty"))
        # Once it is ended, only the shell above it still leads to its terminal.
        near = self._first_alive(*above) if is_last else self._first_alive(self.root, *above)
        self.notices.to_owner(near, uid, line, not is_on_terminal)

    def _first_alive(self, *line: proc.Process) -> proc.Process:
        return next((each for each in line if not _is_killed(each)), self.root)

    def close(self) -> Awaitable[object]:
        """Return what ends when all that it was told has been written."""
        if self.handle is not None:
            asyncio.get_running_loop().remove_reader(self.handle)
            os.close(self.handle)
        return asyncio.gather(*(each.close() for each in self.stderrs), return_exceptions=True)
