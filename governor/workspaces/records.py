"""Keeping the workspaces in the spool, so that budgets and leftovers outlast a daemon.

A process that has detached shows no sign of where it came from, so its command is recorded too.
"""

import msgspec

from governor.core.job import Job, State
from governor.core.workspace import Place, Workspace, is_user
from governor.jobs.spool import Spool, complain, read_json, replace
from governor.linux import proc
from governor.linux.timer import Timer
from governor.workspaces.table import Workspaces

VERSION = 1
SAVE_AFTER_S = 1.0
SAVE_PAUSE_S = 0.002  # more for each process, so that saving many costs no more than saving few


class Remembered(msgspec.Struct, array_like=True):
    """What a new daemon needs to know of a command."""

    pid: int
    start: int
    shell: str
    opted_out: bool | None
    place: Place


class Stored(msgspec.Struct):
    version: int = VERSION
    boot: str = ""
    next_number: int = 1
    workspaces: list[Workspace] = []
    commands: list[Remembered] = []


class Records:
    def __init__(self, spool: Spool, workspaces: Workspaces) -> None:
        self.path, self.boot, self.workspaces = spool.path / "workspaces", spool.boot, workspaces
        self.unmet: dict[int, Remembered] = {}  # by pid; the census takes each as it meets it
        self.timer = Timer(self.save)
        self.written = b""
        self.is_open = False

    def load(self, jobs: list[Job]) -> None:
        """A hold ends with the daemon if its jobs have been let go meanwhile."""
        stored = read_json(self.path, Stored, Stored())
        stored = stored if stored.boot == self.boot else Stored()
        held = {id_ for job in jobs if job.state is State.HELD for id_ in job.place.within}
        for workspace in stored.workspaces:
            workspace.held_by = workspace.held_by if workspace.id in held else ""
            self.workspaces.add(workspace)
        # The file may be lost, or lag behind a job's record.
        used = (int(id_[1:]) + 1 for job in jobs for id_ in job.place.within if not is_user(id_))
        self.workspaces.next_number = max([stored.next_number, *used])
        self.unmet = {each.pid: each for each in stored.commands if proc.find(each.pid, each.start)}
        self.is_open = True

    def take(self, process: proc.Process) -> Remembered | None:
        known = self.unmet.pop(process.pid, None)
        return known if known and known.start == process.start else None

    def changed(self) -> None:
        self.timer.within(SAVE_AFTER_S + SAVE_PAUSE_S * len(self.workspaces.commands.by_pid))

    def save(self) -> None:
        self.timer.cancel()
        if not self.is_open:
            return
        table = self.workspaces
        self.unmet = {pid: each for pid, each in self.unmet.items() if proc.find(pid, each.start)}
        table.tidy(each.place for each in self.unmet.values())
        commands = [
            Remembered(c.pid, c.facts.process.start, c.shell, c.facts.opted_out, c.place)
            for c in table.commands
        ]
        workspaces = list(table.by_id.values())
        stored = Stored(VERSION, self.boot, table.next_number, workspaces, commands)
        stored.commands += self.unmet.values()
        if (content := msgspec.json.encode(stored)) != self.written or not self.path.exists():
            try:
                replace(self.path, content)
                self.written = content
            except OSError as error:
                complain(f"cannot write {self.path}: {error.strerror}; budgets end with the daemon")

    def close(self, is_our_spool: bool) -> None:
        self.is_open &= is_our_spool
        self.save()
        self.is_open = False
