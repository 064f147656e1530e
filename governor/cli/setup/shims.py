"""Making and removing shims.

A shim directory has its own copy of the shim's modules and names the system's Python if it can, so
that an upgrade or removal of the package, or of the Python that runs it, cannot break `cc`.
"""

import ast
import errno
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from governor import wrapper
from governor.core.errors import Problem
from governor.core.programs import COMPILER, OWN, matches
from governor.jobs.spool import replace
from governor.shim import program, protocol
from governor.shim.compiler_caches import HEADER, UNKNOWN_COMPILER

SUPPORT = ".governor"
SYSTEM_PYTHON = Path("/usr/bin/python3")  # a distribution's upgrades keep this name
# These two are run by the shims' Python, which need not be ours. The first fails if it is unfit.
PRINT_TAG = """\
import _socket, py_compile, sys
assert sys.version_info >= (3, 11)
print(sys.implementation.cache_tag, end="")
"""
COMPILE = """\
import py_compile, sys
unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
for source in sys.argv[1:]:
    directory, _, name = source.rpartition("/")
    cache = f"{directory}/__pycache__/{name[:-3]}.{sys.implementation.cache_tag}.pyc"
    py_compile.compile(source, cache, name, True, 2, unchecked)  # 2 drops docstrings, for speed
"""
SHIM = """\
#!{interpreter} {flags}{mark}\
# for a program of {size} bytes from {time}
import sys
sys.path.insert(0, {runtime!a})
if sys.implementation.cache_tag != {tag!a}:  # Python was upgraded, so cache new bytecode
    import posix
    sys.dont_write_bytecode = posix.getuid() != posix.geteuid()
    if not sys.dont_write_bytecode and not posix.access(sys.path[0], posix.W_OK):
        home = posix.environ.get(b"HOME", b"/nonexistent").decode(errors="surrogateescape")
        sys.pycache_prefix = home + "/.cache/governor"
from governor.wrapper import shim
shim({real!a}, {pinned}, {header!a})
"""


def is_shim(path: Path) -> bool:
    return path.is_file() and program.kind_of(bytes(path)) == program.SHIM


def is_real(path: Path) -> bool:
    """Whether this is a program, and neither a shim nor ccache or the like in disguise."""
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        return False
    kind = program.kind_of(bytes(path))
    in_disguise = kind == program.LAUNCHER and os.fsencode(path.name) not in program.LAUNCHERS
    return kind != program.SHIM and not in_disguise


def in_directory(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("[!.]*") if is_shim(path))


def path_directories() -> list[Path]:
    return [Path(directory) for directory in os.get_exec_path() if os.path.isabs(directory)]


def programs_in(directory: Path, patterns: list[str]) -> list[Path]:
    """Return the real programs in a directory whose names match."""
    try:
        names = sorted(os.listdir(directory))
    except OSError:
        return []
    matching = (name for name in names if matches(name, tuple(patterns)))
    return [directory / name for name in matching if name not in OWN and is_real(directory / name)]


def find(name: str) -> Path:
    """Return the real program of this name on PATH."""
    if not name or "/" in name or name.startswith("."):
        raise Problem(f"{name!r} is not a program's name; give it without a directory", status=2)
    if name in OWN:
        raise Problem(f"{name} cannot wait for itself; wrap the programs that it runs", status=2)
    for path in (directory / name for directory in path_directories()):
        if is_real(path):
            return path
    raise Problem(f"{name!r} is not on PATH; install it first", status=protocol.EXIT_NOT_FOUND)


def _names_of_interpreter() -> Iterator[Path]:
    """Yield paths that may lead to our base interpreter: links on the way to it, and on PATH."""
    for path in map(Path, (sys.executable, getattr(sys, "_base_executable", sys.executable))):
        yield from (path, path.with_name("python3"))
        while path.is_symlink():
            path = Path(os.path.normpath(path.parent / path.readlink()))
            yield from (path, path.with_name("python3"))
    yield from (directory / "python3" for directory in path_directories())


def _own_interpreter() -> Path:
    """Return the path of our base interpreter that is likeliest to survive an upgrade."""
    real = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    lasting = [
        path
        for path in (*_names_of_interpreter(), real)
        if os.path.exists(path)
        and path.samefile(real)
        and not (path.parent.parent / "pyvenv.cfg").exists()
    ]
    # Homebrew and uv keep each patch release in its own directory, behind a link that stays.
    base = min(
        lasting or [real],
        key=lambda p: (bool(re.search(r"\d\.\d+\.\d", str(p))), p.name != "python3"),
    )
    if re.search(r"\s", str(base)) or len(bytes(base)) > 240:
        raise Problem(
            f"{base} cannot go in a `#!` line; use a Python whose path is short and has no space"
        )
    return base


