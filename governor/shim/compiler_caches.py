"""Keeping ccache and sccache from serving one compiler's objects for another's.

They know a compiler by its file, which here is the shim, and a hit need not run the shim at all. So
either the real compiler gets into the key, or nothing is stored. Both hash the output of a
preprocessor run of their own, and remember the files that its line markers name.
"""

import posix

from governor.shim.files import read
from governor.shim.locate import digest

# It adds one line marker to ccache's preprocessor run, with a number and a path for the compiler.
HEADER = b'#pragma GCC system_header\n#line GOVERNOR_COMPILER "%s"\n'
# A file that is not there makes a cache run the preprocessor, and so the shim, every time.
UNKNOWN_COMPILER = b"/nonexistent/governor"
# ccache runs no preprocessor on these, by the file's suffix or by the language after `-x`.
PREPROCESSED_SUFFIXES = (b".i", b".ii", b".mi", b".mii", b".s")
PREPROCESSED_LANGUAGES = (b"cpp-output", b"assembler", b"ir")
NO_OBJECT = {b"-fsyntax-only", b"-Zs"}  # with these, ccache takes a missing object for a success


def _stamp(compiler: bytes) -> int:
    """Return a line number that changes with the compiler."""
    status = posix.stat(compiler)
    return int(digest(b"%s %d %d" % (compiler, status.st_size, status.st_mtime_ns)), 16) % 2**30 + 1


def _value_of(option: bytes, arguments: list[bytes]) -> bytes:
    values = [arguments[at + 1] for at, word in enumerate(arguments[:-1]) if word == option]
    return values[-1] if values else b""


def _is_in_depend_mode(parent: bytes) -> bool:
    """Ask the ccache that runs us. It has our environment, and so the same config files."""
    if b"\0depend_mode=true\0" in read(parent + b"/cmdline"):
        return True
    answer, output = posix.pipe()
    question = [b"ccache", b"--get-config", b"depend_mode"]
    redirect = [(posix.POSIX_SPAWN_DUP2, output, 1)]
    child = posix.posix_spawn(parent + b"/exe", question, posix.environ, file_actions=redirect)
    posix.close(output)
    is_on = posix.read(answer, 16) == b"true\n"
    posix.waitpid(child, 0)
    return is_on


def _skips_preprocessor(parent: bytes, arguments: list[bytes]) -> bool:
    if arguments[-1].endswith(PREPROCESSED_SUFFIXES):
        return True
    if _value_of(b"-x", arguments).endswith(PREPROCESSED_LANGUAGES):
        return True
    lists_headers = any(word.startswith((b"-MD", b"-MMD", b"-Wp,-M")) for word in arguments)
    return lists_headers and _is_in_depend_mode(parent)


def _decline_if_unkeyed(parent: bytes, arguments: list[bytes]) -> None:
    """Exit with no object, unless ccache's key for this compilation has the real compiler in it.

    ccache then stores nothing, and runs the shim again in its own place, with the user's arguments.
    """
    output = _value_of(b"-o", arguments)
    if not (output and NO_OBJECT.isdisjoint(arguments) and _skips_preprocessor(parent, arguments)):
        return
    if posix.access(output, posix.F_OK):
        old = posix.stat(output)
        is_source = old[1:3] == posix.stat(arguments[-1])[1:3]  # by inode and device
        if is_source or old.st_mode & 0o170000 != 0o100000:  # such as /dev/null
            return
        posix.unlink(output)  # or ccache would store the last build's object
    posix._exit(0)


def answer(parent: bytes, compiler: bytes, arguments: list[bytes], header: bytes) -> list[bytes]:
    """Take a call from the cache whose directory in /proc is `parent`. Returns arguments to add."""
    if posix.readlink(parent + b"/exe").endswith(b"/sccache"):
        # Only its server's output is hashed; its client's is the user's. The server also takes the
        # dependency file from this run, so a header would show there.
        if b"-E" in arguments and b"SCCACHE_START_SERVER=1\0" in read(parent + b"/environ"):
            posix.write(1, b'# %d "%s"\n' % (_stamp(compiler), UNKNOWN_COMPILER))
    elif b"-E" not in arguments:
        _decline_if_unkeyed(parent, arguments)
    elif posix.access(header, posix.R_OK):
        return [b"-DGOVERNOR_COMPILER=%d" % _stamp(compiler), b"-include", header]
    return []
