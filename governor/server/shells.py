"""The open `governor shell`s, and the counts that each prints when it ends."""

import time
from dataclasses import dataclass, field

from governor.core.compilers import COMPILER
from governor.core.job import Job, State
from governor.jobs.registry import Registry


@dataclass
class Shell:
    pid: int
    uid: int
    names: frozenset[str]  # the programs that it governs; none: the compilers
    present: set[Job] = field(default_factory=set)
    running: set[Job] = field(default_factory=set)
    jobs: int = 0
    most_at_once: int = 0
    waited: float = 0.0

    def governs(self, program: str) -> bool:
        return program in self.names if self.names else bool(COMPILER.fullmatch(program))

    def counts(self) -> dict[str, float]:
        return {"jobs": self.jobs, "most_at_once": self.most_at_once, "waited": self.waited}


class Shells:
    def __init__(self, registry: Registry) -> None:
        self.open: dict[str, Shell] = {}
        self.names: frozenset[str] = frozenset()  # of all of them
        self.any_for_compilers = False
        registry.on_change.append(self._changed)
        registry.on_end.append(self._ended)

    def add(self, shell: Shell) -> None:
        self.open[str(shell.pid)] = shell
        self._sum_up()

    def remove(self, shell: Shell) -> None:
        self.open.pop(str(shell.pid), None)
        self._sum_up()

    def _sum_up(self) -> None:
        self.names = frozenset().union(*(shell.names for shell in self.open.values()))
        self.any_for_compilers = not all(shell.names for shell in self.open.values())

    def govern(self, program: str) -> bool:
        """Whether any shell governs this program. It is asked at every exec, so must be quick."""
        return program in self.names or bool(self.any_for_compilers and COMPILER.fullmatch(program))

    def _shell_of(self, job: Job) -> Shell | None:
        shell = self.open.get(job.shell)
        return shell if shell and shell.uid == job.uid else None

    def _changed(self, job: Job) -> None:
        if shell := self._shell_of(job):
            if not (job.state is State.RUNNING or job.slurm_id) or job.removed:
                shell.running.discard(job)
                return
            shell.running.add(job)
            shell.most_at_once = max(shell.most_at_once, len(shell.running))
            if job not in shell.present:
                shell.present.add(job)
                shell.jobs += 1
                shell.waited += job.time_in(State.QUEUED, time.monotonic())

    def _ended(self, job: Job) -> None:
        if shell := self._shell_of(job):
            shell.running.discard(job)
            shell.present.discard(job)
            shell.waited += job.time_in(State.FROZEN, time.monotonic())
