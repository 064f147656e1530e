"""Recognising compilers, linkers and scripts by their names and arguments."""

import re
from fnmatch import fnmatchcase
from functools import lru_cache

COMPILER = re.compile(
    r"([\w.]+-){0,4}"  # a target triplet
    r"(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|c89|c99|tcc|icc|icpc|icx|icpx|nvcc"
    r"|gfortran|flang|flang-new|f77|f95|ifort|ifx|rustc|javac)"
    r"(-?\d+(\.\d+)*)?(-posix|-win32)?"
)
LINKER = re.compile(r"([\w.]+-){0,4}(ld(\.(bfd|gold|lld|mold))?|lld|mold|wasm-ld|rust-lld)(-\d+)?")
GO_TOOLS = ("compile", "link")  # other programs have these names too
INTERPRETER = re.compile(
    r"(python|pypy|node|nodejs|deno|bun|perl|ruby|php|java|sh|bash|dash)[\d.]*t?"
)

OWN = ("governor", "governor-run")
# These are agents also where they read no terminal.
AGENT = re.compile(r"(claude|codex|gemini|aider|opencode|copilot|cursor-agent|qwen)(-code|-cli)?")
# Any terminal may be relying on one of these, with no sign of that until it next connects.
SHARED = re.compile(
    r"tmux:?|screen|zellij|mosh-server|sshd?:?|(ssh|gpg)-agent|dirmngr|keyboxd|scdaemon|dbus-.*"
    r"|gnome-keyring-daemon|git-credential-cache.*|emacs.*|conmon|catatonit|slirp4netns|pasta.*",
    re.IGNORECASE,
)

CODE_OPTIONS = (b"-c", b"-e", b"-p", b"--eval", b"--print", b"-")  # there is no script then
SCRIPT_OPTIONS = (b"-m", b"-jar")
OPTIONS_WITH_VALUE = (b"-W", b"-X", b"-r", b"--require", b"--import", b"-o", b"-cp", b"-classpath")


def is_own(name: str) -> bool:
    return name in OWN or name.startswith("governor.")


@lru_cache(maxsize=4096)
def is_build_step(path: str) -> bool:
    """A name will do, except for Go's tools."""
    directory, _, name = path.rpartition("/")
    is_go_tool = name in GO_TOOLS and "/pkg/tool/" in directory
    return is_go_tool or bool(COMPILER.fullmatch(name) or LINKER.fullmatch(name))


@lru_cache(maxsize=4096)
def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def path_of(argv: list[bytes]) -> str:
    return argv[0].decode(errors="backslashreplace") if argv else ""


def name_of(argv: list[bytes]) -> str:
    return path_of(argv).rpartition("/")[2]


def is_same_interpreter(argv: list[bytes], other: list[bytes]) -> bool:
    first, second = (INTERPRETER.fullmatch(name_of(each)) for each in (argv, other))
    return bool(first and second and first[1] == second[1])


def script_argv(argv: list[bytes]) -> list[bytes] | None:
    """Return an interpreter's arguments from its script or module on, if it has one."""
    interpreter = INTERPRETER.fullmatch(name_of(argv))
    if not interpreter:
        return None
    is_shell = interpreter[1].endswith("sh")
    position = 1
    while position < len(argv):
        word = argv[position]
        if word in SCRIPT_OPTIONS and not is_shell:
            return argv[position + 1 :] or None
        if not word.startswith(b"-"):  # for java it is a class, whose name says little
            return argv[position:] if word and interpreter[1] != "java" else None
        if re.fullmatch(rb"-[a-zA-Z]*c", word) or (word in CODE_OPTIONS and not is_shell):
            return None
        position += 2 if word in OPTIONS_WITH_VALUE else 1
    return None
