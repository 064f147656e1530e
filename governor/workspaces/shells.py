"""The open `governor shell`s: which processes are in each, and what it is told of its jobs."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from governor.core import programs
from governor.core.job import Job, State
from governor.jobs.registry import Observer, Registry
from governor.linux import proc
from governor.shim import protocol
from governor.workspaces import environments
from governor.workspaces.commands import Commands
from governor.workspaces.logins import Logins
from governor.workspaces.terminals import shell_mark


@dataclass(eq=False)
class Shell:
    id: str  # its pid, or `LOGIN`
    uid: int
    names: tuple[str, ...] = ()  # patterns for the programs that it governs besides compilers
    tell: Callable[[str], None] | None = None
    relay: Callable[[str | None, proc.Process], None] | None = None  # see `Request.keeps_streams`
    present: set[Job] = field(default_factory=set)
    running: set[Job] = field(default_factory=set)
    waiting: dict[Job, None] = field(default_factory=dict)  # the longest first
    jobs: int = 0
    most_at_once: int = 0
    waited: float = 0.0

    def counts(self) -> dict[str, float]:
        return {"jobs": self.jobs, "most_at_once": self.most_at_once, "waited": self.waited}


class Shells(Observer):
    def __init__(self, registry: Registry, commands: Commands, logins: bool, spool: Path) -> None:
        self.commands = commands
        self.spool_variable = b"GOVERNOR_SPOOL=" + bytes(spool)
        self.registry = registry
        # After `governor install`, all of a user's terminals are one governed shell.
        self.logins = Logins(spool) if logins else None
        self.open: dict[str, Shell] = {}
        self.has_had_one = False
        self.batch: dict[int, Job] = {}  # by pid; inside one it is as in a governed shell
        self.names: tuple[str, ...] = ()  # of all of them
        self.after_change: Callable[[], None] = lambda: None  # a shell has opened or closed
        self.before_closing: Callable[[], None] = lambda: None

    def __bool__(self) -> bool:
        return bool(self.logins or self.open or self.batch or self.has_leftovers)

    @property
    def has_leftovers(self) -> bool:
        """Whether a shell has ended, and a command from it still runs."""
        return any(map(self.has_ended, self.commands.shells))

    def has_ended(self, shell: str) -> bool:
        return shell.isdecimal() and shell not in self.open

    def add(self, shell: Shell) -> None:
        self.open[shell.id], self.has_had_one = shell, True
        self.note_change()

    def remove(self, shell: Shell) -> None:
        self.before_closing()
        self.open.pop(shell.id, None)
        # When the shell exits, the kernel would hang up on a process group with a stopped member.
        for job in shell.waiting.keys() & self.registry.paused:
            if not job.cgroup and job.state is not State.HELD:
                self.registry.admit(job, "its shell has ended", pin=True)
        self.note_change()

    def note_change(self) -> None:
        self.names = tuple({name: None for shell in self.open.values() for name in shell.names})
        self.after_change()

    def around(
        self, pid: int, uid: int, ancestors: list[proc.Process], is_compiler: bool = False
    ) -> Shell | None:
        """Return the shell that a process counts for.

        One that has detached still has the shell's variable. One whose environment was cleared
        still has the shell, or a detached server, among its ancestors.
        """
        variables = environments.of(pid)
        own = [shell for shell in self.open.values() if shell.uid == uid]
        mark = shell_mark(variables)
        candidates = [mark, *(str(ancestor.pid) for ancestor in ancestors)]
        for shell in filter(None, map(self.open.get, candidates)):
            if shell.uid == uid:
                return shell
        if any(each.pid in self.batch and self.batch[each.pid].uid == uid for each in ancestors):
            return Shell("", uid)
        for ancestor in ancestors[::-1][:2]:  # the first may be the user's systemd manager
            if mark:
                break
            theirs = environments.of(ancestor.pid)
            if mark := shell_mark(theirs):  # its spool comes with its mark
                variables = variables + theirs
        spools = (each for each in variables if each.startswith(b"GOVERNOR_SPOOL="))
        if next(spools, self.spool_variable) != self.spool_variable and mark != protocol.LOGIN:
            return None  # its shell has another daemon
        if mark and mark != protocol.LOGIN and own:  # a server may be from an earlier shell
            return next((shell for shell in own if shell.id == mark), own[-1])
        parent = self.commands.by_pid.get(ancestors[0].pid) if ancestors else None
        for id_ in (mark, parent.shell if parent else ""):
            if id_.isdecimal() and id_ in self.commands.shells:  # a leftover
                return Shell(id_, uid)
        if not (self.logins and self.logins.are_ours(uid)):
            return None
        is_inside = self.logins.include(pid, ancestors, bool(mark), is_compiler)
        return Shell(protocol.LOGIN, uid) if is_inside else None

    def runs_as_interpreter(self, process: proc.Process, name: str) -> bool:
        """Whether this is a shell's own command, an agent say, under its interpreter's name."""
        return str(process.parent) in self.open and bool(programs.INTERPRETER.fullmatch(name))

    def _shell_of(self, job: Job) -> Shell | None:
        shell = self.open.get(job.shell)
        return shell if shell and shell.uid == job.uid else None

    def changed(self, job: Job) -> None:
        if job.batch and job.has_run and job.pid not in self.batch:
            self.batch[job.pid] = job
            if len(self.batch) == 1:
                asyncio.get_running_loop().call_soon(self.note_change)
        if not (shell := self._shell_of(job)):
            return
        if not (job.state is State.RUNNING or job.slurm_id) or job.removed:
            shell.running.discard(job)
            shell.waiting.setdefault(job)
            return
        shell.waiting.pop(job, None)
        shell.running.add(job)
        shell.most_at_once = max(shell.most_at_once, len(shell.running))
        if job not in shell.present:
            shell.present.add(job)
            shell.jobs += 1
            shell.waited += job.time_in(State.QUEUED, time.monotonic())

    def ended(self, job: Job) -> None:
        if self.batch.pop(job.pid, None) and not self.batch:
            asyncio.get_running_loop().call_soon(self.note_change)
        if shell := self._shell_of(job):
            shell.running.discard(job)
            shell.present.discard(job)
            shell.waiting.pop(job, None)
            shell.waited += job.time_in(State.FROZEN, time.monotonic())
