"""Keeping ccache from serving one compiler's objects for another's. Built-in modules only.

ccache knows a compiler by the size and time of its file, which here is the shim, and a hit need not
run the shim at all. So either the real compiler gets into the key, or nothing is stored.
"""

import posix

from governor.shim.files import read
from governor.shim.locate import digest

# ccache runs no preprocessor on these, by the file's suffix or by the language after `-x`.
PREPROCESSED_SUFFIXES = (b".i", b".ii", b".mi", b".mii", b".s")
PREPROCESSED_LANGUAGES = (b"cpp-output", b"assembler", b"ir")


def key_arguments(compiler: bytes, header: bytes) -> list[bytes]:
    """Return what to add to ccache's preprocessor run, for the key to depend on the real compiler.

    ccache hashes the output of that run, and remembers the files named in it. `header` adds one
    line marker to the output, numbered by the compiler's size and time.
    """
    posix.stat(header)  # it is gone if the shim has just been removed
    status = posix.stat(compiler)
    stamp = int(digest(b"%s %d %d" % (compiler, status.st_size, status.st_mtime_ns)), 16)
    return [b"-DGOVERNOR_COMPILER=%d" % (stamp % 2**30 + 1), b"-include", header]


def _value_of(option: bytes, arguments: list[bytes]) -> bytes:
    values = [arguments[at + 1] for at, word in enumerate(arguments[:-1]) if word == option]
    return values[-1] if values else b""


def _is_in_depend_mode() -> bool:
    """Ask the ccache that runs us. It has our environment, and so the same config files."""
    parent = b"/proc/%d" % posix.getppid()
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


def _skips_preprocessor(arguments: list[bytes]) -> bool:
    if arguments[-1].endswith(PREPROCESSED_SUFFIXES):
        return True
    if _value_of(b"-x", arguments).endswith(PREPROCESSED_LANGUAGES):
        return True
    lists_headers = any(word.startswith((b"-MD", b"-MMD", b"-Wp,-M")) for word in arguments)
    return lists_headers and _is_in_depend_mode()


def decline_if_unkeyed(arguments: list[bytes]) -> None:
    """Exit with no object, unless ccache's key for this compilation has the real compiler in it.

    ccache then stores nothing, and runs the shim again in its own place, with the user's arguments.
    """
    output = _value_of(b"-o", arguments)
    if not output or b"-fsyntax-only" in arguments or not _skips_preprocessor(arguments):
        return
    if posix.access(output, posix.F_OK):
        if posix.stat(output).st_mode & 0o170000 != 0o100000:  # such as /dev/null
            return
        posix.unlink(output)  # or ccache would store the last build's object
    posix._exit(0)
