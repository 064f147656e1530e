"""The table that says which command and which workspace each governed process is in.

A command is a program with its workers. What it starts besides is a command inside it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from governor.core import roles
from governor.core.roles import Role
from governor.linux import proc
from governor.memory.meter import Meter
from governor.workspaces.facts import Facts


@dataclass(eq=False)
class Command:
    facts: Facts  # of its first process
    uid: int
    workspace: str  # the id of a governed shell, or `LOGIN`; empty in a batch job or if left out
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

    @property
    def pid(self) -> int:
        return self.facts.process.pid

    def idle_inner(self) -> list["Command"]:
        return [each for each in self.inner if each.is_idle and each.role.gives_way]


class Commands:
    def __init__(self) -> None:
        self._meters: WeakValueDictionary[tuple[int, int], Meter] = WeakValueDictionary()
        self.by_pid: dict[int, Command] = {}  # of every process in one
        self.workspaces: Counter[str] = Counter()  # how many commands each has
        self.total = 0  # bytes, of those that count towards `memory_limit` and are not jobs

    def __iter__(self) -> Iterator[Command]:
        return (command for pid, command in self.by_pid.items() if pid == command.pid)

    def meter_of(self, pid: int, start: int, grew_unseen: bool) -> Meter:
        """Return the meter of the command or job that a process leads."""
        return self._meters.setdefault((pid, start), Meter(grew_unseen))

    def add(self, command: Command) -> None:
        self.join(command.facts.process, command)
        self.workspaces[command.workspace] += 1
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
        self.total -= command.counted
        self.workspaces -= Counter([command.workspace])
        for each in command.inner:
            each.outer = command.outer
        if command.outer:
            command.outer.inner.remove(command)
            command.outer.inner |= command.inner

    def recount(self, command: Command, is_job: bool = False) -> None:
        is_counted = command.role.gives_way or command.role is roles.UNREADABLE
        self.total -= command.counted
        command.counted = command.meter.size if is_counted and not is_job else 0
        self.total += command.counted

    def led_by(self, pids: Iterable[int]) -> set[Command]:
        return {each for pid in pids if (each := self.by_pid.get(pid)) and each.pid == pid}
