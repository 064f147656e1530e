"""Finding a process's cgroup. Built-in modules only."""

from governor.shim.files import read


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
