"""A runner's supervisors, and the task that each has."""

import os
import select
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from governor.batch.run import ending, stand_in, task
from governor.batch.run.supervisor import Supervisor
from governor.batch.run.task import Answer, Task
from governor.batch.store import attempt
from governor.batch.store.attempt import Start
from governor.batch.store.context import Context
from governor.batch.store.directory import Directory
from governor.batch.store.job import BatchJob
from governor.linux import children, polling, proc

SPARE_S = 5.0  # for which an idle supervisor is kept
LEAVING_S = 1.0


@dataclass(eq=False)
class Member:
    pid: int
    connection: socket.socket
    context: Context | None = None  # of its last task
    task: Task | None = None
    idle_since: float = 0.0


class Crew:
    """One supervisor always stays, since it starts another runner if this one is killed."""

    def __init__(self, directory: Directory, poll: select.poll) -> None:
        self.directory, self.poll = directory, poll
        self.members: dict[int, Member] = {}  # by descriptor
        self.idle: list[Member] = []

    @property
    def tasks(self) -> Iterator[Task]:
        return (each.task for each in self.members.values() if each.task)

    @property
    def busy(self) -> int:
        return len(self.members) - len(self.idle)

    def _hire(self) -> Member:
        ours, theirs = socket.socketpair()
        with theirs:
            supervise = lambda: Supervisor(self.directory, theirs).run()  # noqa: E731
            member = Member(children.fork(supervise, theirs.fileno()), ours)
        self.members[ours.fileno()] = member
        self.poll.register(ours, select.POLLIN)
        return member

    def give(self, given: Task) -> None:
        """Hand over a task. If its supervisor has died, it comes back undone."""
        member = self.idle.pop() if self.idle else self._hire()
        member.task, context = given, given.context
        if context == member.context:
            given.context = None
        member.context = context
        with suppress(OSError):
            task.send(member.connection, given)

    def hear(self, descriptor: int) -> tuple[Task | None, Answer]:
        """Return the task that a supervisor has done, or died with."""
        member = self.members[descriptor]
        answer, done, member.task = task.receive_answer(member.connection), member.task, None
        if answer.is_leaving:
            self._dismiss(member)
        else:
            member.idle_since = time.monotonic()
            self.idle.append(member)
        return done, answer

    def end_turns(self) -> None:
        """Have supervisors start no further job in their places."""
        for member in self.members.values():
            if member.task and member.task.jobs[1:]:
                with suppress(ProcessLookupError):
                    os.kill(member.pid, ending.REMOVE)

    def _dismiss(self, member: Member) -> None:
        if member in self.idle:
            self.idle.remove(member)
        del self.members[member.connection.fileno()]
        self.poll.unregister(member.connection)
        with member.connection, suppress(OSError):
            task.send(member.connection, None)

    def review(self, needs_one: bool) -> None:
        """Let spare supervisors go, and wait for those that have gone."""
        for member in self.idle[:-1]:
            if time.monotonic() - member.idle_since > SPARE_S:
                self._dismiss(member)
        self._reap()
        if needs_one and not self.members:
            self.idle.append(self._hire())

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    def stand_in_for(self, job: BatchJob, spools: list[Path] | None) -> None:
        """Give a stand-in to a job if it has outlived its supervisor."""
        each = attempt.of(self.directory, job.label)
        if (start := each.read(Start)) and start.is_alive() and each.take_over():
            assert each.lock is not None
            try:
                children.fork(partial(stand_in.run, each, job, start, spools), each.lock)
            finally:
                each.let_go()

    def delete_triggers(self) -> None:
        """Delete those of supervisors that have been killed."""
        for path in self.directory.runners.glob("*.trigger"):
            if not proc.find(*map(int, path.stem.split("."))):
                path.unlink(missing_ok=True)

    def close(self) -> None:
        """Dismiss all. Those that are idle are waited for, since pid 1 may reap nothing."""
        leaving = [member.pid for member in self.idle]
        for member in list(self.members.values()):
            self._dismiss(member)

        def have_left() -> bool:
            self._reap()
            return not any(map(proc.exists, leaving))

        polling.until(have_left, LEAVING_S)