def _run_python(python: Path, code: str, *arguments: Path) -> str:
    command: list[str | Path] = [python, program.INTERPRETER_FLAGS + "c", code, *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        raise OSError(errno.ENOEXEC, f"{python} failed")
    return done.stdout.decode()


@cache
def interpreter() -> tuple[Path, str]:
    """Return the Python for shims, and its bytecode tag. The system's outlives any other."""
    try:
        return SYSTEM_PYTHON, _run_python(SYSTEM_PYTHON, PRINT_TAG)
    except OSError:
        return _own_interpreter(), sys.implementation.cache_tag


def _runtime(support: Path, final: Path) -> Path:
    """Copy the shim's modules, with bytecode. Shims that are starting keep their old copy."""
    package = Path(wrapper.__file__).parent
    sources = [package / "__init__.py", package / "wrapper.py", *sorted(package.glob("shim/*.py"))]
    content = b"".join(source.read_bytes() for source in sources)
    python, tag = interpreter()
    name = hashlib.sha256(content + tag.encode()).hexdigest()[:12]
    if not (support / name).is_dir():
        draft = Path(tempfile.mkdtemp(dir=support))
        draft.chmod(0o755)
        (draft / "governor/shim").mkdir(parents=True)
        copies = [draft / "governor" / source.relative_to(package) for source in sources]
        for source, copy in zip(sources, copies, strict=True):
            shutil.copyfile(source, copy)
        _run_python(python, COMPILE, *copies)
        try:
            draft.rename(support / name)
        except OSError:  # another command has just made the same one
            shutil.rmtree(draft)
    return final / name


def _write(path: Path, content: bytes, mode: int) -> None:
    """Write a file only if it differs. ccache and build tools take a new time for an upgrade."""
    if not path.is_file() or path.read_bytes() != content:
        replace(path, content, mode)


def wrap(
    programs: Iterable[Path], directory: Path, pinned: bool, seen_as: Path | None = None
) -> None:
    """Make shims. A pinned one runs exactly its program; another runs what PATH has.

    `seen_as` is where the directory will be when the shims run, if it is being made elsewhere.
    """
    directory = Path(os.path.abspath(directory))
    support, final = directory / SUPPORT, (seen_as or directory) / SUPPORT
    programs = list(programs)
    for shim in (directory / real.name for real in programs):
        if os.path.lexists(shim) and not is_shim(shim):
            raise Problem(f"{shim} is not a shim, and is left as it is; use another directory")
    python, tag = interpreter()
    umask = os.umask(0o022)
    try:
        support.mkdir(parents=True, exist_ok=True)
        runtime = _runtime(support, final)
        for real in programs:
            header = None
            if COMPILER.fullmatch(real.name):
                header = bytes(final / f"{real.name}.h")
                # Which program an unpinned shim runs is known only when it runs.
                plain = pinned and re.fullmatch(r"[\w/+.@-]+", str(real), re.ASCII)
                named = bytes(real) if plain else UNKNOWN_COMPILER
                _write(support / f"{real.name}.h", HEADER % named, 0o644)
            status = real.stat()
            script = SHIM.format(
                interpreter=python,
                flags=program.INTERPRETER_FLAGS,
                mark=program.SHIM_MARK.decode(),
                size=status.st_size,
                time=status.st_mtime_ns,
                runtime=str(runtime),
                tag=tag,
                real=bytes(real),
                pinned=pinned,
                header=header,
            )
            _write(directory / real.name, os.fsencode(script), 0o755)
    except OSError as error:
        raise Problem(
            f"cannot write shims to {directory}: {error.strerror}; choose another directory"
        ) from None
    finally:
        os.umask(umask)


def unwrap(names: Iterable[str], directory: Path) -> None:
    shims = [directory / name for name in names]
    for shim in shims:
        if shim.parent != directory or not is_shim(shim):
            raise Problem(f"there is no shim {shim}; check the name and --dir")
    try:
        for shim in shims:
            shim.unlink(missing_ok=True)
            (directory / SUPPORT / f"{shim.name}.h").unlink(missing_ok=True)
        if not in_directory(directory):
            shutil.rmtree(directory / SUPPORT, ignore_errors=True)
    except OSError as error:
        raise Problem(
            f"cannot remove shims from {directory}: {error.strerror}; try as its owner"
        ) from None


def link(names: Iterable[str], directory: Path) -> None:
    """Show shims in the directory that logins have on PATH."""
    for name in names:
        (directory / name).unlink(missing_ok=True)
        (directory / name).symlink_to(f"../shims/{name}")


def has_lost_its_python(shim: Path) -> bool:
    return not os.access(shim.read_bytes().split(None, 1)[0].removeprefix(b"#!"), os.X_OK)


def renew(shim: Path) -> None:
    """Write a shim again, for the same program, with a Python that is there."""
    call = shim.read_text(errors="replace").splitlines()[-1].removeprefix("shim")
    real, pinned, _ = ast.literal_eval(call)
    wrap([Path(os.fsdecode(real))], shim.parent, pinned)
