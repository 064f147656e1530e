"""`governor shell`: puts shims on PATH, runs the command beside a daemon, and sums up."""

import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from governor.cli import shims
from governor.cli.daemon_link import DaemonLink
from governor.config import paths
from governor.core import text
from governor.core.errors import Problem
from governor.jobs.api import Client, DaemonHangs, Request
from governor.shim import exit_status, locate, program, protocol

FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}


def governed_path(names: list[str]) -> str:
    """PATH, with a directory of shims just ahead of each directory that has something to govern.

    A shim is tied to one program for good, as CMake expects of a path that it has recorded.
    """
    for name in names:
        shims.find(name)
    path = []
    for entry in os.get_exec_path():
        directory = Path(entry)
        offered = [directory / name for name in names] or shims.compilers_in(directory)
        programs = [real for real in offered if directory.is_absolute() and shims.is_real(real)]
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


def apply_limit(link: DaemonLink, limit: float | None) -> None:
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
    print(f"governor: {note}", file=sys.stderr)


def summary(counts: list[dict[str, Any]], names: list[str]) -> str:
    if not counts:
        return "the daemon was lost, and with it the count of jobs"
    if jobs := sum(count["jobs"] for count in counts):
        most = max(count["most_at_once"] for count in counts)
        waited = text.duration(sum(count["waited"] for count in counts))
        return f"{text.count(jobs, 'job')} run, at most {most} at once, {waited} waited in all"
    return (
        f"nothing was governed: no {' or '.join(names) or 'compiler'} ran for long "
        "enough to be seen; name other programs with --wrap"
    )


def look_up(name: bytes) -> bytes:
    """Find the command. It may be a shim, since it may be one of the governed programs."""
    places = [name] if b"/" in name else program.on_path(name)
    for path in places:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    try:
        return program.find(name, places)
    except program.CannotRun as problem:
        raise Problem(str(problem), problem.status) from None


def become(argv: list[bytes], mask: set[int | signal.Signals]) -> NoReturn:
    program.restore_environment()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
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


def run(command: list[str], limit: float | None, names: list[str]) -> NoReturn:
    argv = [os.fsencode(word) for word in command or [os.environ.get("SHELL") or "/bin/sh"]]
    try:
        os.environ["PATH"] = governed_path(names)
        argv[0] = look_up(argv[0])
        link = DaemonLink(limit, names)
        apply_limit(link, limit)
    except DaemonHangs as problem:
        print(f"governor: running ungoverned, as {text.printable(str(problem))}", file=sys.stderr)
        os.environ["LOAD"] = "off"
        become(argv, signal.pthread_sigmask(signal.SIG_BLOCK, []))
    except Problem as problem:
        if problem.status == 1:  # which a script would take for the command's own
            problem.status = protocol.EXIT_REFUSED
        raise
    os.environ["GOVERNOR_SPOOL"] = os.path.abspath(link.client.spool)
    os.environ["GOVERNOR_SHELL"] = str(os.getpid())

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the exit status would be lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*FORWARDED, signal.SIGCHLD})
    child = os.fork() or become(argv, mask)
    link.thread.start()
    status = wait_for(child)
    line = summary(link.release(), names)
    if sys.stderr and sys.stderr.isatty():
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        print(f"governor: {text.printable(line)}", file=sys.stderr, flush=True)
    exit_status.exit_as(status)
