"""The table that says which command and which workspace each governed process is in.

A command is a program with its workers. What it starts besides is a command inside it.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from governor.core import programs, roles
from governor.core.roles import Role
from governor.core.workspace import Agent, Place
from governor.linux import proc
from governor.linux.job_control import SHELLS
from governor.memory.meter import Meter
from governor.policy.model import MACHINE
from governor.workspaces.facts import Facts


@dataclass(eq=False)
class Command:
    facts: Facts  # of its first process
    uid: int
    shell: str  # the id of a governed shell, or `LOGIN`; empty in a batch job or if left out
    place: Place
    outer: "Command | None"
    meter: Meter
    read_at: float
    role: Role = roles.PLAIN  # as it was last classified
    processes: dict[int, proc.Process] = field(default_factory=dict)  # as they were last read
    inner: set["Command"] = field(default_factory=set)
    inner_has_changed: bool = False  # since their sizes were added up
    counted: int = 0  # its part in `Commands.total`
    wants_cpu: bool = True  # at the last reading
    worked: float = 0.0  # the CPU seconds of its present stretch of work
    is_idle: bool = False  # it has neither worked nor grown since the reading before the last
    cost: float = 0.0  # the CPU seconds that its last reading took
    load: float = 0.0  # the CPUs that it has used lately
    used_cpu_at: float = 0.0
    classified_at: float = -math.inf  # for a listing

    @property
    def pid(self) -> int:
        return self.facts.process.pid

    @property
    def is_shell(self) -> bool:
        return os.path.basename(self.facts.executable) in SHELLS

    @property
    def is_agent(self) -> bool:
        if programs.AGENT.fullmatch(self.facts.title):
            return True
        return not (self.is_shell or self.facts.is_own) and self.facts.is_at_terminal

    @property
    def is_shared(self) -> bool:
        """Whether other terminals may rely on it. One that has detached may be hosting them."""
        has_terminals = any(each.facts.process.terminal for each in self.inner)
        is_host = has_terminals and not (self.facts.process.terminal or self.outer or self.is_agent)
        return is_host or bool(programs.SHARED.fullmatch(self.facts.name))

    @property
    def must_answer(self) -> bool:
        """Whether freezing it, with what it has started, would freeze a program that is in use."""
        family = [self]
        for each in family:
            family += (
                inner for inner in each.inner if inner.facts.process.parent in each.processes
            )
        return any(each.is_shared or each.is_agent for each in family)

    def passed_on(self) -> Place:
        """Return the place of what it starts. An agent's or a prompt's protection is its own."""
        place, process = self.place, self.facts.process
        if place.agent is None and self.is_agent:
            return Place(place.within, Agent(self.facts.title, process.pid, process.start))
        is_prompt = place.protected and self.is_shell and self.facts.is_at_terminal
        return Place(place.within, place.agent) if is_prompt else place

    def idle_inner(self) -> list["Command"]:
        return [each for each in self.inner if each.is_idle and each.role.gives_way]


class Commands:
    def __init__(self) -> None:
        self._meters: WeakValueDictionary[tuple[int, int], Meter] = WeakValueDictionary()
        self.by_pid: dict[int, Command] = {}  # of every process in one
        self.shells: Counter[str] = Counter()  # how many commands each has
        # The bytes of those that count towards our limits and are not jobs, by pool.
        self.total: Counter[str] = Counter()
        self.after_change: Callable[[], None] = lambda: None

    def __iter__(self) -> Iterator[Command]:
        return (command for pid, command in self.by_pid.items() if pid == command.pid)

    def meter_of(self, pid: int, start: int, grew_unseen: bool) -> Meter:
        """Return the meter of the command or job that a process leads."""
        return self._meters.setdefault((pid, start), Meter(grew_unseen))

    def add(self, command: Command) -> None:
        self.join(command.facts.process, command)
        self.shells[command.shell] += 1
        self.after_change()
        if command.outer:
            command.outer.inner.add(command)

    def join(self, process: proc.Process, command: Command) -> None:
        command.processes[process.pid] = process
        self.by_pid[process.pid] = command

    def leave(self, pid: int) -> None:
        del self.by_pid.pop(pid).processes[pid]

    def remove(self, command: Command) -> None:
        """The commands inside it are then inside the one around it."""
        for pid in list(command.processes):
            self.leave(pid)
        self._count(command, 0)
        self.shells -= Counter([command.shell])
        self.after_change()
        for each in command.inner:
            each.outer = command.outer
        if command.outer:
            command.outer.inner.remove(command)
            command.outer.inner |= command.inner

    def recount(self, command: Command, is_job: bool = False) -> None:
        is_counted = command.role.gives_way or command.role is roles.UNREADABLE
        self._count(command, command.meter.size if is_counted and not is_job else 0)

    def _count(self, command: Command, size: int) -> None:
        for pool in (MACHINE, *command.place.within):
            self.total[pool] += size - command.counted
            if not self.total[pool]:
                del self.total[pool]
        command.counted = size

    def led_by(self, pids: Iterable[int]) -> set[Command]:
        return {each for pid in pids if (each := self.by_pid.get(pid)) and each.pid == pid}
