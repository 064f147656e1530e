"""Workspaces and their commands, as `ps` and the other commands see them.

The fields are those of `ps --json`.
"""

import os

from msgspec import Struct

from governor.core import text

# Why a command is `kept`, besides its role and its protection.
AGENT, SHARED = "it is an agent", "other terminals may use it"


class CommandView(Struct, kw_only=True):
    """What was started with one line, with all that runs inside it."""

    id: int  # the pid of its first process
    program: str
    argv: list[str]
    folder: str | None
    started: float
    memory: int = 0
    load: float = 0.0
    idle: float = 0.0  # seconds since it last used a CPU
    ports: list[int] = []  # the command that shows them reads these
    processes: list[tuple[int, int]] = []  # each one's pid and start
    jobs: list[int] = []
    treatment: str = ""  # what governor does with it, in a few words
    reason: str = ""  # why
    agent: str | None = None  # that started it
    is_shell: bool = False
    leftover: bool = False
    protected: bool = False
    kept: str = ""  # why cleaning up would leave it running

    @property
    def title(self) -> str:
        return text.command([self.program, *self.argv[1:]])


class WorkspaceView(Struct, kw_only=True):
    id: str
    name: str
    is_named: bool  # by `shell --name`
    uid: int
    user: str
    kind: str
    terminal: str  # such as "pts/3"
    folder: str | None
    outer: str | None
    here: bool = False  # the caller is in it
    ended: bool
    memory: int
    load: float
    max_memory: int | None
    max_cpus: float | None
    weight: float
    held: bool
    commands: list[CommandView]

    @property
    def about(self) -> list[str]:
        """Say whose it is, where it is, and what its limits are."""
        whose = self.user if self.uid != os.geteuid() else ""
        return list(filter(None, (whose, self.terminal, "this one" * self.here, *self.limits)))

    @property
    def is_set(self) -> bool:
        return self.held or bool(self.limits)

    @property
    def limits(self) -> list[str]:
        words = {
            f"at most {text.size(self.max_memory or 0)}": self.max_memory,
            f"at most {text.cpus(self.max_cpus or 0)}": self.max_cpus,
            f"weight {self.weight:g}": self.weight != 1,
        }
        return [word for word, applies in words.items() if applies]


class ProcessView(Struct, kw_only=True):
    """The answer to `explain PID`."""

    pid: int
    program: str
    started: float
    workspace: str | None = None  # its name
    command: CommandView | None = None
    is_anothers: bool = False  # it belongs to another user, so nothing more is told
    why_outside: str = ""  # if it is in no command
