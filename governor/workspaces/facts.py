"""What `classify` asks about a program that has not come as a job. An exec makes these void."""

import time
from collections.abc import Callable
from functools import cached_property

from governor.core import programs
from governor.linux import job_control, proc, sockets, tty
from governor.linux.polling import Paced
from governor.shim import program
from governor.workspaces import desktop, environments, naming

ASKING_SHARE = 0.005  # of a CPU, for each fact that takes a search through sockets


def opts_out(pid: int) -> bool | None:
    """Whether a process has `LOAD=off`. None if it has no environment left, as Redis has not."""
    variables = environments.of(pid)
    if b"LOAD=off" in variables:
        return True
    return None if environments.is_wiped(variables) else False


class Facts:
    """A fact that has held once holds for good: a REPL does not read while it computes."""

    def __init__(
        self, process: proc.Process, opted_out: bool | None, is_exempt: Callable[[int, str], bool]
    ) -> None:
        """`is_exempt` is asked about a pid and a program's name."""
        self.process = process  # the caller keeps this up to date
        self.opted_out = opted_out
        self.has_lost_its_environment = opted_out is None
        self.argv = naming.named_argv(process)  # before it can give itself a title
        self.name = programs.name_of(self.argv)
        self.title = naming.title(self.argv)
        self._is_exempt = is_exempt
        self._found: set[str] = set()
        self._searches: dict[str, Paced[bool]] = {}
        self.put_off: set[str] = set()  # the searches that were skipped when last asked for

    @property
    def is_left_out(self) -> bool:
        return bool(self.opted_out) or self._is_exempt(self.process.pid, self.name)

    @cached_property
    def executable(self) -> str:
        return proc.link(self.process.pid, "exe")

    @cached_property
    def is_own(self) -> bool:
        return programs.is_own(self.name) or program.is_shim(self.process.pid)

    @property
    def is_at_terminal(self) -> bool:
        process = self.process
        if process.terminal and "terminal" not in self._found:
            is_shell = job_control.is_interactive_shell(process)
            if is_shell or tty.is_attended(process):
                self._found.add("terminal")
        return "terminal" in self._found

    @property
    def is_on_desktop(self) -> bool:
        process = self.process
        return self._search("desk", lambda: desktop.is_on_desktop(process, proc.ancestors(process)))

    @property
    def listens(self) -> bool:
        return self._search("listens", lambda: sockets.Listeners().include(self.process.pid))

    def hurry(self) -> None:
        """Let the next answers be fresh, whatever that costs."""
        self._searches.clear()

    def _search(self, fact: str, holds: Callable[[], bool]) -> bool:
        search = self._searches.setdefault(fact, Paced(holds, ASKING_SHARE))
        is_put_off = fact not in self._found and time.monotonic() < search.due
        (self.put_off.add if is_put_off else self.put_off.discard)(fact)
        if fact not in self._found and search():
            self._found.add(fact)
        return fact in self._found
