"""Finding the real program and becoming it. Built-in modules only."""

import posix

from governor import protocol
from governor.cgroup import read
from governor.locate import digest

SHIM_MARK = b"\n# governor shim\n"
# These pose as a compiler and then look for it on PATH, where they find the shim again.
LAUNCHERS = (b"ccache", b"sccache", b"distcc", b"icecc", b"buildcache")
TRAIL = b"GOVERNOR_TRIED"  # a call's identity, then the files that it has been through
MAX_TRAIL = 16  # beyond this, programs are only handing the call to each other

QUESTIONS = (b"--version", b"-version", b"--help", b"-help")
# To other programs these can mean "verbose".
COMPILER_QUESTIONS = (b"-v", b"-V", b"-vV", b"-dumpversion", b"-dumpfullversion", b"-dumpmachine")


class CannotRun(Exception):
    def __init__(self, name: bytes, cause: str, status: int):
        super().__init__(f"cannot run {name.decode(errors='replace')!r}: {cause}")
        self.status = status


def examine(path: bytes) -> tuple[bool, bool]:
    """Whether a file is a shim, and whether it is a launcher."""
    try:
        descriptor = posix.open(path, posix.O_RDONLY)
        try:
            head = posix.read(descriptor, 300)  # a `#!` line has at most 256 bytes
            target = posix.readlink(b"/proc/self/fd/%d" % descriptor)
        finally:
            posix.close(descriptor)
    except OSError:  # a program need not be readable; a shim is
        return False, False
    return head.startswith(b"#!") and SHIM_MARK in head, target.rpartition(b"/")[2] in LAUNCHERS


def on_path(name: bytes) -> list[bytes]:
    folders = posix.environ.get(b"PATH", b"/bin:/usr/bin").split(b":")
    return [(folder or b".").rstrip(b"/") + b"/" + name for folder in folders]


def find(name: bytes, places: list[bytes], arguments: list[bytes]) -> bytes:
    """The first of `places` that can be run, is no shim, and has not just passed this call on."""
    # An exec keeps the pid; a launcher forks as well, so its trail goes by the name alone.
    this_call = b"%d-%s" % (posix.getpid(), digest(b"\0".join([name, *arguments])))
    any_call = b"launcher-" + digest(name)
    call, *trail = posix.environ.get(TRAIL, b"").split(b" ")
    if call not in (this_call, any_call):
        call, trail = this_call, []

    found = []
    denied = False
    for path in places:
        try:
            status = posix.stat(path)
        except OSError:
            continue
        if status.st_mode & 0o170000 != 0o100000 or not posix.access(path, posix.X_OK):
            denied = True
            continue
        is_shim, is_launcher = examine(path)
        identity = b"%d:%d" % (status.st_dev, status.st_ino)
        if is_shim and b"/" not in name:
            continue
        if identity not in trail:
            found = [(path, identity, is_launcher)]
            break
        if not is_launcher:  # with nothing behind it, it may be a script that restarts itself
            found.append((path, identity, is_launcher))

    if found and len(trail) < MAX_TRAIL:
        path, identity, is_launcher = found[0]
        if is_launcher or call == this_call:
            posix.putenv(TRAIL, b" ".join([any_call if is_launcher else call, *trail, identity]))
        return path
    if denied:
        cause = "it is not an executable file; check its permissions"
        raise CannotRun(name, cause, protocol.EXIT_NOT_EXECUTABLE)
    raise CannotRun(name, "not found; install it or check PATH", protocol.EXIT_NOT_FOUND)


def is_only_asked(arguments: list[bytes], is_compiler: bool) -> bool:
    """Whether a call asks for nothing but the program's version or help."""
    questions = QUESTIONS + COMPILER_QUESTIONS if is_compiler else QUESTIONS
    return bool(arguments) and all(argument in questions for argument in arguments)


def ccache_probe(program: bytes, arguments: list[bytes], header: bytes) -> list[bytes]:
    """Extra arguments that make ccache's key depend on the real compiler rather than the shim.

    ccache hashes the output of a preprocessor run of its own, and remembers the files named in it.
    `header` adds one line marker to that output, numbered by the compiler's size and time. The
    compilation itself is a separate call, which gets nothing added.
    """
    try:
        if b"-E" not in arguments or not posix.access(header, posix.R_OK):
            return []
        if not posix.readlink(b"/proc/%d/exe" % posix.getppid()).endswith(b"/ccache"):
            return []
        status = posix.stat(program)
    except OSError:
        return []
    stamp = int(digest(b"%s %d %d" % (program, status.st_size, status.st_mtime_ns)), 16)
    return [b"-DGOVERNOR_COMPILER=%d" % (stamp % 2**30 + 1), b"-include", header]


def restore_environment() -> None:
    """In the C locale CPython sets LC_CTYPE at start-up; /proc still has what we were given."""
    if b"LC_CTYPE" not in posix.environ:
        return
    for entry in read(b"/proc/self/environ").split(b"\0"):
        if entry.startswith(b"LC_CTYPE="):
            posix.putenv(b"LC_CTYPE", entry.partition(b"=")[2])
            return
    posix.unsetenv(b"LC_CTYPE")


def become(argv: list[bytes]) -> CannotRun:
    """Exec, with the process's own `environ`, which a dict could not hold exactly."""
    try:
        posix.execv(argv[0], argv)
    except OSError as error:
        if error.errno == 8:  # ENOEXEC: as execvp does, take it for a script with no `#!`
            return become([b"/bin/sh", *argv])
        if isinstance(error, FileNotFoundError):
            cause = "it or its interpreter is missing; check its first line"
            return CannotRun(argv[0], cause, protocol.EXIT_NOT_FOUND)
        return CannotRun(argv[0], str(error.strerror), protocol.EXIT_NOT_EXECUTABLE)
