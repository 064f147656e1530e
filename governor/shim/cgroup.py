"""Finding, naming and joining a job's cgroup. Built-in modules only."""

import posix

from governor.shim.files import read, write
from governor.shim.locate import digest


def mount(controller: bytes = b"") -> tuple[bytes, bytes] | None:
    """Return where cgroup v2, or a v1 controller, is mounted, and the cgroup at its top."""
    kind = b" - cgroup " if controller else b" - cgroup2 "
    found = None
    for line in read(b"/proc/self/mountinfo").split(b"\n"):
        if kind in line and (not controller or controller in line.split()[-1].split(b",")):
            top, point = line.split()[3:5]
            # A later mount on the same directory hides an earlier one.
            if found is None or found[0] == point:
                found = point, top.rstrip(b"/")
    return found


def directory_of(pid: int, at: tuple[bytes, bytes] | None, controller: bytes = b"") -> bytes | None:
    """Return the directory of a process's cgroup, if the mount `at` shows it."""
    if at is None:
        return None
    point, top = at
    for line in read(b"/proc/%d/cgroup" % pid).split(b"\n")[:-1]:
        _, controllers, path = line.split(b":", 2)
        # "/.." leads to a cgroup outside this cgroup namespace.
        inside = (path + b"/").startswith(top + b"/") and b"/../" not in path + b"/"
        if inside and controller in controllers.split(b","):
            return point + path[len(top) :].rstrip(b"/")
    return None


def prefix(spool: bytes) -> bytes:
    """Return how the names of a spool's cgroups begin. `spool` has no symbolic links in it."""
    return b"governor-%s-" % digest(spool)


def job_directory(current: bytes, spool: bytes, pid: int, start: int) -> bytes:
    """Return the directory for a job that starts in the cgroup `current`."""
    ours = prefix(spool)
    parent, _, name = current.rpartition(b"/")
    # A frozen ancestor would override a thaw, so an inner job goes beside the outer one.
    return b"%s/%s%d-%d" % (parent if name.startswith(ours) else current, ours, pid, start)


def _enter(directory: bytes) -> None:
    """Make the cgroup and move into it, or fail and leave nothing behind."""
    try:  # noqa: SIM105  (contextlib is not built in)
        posix.mkdir(directory, 0o755)
    except FileExistsError:
        pass
    try:
        write(directory + b"/cgroup.freeze", b"0")  # missing before Linux 5.2
        write(directory + b"/cgroup.procs", b"0")
    except OSError:
        posix.rmdir(directory)
        raise


def join(spool: bytes, again: bool = False) -> tuple[bytes, bytes] | None:
    """Enter a job cgroup of our own. Returns where we were and where we are, if we moved."""
    try:
        pid = posix.getpid()
        current = directory_of(pid, mount())
        # `again`: the daemon knows us, so a job's cgroup is the one that it has moved us to.
        if current is None or (again and prefix(spool) in current):
            return None
        start = int(read(b"/proc/self/stat").rpartition(b")")[2].split()[19])
        directory = job_directory(current, spool, pid, start)
        if directory == current:
            return None
        _enter(directory)
    except OSError:  # not delegated (EACCES), read-only, too deep (EAGAIN), threaded (EOPNOTSUPP)
        return None
    return current, directory


def leave(previous: bytes, directory: bytes) -> None:
    """Undo `join`, as far as someone else has not. An outer job's cgroup may be gone by now."""
    for refuge in (None, previous, directory.rpartition(b"/")[0]):
        try:
            if refuge:
                write(refuge + b"/cgroup.procs", b"0")
            posix.rmdir(directory)
        except OSError:
            if posix.access(directory, posix.F_OK):
                continue
        return
