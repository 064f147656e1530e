"""`governor shell`: runs a command beside a daemon, and says what became of its jobs."""

import os
import signal
import sys
import termios
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from governor.api.api import Client, DaemonHangs, Request
from governor.cli.daemon_link import ShellLink
from governor.cli.setup import shims
from governor.config import paths
from governor.core import text
from governor.core.errors import Problem
from governor.core.workspace import Budget
from governor.linux import proc, streams
from governor.shim import exit_status, locate, program, protocol

FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}


def say(line: str) -> None:
    """Write to our own stderr. In the background that must not stop us, and the command with us."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    with suppress(OSError, termios.error):
        on_terminal, us = sys.stderr and sys.stderr.isatty(), proc.find(os.getpid())
        if sys.stderr and not (on_terminal and us and streams.is_taken_over(2, us)):
            end = "\r\n" if on_terminal else "\n"  # at a prompt, a newline may only go down
            os.write(2, os.fsencode(f"governor: {text.printable(line)}{end}"))


def path_with_shims(names: list[str]) -> str:
    """Return PATH, with a directory of shims just ahead of each one that has a named program.

    A shim is tied to one program for good, as CMake expects of a path that it has recorded.
    """
    path = []
    for entry in os.get_exec_path():
        directory = Path(entry)
        programs = shims.programs_in(directory, names) if directory.is_absolute() else []
        if programs:
            key = locate.digest(os.fsencode("\0".join([str(directory), *sorted(set(names))])))
            home = paths.shell_shims() / key.decode()
            if os.pathsep in str(home):
                raise Problem(
                    f"{home} cannot go on PATH; set XDG_DATA_HOME to a directory with no colon"
                )
            shims.wrap(programs, home, pinned=True)
            if str(home) not in path:
                path.append(str(home))
        path.append(entry)
    return os.pathsep.join(path)


def apply_limit(link: ShellLink, limit: float | None) -> None:
    status = link.status
    if limit is None or limit == status["limit"]:
        return
    if status["for_shells"] and status["uid"] == os.geteuid():
        Client(link.spools).ask(Request("set", limit=limit))
        note = f"the limit is now {limit:g} for all your governed shells"
    else:
        note = (
            f"the daemon keeps its limit of {status['limit']:g}; an admin can `governor ctl set -L`"
        )
    say(note)


def summary(counts: list[dict[str, Any]]) -> str:
    if not counts:
        return "the daemon was lost, and with it the count of jobs"
    if jobs := sum(count["jobs"] for count in counts):
        most = max(count["most_at_once"] for count in counts)
        waited = text.duration(sum(count["waited"] for count in counts))
        return f"{text.count(jobs, 'job')} run, at most {most} at once, {waited} waited in all"
    return "nothing was governed: no compiler, named program or heavy process was seen"


def look_up(name: bytes) -> bytes:
    """Find the command. It may be a shim, since it may be one of the governed programs."""
    places = program.places_of(name)
    for path in places:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    try:
        return program.find(name, places)
    except program.CannotRun as problem:
        raise Problem(str(problem), problem.status) from None


def become(argv: list[bytes], mask: set[int | signal.Signals]) -> NoReturn:
    program.restore_environment()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    problem = program.become(argv)
    print(f"governor: {problem}", file=sys.stderr, flush=True)
    os._exit(problem.status)


def wait_for(child: int) -> int:
    while True:
        pid, status = os.waitpid(child, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status)
        received = signal.sigwaitinfo({*FORWARDED, signal.SIGCHLD})
        # The terminal's keys reach the command too, but its hang-up only the session's leader.
        if received.si_signo in FORWARDED and (
            received.si_pid or received.si_signo == signal.SIGHUP
        ):
            os.kill(child, received.si_signo)


def govern(limit: float | None, request: Request) -> ShellLink | None:
    """Join a daemon, and mark the environment. What fails is reported, and is done without."""
    try:
        request.tell_waits = os.environ.get("LOAD") != "quiet"
        link = ShellLink(limit, request, say)
        apply_limit(link, limit)
        if request.budget != Budget() and not link.status.get("workspace"):
            say("this shell has no budget, as the daemon is from an earlier release; restart it")
    except (Problem, OSError) as problem:
        cause = (
            f"no daemon can be reached: {problem.strerror}"
            if isinstance(problem, OSError)
            else problem
        )
        say(f"running ungoverned, as {cause}")
        if isinstance(problem, DaemonHangs):
            os.environ["LOAD"] = "off"  # or each shim would wait for it too
        return None
    os.environ["GOVERNOR_SPOOL"] = os.path.abspath(link.spools[0])
    os.environ[protocol.SHELL_MARK.decode()] = str(os.getpid())
    try:
        if names := [*request.names, *link.status["wrap"]]:
            os.environ["PATH"] = path_with_shims(names)
    except Problem as problem:
        say(f"{str(problem).partition(';')[0]}; the programs are caught as they start instead")
    return link


def end_leftovers(link: ShellLink) -> None:
    from governor.cli import clean_up, workspaces

    try:
        listed = workspaces.fetch()
        own = next((each for each in listed if each.id == link.status["workspace"]), None)
        if own and (plan := clean_up.Plan.for_workspace(own, listed)).ending:
            plan.carry_out()
            names = ", ".join(dict.fromkeys(command.program for command in plan.ending))
            say(f"cleaned up {plan.summary}: {names}")
    except (Problem, OSError) as problem:
        say(f"cannot clean up: {problem}")


def run(command: list[str], limit: float | None, request: Request, cleans_up: bool) -> NoReturn:
    argv = [os.fsencode(word) for word in command or [os.environ.get("SHELL") or "/bin/sh"]]
    given_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    look_up(argv[0])
    link = govern(limit, request)
    argv[0] = look_up(argv[0])
    if link is None:
        become(argv, given_mask)
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if on_terminal and not command and os.environ.get("LOAD") != "quiet":
        say("this shell is governed; `governor top` shows its jobs, and `exit` ends it")

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the exit status would be lost
    signal.pthread_sigmask(signal.SIG_BLOCK, {*FORWARDED, signal.SIGCHLD})
    child = os.fork() or become(argv, given_mask)
    link.thread.start()
    status = wait_for(child)
    if cleans_up:
        end_leftovers(link)
    line = summary(link.release())
    if on_terminal:
        say(line)
    exit_status.exit_as(status)
