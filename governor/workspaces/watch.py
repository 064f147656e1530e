"""Catching programs as they start: those in `watch`, and a governed shell's compilers."""

import asyncio
import os
from collections.abc import Callable, Iterable

import psutil

from governor.core import programs
from governor.core.job import Job, Origin
from governor.jobs.intake import Intake
from governor.jobs.spool import log
from governor.linux import exec_events, proc
from governor.shim import program, protocol
from governor.workspaces import desktop
from governor.workspaces.facts import opts_out
from governor.workspaces.logins import is_system_service
from governor.workspaces.shells import Shells

POLL_S, STANDING_BY_POLL_S = 0.25, 1.0  # for static programs, while none is of interest
NAME_LENGTH = 15  # the kernel cuts a process's name here


def _readings(pid: int, short_name: bytes) -> list[list[bytes]]:
    """Return the ways to read a process's arguments, each beginning with a name that it goes by.

    A script is known by its own name first, and then by its interpreter's.
    """
    if program.is_shim(pid):
        return []  # it will ask by itself
    argv = proc.arguments(pid, protocol.MAX_MESSAGE)
    own = [short_name, *argv[1:]]  # a program may call itself anything
    for start, word in enumerate(argv[:3]):
        if word.rpartition(b"/")[2][:NAME_LENGTH] == short_name:
            own = argv[start:]
            break
    script = programs.script_argv(own)
    if script and programs.name_of(script) in programs.OWN:
        return []
    return [script, own] if script else [own]


def _is_own_job(pid: int, argv: list[bytes], outer: Job, named: tuple[str, ...]) -> bool:
    """Whether a program inside a job is a job too. A compiler's own steps are part of it."""
    name = programs.name_of(argv)
    # A line of a batch file is named after its first program, but its shell may start others too.
    is_line = bool(outer.batch) and proc.short_name(outer.pid) in (b"bash", b"sh")
    if name == outer.program and (not is_line or proc.children(outer.pid)[:1] == [pid]):
        return False
    is_new_step = programs.is_build_step(programs.path_of(argv)) and (
        is_line or not programs.is_build_step(outer.argv[0])
    )
    return is_new_step or programs.matches(name, named)


