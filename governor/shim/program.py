"""Finding the real program and becoming it. Built-in modules only."""

import _signal  # type: ignore[import-not-found]
import posix
import time

from governor.shim import protocol
from governor.shim.files import read
from governor.shim.locate import digest

INTERPRETER_FLAGS = "-ISB"  # ignores PYTHON* variables, skips `site`, and writes no bytecode
SHIM_MARK = b"\n# governor shim\n"
# These pose as a compiler and then look for it on PATH, where they find the shim again.
LAUNCHERS = (b"ccache", b"sccache", b"distcc", b"icecc", b"buildcache")
SHIM, LAUNCHER, SCRIPT, BINARY = range(4)

# A launcher or a script may hand a call straight back to us. The trail has the program's name, the
# time, and the files that the call has been through, which are then passed over. But a script that
# is no compiler may just be calling itself, so it has to do so again and again, and quickly.
TRAIL = b"GOVERNOR_TRIED"
SCRIPT_TRIES = 4
TRAIL_KEPT_S = 10
MAX_TRAIL = 64

QUESTIONS = (b"--version", b"-version", b"--help", b"-help")
# To other programs these can mean "verbose".
COMPILER_QUESTIONS = (b"-v", b"-V", b"-vV", b"-dumpversion", b"-dumpfullversion", b"-dumpmachine")


class CannotRun(Exception):
    def __init__(self, name: bytes, cause: str, status: int):
        super().__init__(f"cannot run {name.decode(errors='replace')!r}: {cause}")
        self.status = status


def kind_of(path: bytes) -> int:
    try:
        descriptor = posix.open(path, posix.O_RDONLY)
    except OSError:  # a program need not be readable; a shim is
        return BINARY
    try:
        head = posix.read(descriptor, 300)  # a `#!` line has at most 256 bytes
        if head.startswith(b"#!"):
            return SHIM if SHIM_MARK in head else SCRIPT
        target = posix.readlink(b"/proc/self/fd/%d" % descriptor)
    except OSError:
        return BINARY
    finally:
        posix.close(descriptor)
    return LAUNCHER if target.rpartition(b"/")[2] in LAUNCHERS else BINARY


def is_shim(pid: int) -> bool:
    """Whether a process is a shim that has not yet become its program."""
    return read(b"/proc/%d/cmdline" % pid, 300).split(b"\0")[1:2] == [INTERPRETER_FLAGS.encode()]


def on_path(name: bytes) -> list[bytes]:
    directories = posix.environ.get(b"PATH", b"/bin:/usr/bin").split(b":")
    return [(directory or b".").rstrip(b"/") + b"/" + name for directory in directories]


def places_of(name: bytes) -> list[bytes]:
    """Return where a shell would look for a command."""
    return [name] if b"/" in name or not name else on_path(name)


def _trail(name: bytes, is_compiler: bool) -> list[bytes]:
    words = posix.environ.get(TRAIL, b"").split(b" ")
    is_ours = len(words) > 2 and words[0] == digest(name) and words[1].isdigit()
    is_fresh = is_ours and (is_compiler or time.monotonic() - int(words[1]) < TRAIL_KEPT_S)
    return words[2:] if is_fresh else []


def find(name: bytes, places: list[bytes], is_compiler: bool = False) -> bytes:
    """Return the first of `places` that can be run, is no shim, and will not call us again."""
    path, trail = choose(name, places, is_compiler)
    if trail:
        posix.putenv(TRAIL, trail)
    return path


def choose(name: bytes, places: list[bytes], is_compiler: bool = False) -> tuple[bytes, bytes]:
    """Return the path for `find`, and the new value of `TRAIL` if it needs one."""
    trail = _trail(name, is_compiler)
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
        kind = kind_of(path)
        if kind == BINARY or b"/" in name:
            return path, b""
        identity = b"%d:%d" % (status.st_dev, status.st_ino)
        tries = SCRIPT_TRIES if kind == SCRIPT and not is_compiler else 1
        if kind != SHIM and trail.count(identity) < tries:
            found = [(path, identity)]
            break
        if kind == SCRIPT:  # with nothing behind it, it is what was meant
            found.append((path, identity))

    if found and len(trail) < MAX_TRAIL:
        path, identity = found[0]
        return path, b" ".join([digest(name), b"%d" % time.monotonic(), *trail, identity])
    if denied:
        cause = "it is not an executable file; check its permissions"
        raise CannotRun(name, cause, protocol.EXIT_NOT_EXECUTABLE)
    raise CannotRun(name, "not found; install it or check PATH", protocol.EXIT_NOT_FOUND)


def is_only_asked(arguments: list[bytes], is_compiler: bool) -> bool:
    """Whether a call asks for nothing but the program's version or help."""
    questions = QUESTIONS + COMPILER_QUESTIONS if is_compiler else QUESTIONS
    return bool(arguments) and all(argument in questions for argument in arguments)


def restore_environment() -> None:
    """Undo the LC_CTYPE that CPython sets in the C locale; /proc has what we were given."""
    if posix.environ.get(b"LC_CTYPE") not in (b"C.UTF-8", b"C.utf8", b"UTF-8"):
        return
    # With no /proc, or under set-uid, this is empty: the value is then far more likely Python's.
    for entry in read(b"/proc/self/environ").split(b"\0"):
        if entry.startswith(b"LC_CTYPE="):
            posix.putenv(b"LC_CTYPE", entry.partition(b"=")[2])
            return
    posix.unsetenv(b"LC_CTYPE")


def become(argv: list[bytes]) -> CannotRun:
    """Exec, with the process's own `environ`, which a dict could not hold exactly."""
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these
        _signal.signal(number, _signal.SIG_DFL)
    try:
        posix.execv(argv[0], argv)
    except OSError as error:
        if error.errno == 8:  # ENOEXEC: as execvp does, take it for a script with no `#!`
            return become([b"/bin/sh", *argv])
        return failure(argv[0], error)


def failure(path: bytes, error: OSError) -> CannotRun:
    if isinstance(error, FileNotFoundError):
        cause = "it or its interpreter is missing; check its first line"
        return CannotRun(path, cause, protocol.EXIT_NOT_FOUND)
    return CannotRun(path, str(error.strerror), protocol.EXIT_NOT_EXECUTABLE)
