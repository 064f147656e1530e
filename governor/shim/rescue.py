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
        command = files.read(spool + b"/" + locate.RESCUE_COMMAND).split(b"\0")
        if command[0] and (child := posix.fork()):
            posix.waitpid(child, 0)
        elif command[0]:
            _detach(command, spool)
    except OSError:
        return


def _detach(command: list[bytes], spool: bytes) -> None:
    """Run a command as nobody's child, with none of our descriptors."""
    try:
        posix.setsid()
        if not posix.fork():
            posix.closerange(0, 2**16)
            for _ in range(3):
                posix.set_inheritable(posix.open(b"/dev/null", posix.O_RDWR), True)
            posix.execve(command[0], command, {b"GOVERNOR_SPOOL": spool})
    finally:
        posix._exit(0)
