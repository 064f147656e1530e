"""What a caller does about a daemon that is dead or hung. Built-in modules only."""

import posix

from governor.shim import files, locate


def call_guardian(spool: bytes) -> bool:
    """Ask the guardian to check on its daemon. Returns whether there is a guardian."""
    try:
        fifo = posix.open(spool + b"/" + locate.GUARDIAN_FIFO, posix.O_WRONLY | posix.O_NONBLOCK)
    except OSError:  # ENXIO: nobody reads it
        return False
    try:  # noqa: SIM105  (contextlib is not built in)
        posix.write(fifo, b"?")
    except OSError:  # it is full of calls already
        pass
    posix.close(fifo)
    return True


def free_abandoned_jobs(spool: bytes) -> None:
    """Start a process that lets a dead daemon's jobs go, unless a guardian looks after them."""
    try:
        is_ours = posix.stat(spool).st_uid == posix.geteuid() == posix.getuid()
        if not (is_ours and posix.listdir(spool + b"/jobs")) or call_guardian(spool):
            return
        if command := files.read(spool + b"/" + locate.RESCUE_COMMAND):
            detach(command.split(b"\0"), spool)
    except OSError:
        return


def detach(command: list[bytes], spool: bytes, stdin: int | None = None) -> None:
    """Run a command as nobody's child, with none of our other descriptors."""
    if child := posix.fork():
        try:  # noqa: SIM105  (contextlib is not built in)
            posix.waitpid(child, 0)
        except ChildProcessError:  # our caller has left SIGCHLD ignored
            pass
        return
    try:
        posix.setsid()
        if not posix.fork():
            posix.chdir(b"/")
            if stdin is not None:
                posix.set_inheritable(posix.dup2(stdin, 0), True)
            first = 0 if stdin is None else 1
            for descriptor in map(int, posix.listdir(b"/proc/self/fd")):
                if descriptor >= first:  # some builds of Python try each number of a range
                    posix.closerange(descriptor, descriptor + 1)
            for _ in range(first, 3):
                posix.set_inheritable(posix.open(b"/dev/null", posix.O_RDWR), True)
            posix.execve(command[0], command, {b"GOVERNOR_SPOOL": spool})
    finally:
        posix._exit(0)