class Watcher:
    def __init__(
        self,
        intake: Intake,
        shells: Shells,
        hear: Callable[[Iterable[int]], None],
        for_shells: bool,
    ) -> None:
        self.intake = intake
        self.shells = shells
        self.hear = hear  # it is told of every program that has started
        self.for_shells = for_shells
        self.patterns: tuple[str, ...] = ()
        self.source: exec_events.Connector | exec_events.Poller | None = None
        self.connecting: asyncio.Task[None] | None = None
        self.scanned_for: object = None

    @property
    def method(self) -> str | None:
        return self.source.method if self.source else None

    def adjust(self) -> None:
        """Listen for as long as there is something to listen for."""
        watch = self.intake.settings.watch
        in_shells = (
            (*self.shells.names, *self.intake.settings.named_programs) if self.shells else ()
        )
        self.patterns = (*watch, *in_shells)
        if not (self.shells.registry.is_open and (watch or self.shells)):
            self.scanned_for = None
            self._use(None)
            return
        if self.source is None:
            self._use(exec_events.Poller(self._heard, self.intake.is_taken, self._resting_period))
        # One shell is not worth the time that pyroute2 takes to import.
        may_connect = os.geteuid() == 0 and (watch or not self.for_shells)
        if may_connect and self.connecting is None:
            self.connecting = asyncio.create_task(self._connect())
        if (watch, bool(self.shells)) != self.scanned_for:
            self.scanned_for = watch, bool(self.shells)
            self._heard(psutil.pids())

    def _resting_period(self) -> float:
        """We may stand by for all terminals for days."""
        is_standing_by = not (self.intake.settings.watch or self.shells.open or self.shells.batch)
        return STANDING_BY_POLL_S if is_standing_by and self.method == "inotify" else POLL_S

    def _use(self, source: exec_events.Connector | exec_events.Poller | None) -> None:
        if self.source:
            self.source.close()
        if isinstance(self.source, exec_events.Connector):
            self.connecting = None  # it worked, so it is worth trying again
        self.source = source

    async def _connect(self) -> None:
        events = await asyncio.to_thread(exec_events.subscribe)
        if events is None:
            if self.intake.settings.watch:
                log.warning("the process connector is not available here; using %s", self.method)
        elif self.source is None:
            events.close()
            self.connecting = None
        else:
            self._use(exec_events.Connector(events, self._heard))
            self._heard(psutil.pids())

    def _heard(self, pids: Iterable[int]) -> bool:
        names = {pid: name for pid in pids if (name := proc.short_name(pid))}  # most have ended
        self.hear(names)
        found = False
        for pid, name in names.items():
            if not self.intake.is_taken(pid) and (job := self._catch(pid, name)):
                self.intake.take(job)
                found = True
        return found

    def _catch(self, pid: int, short_name: bytes) -> Job | None:
        readings = _readings(pid, short_name) if self._may_match(short_name) else ()
        wanted = [argv for argv in readings if self._is_wanted(programs.name_of(argv))]
        process = proc.find(pid) if wanted else None
        if not (process and (who := proc.credentials(pid)) and self.intake.may_take(process, who)):
            return None
        if move := self.intake.move_around(process):
            move.add_done_callback(lambda _: self._heard([pid]))
            return None
        if self.intake.is_about_to_be_adopted(process):
            asyncio.get_running_loop().call_later(exec_events.POLL_S, self._heard, [pid])
            return None
        return next(filter(None, (self._job_for(process, who, argv) for argv in wanted)), None)

    def _may_match(self, short_name: bytes) -> bool:
        """Whether a name is worth a closer look. This runs at every exec on the machine."""
        name = short_name.decode(errors="backslashreplace")
        may_be_script = self.patterns and programs.INTERPRETER.fullmatch(name)
        return bool(
            name and (len(short_name) == NAME_LENGTH or may_be_script or self._is_wanted(name))
        )

    def _is_wanted(self, name: str) -> bool:
        may_be_compiler = programs.is_build_step(name) or name in programs.GO_TOOLS
        return (bool(self.shells) and may_be_compiler) or programs.matches(name, self.patterns)

    def _job_for(
        self, process: proc.Process, who: proc.Credentials, argv: list[bytes]
    ) -> Job | None:
        pid, name = process.pid, programs.name_of(argv)
        is_compiler = programs.is_build_step(programs.path_of(argv))
        if program.is_only_asked(argv[1:], is_compiler):
            return None
        outer = self.intake.job_around(process)
        shell_names = (*self.shells.names, *self.intake.settings.named_programs)
        if outer and not outer.heavy and not _is_own_job(pid, argv, outer, shell_names):
            return None

        ancestors = self.intake.ancestors(process)
        shell = (
            None
            if opts_out(pid)
            else self.shells.around(pid, who.effective, ancestors, is_compiler)
        )
        names = (*shell.names, *self.intake.settings.named_programs) if shell else ()
        is_governed = is_compiler or (
            programs.matches(name, names) and not desktop.is_on_desktop(process, ancestors)
        )
        if shell and is_governed and not self.shells.runs_as_interpreter(process, name):
            mark = shell.id
        elif (not outer or outer.heavy) and self._is_watched(name, pid, who):
            mark = ""
        else:
            return None
        return self.intake.unasked(process, argv, mark, Origin.CAUGHT)

    def _is_watched(self, name: str, pid: int, who: proc.Credentials) -> bool:
        """Whether `watch` covers a process. It covers a system service only if a rule names it."""
        if not programs.matches(name, self.intake.settings.watch):
            return False
        if not is_system_service(pid):
            return True
        return any(
            (rule.program or rule.user or rule.group)
            and rule.matches(name, who.effective, who.groups)
            for rule in self.intake.settings.rules
        )
