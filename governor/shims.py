"""Making and removing shims.

A shim folder has its own copy of the shim's modules and names the base interpreter, so that an
upgrade or removal of the package, with its virtual environment, cannot break `cc`.
"""

import hashlib
import os
import py_compile
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from governor import program, protocol
from governor.errors import Problem
from governor.spool import replace

SUPPORT = ".governor"
INTERPRETER_FLAGS = "-ISB"  # deaf to PYTHON* variables, no `site`, and writing no bytecode
MODULES = (
    "__init__",
    "wrapper",
    "program",
    "protocol",
    "locate",
    "cgroup",
    "srun",
    "ties",
    "ending",
)
COMPILER = re.compile(
    r"([\w.]+-){0,4}"  # a target triplet
    r"(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|c89|c99|tcc|icc|icpc|icx|icpx|nvcc"
    r"|gfortran|flang|flang-new|f77|f95|ifort|ifx|rustc)"
    r"(-?\d+(\.\d+)*)?(-posix|-win32)?"
)

SHIM = """\
#!{interpreter} {flags}{mark}\
# for a program of {size} bytes from {time}
import sys
sys.path.insert(0, {runtime!a})
from governor.wrapper import shim
shim({real!a}, {pinned}, {header!a})
"""
# Read by ccache alone: see `program.ccache_probe`.
HEADER = b'#pragma GCC system_header\n#line GOVERNOR_COMPILER "%s"\n'


def is_shim(path: Path) -> bool:
    return path.is_file() and program.kind_of(bytes(path)) == program.SHIM


def is_real(path: Path) -> bool:
    """Whether this is a program, and neither a shim nor ccache or the like in disguise."""
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        return False
    kind = program.kind_of(bytes(path))
    in_disguise = kind == program.LAUNCHER and os.fsencode(path.name) not in program.LAUNCHERS
    return kind != program.SHIM and not in_disguise


def in_folder(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if is_shim(path))


def path_folders() -> list[Path]:
    return [Path(folder) for folder in os.get_exec_path() if os.path.isabs(folder)]


def compilers_in(folder: Path) -> Iterator[Path]:
    with suppress(OSError):
        names = sorted(filter(COMPILER.fullmatch, os.listdir(folder)))
        yield from filter(is_real, (folder / name for name in names))


def find(name: str) -> Path:
    """The real program of this name on PATH."""
    if not name or "/" in name or name.startswith("."):
        raise Problem(f"{name!r} is not a program's name; give it without a folder", status=2)
    if name in ("governor", "governor-run"):
        raise Problem(f"{name} cannot wait for itself; wrap the programs that it runs", status=2)
    for path in (folder / name for folder in path_folders()):
        if is_real(path):
            return path
    raise Problem(f"{name!r} is not on PATH; install it first", status=protocol.EXIT_NOT_FOUND)


def interpreter() -> Path:
    base = Path(getattr(sys, "_base_executable", sys.executable))
    # `python3` outlives the distribution's move to the next `python3.N`.
    for candidate in (base.resolve().with_name("python3"), base.resolve()):
        if candidate.exists() and candidate.samefile(base):
            base = candidate
            break
    if re.search(r"\s", str(base)) or len(bytes(base)) > 240:
        raise Problem(
            f"{base} cannot go in a `#!` line; use a Python whose path is short and has no space"
        )
    return base


def _runtime(support: Path, final: Path) -> Path:
    """A copy of the shim's modules, with bytecode. Shims that are starting keep their old copy."""
    sources = [Path(__file__).with_name(f"{module}.py") for module in MODULES]
    content = b"".join(source.read_bytes() for source in sources)
    name = hashlib.sha256(content + sys.version.encode()).hexdigest()[:12]
    if not (support / name).is_dir():
        draft = Path(tempfile.mkdtemp(dir=support))
        draft.chmod(0o755)
        (draft / "governor").mkdir()
        for source in sources:
            copy = shutil.copyfile(source, draft / "governor" / source.name)
            cache = f"{draft}/governor/__pycache__/{source.stem}.{sys.implementation.cache_tag}.pyc"
            unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
            py_compile.compile(str(copy), cache, source.name, True, 0, unchecked)
        try:
            draft.rename(support / name)
        except OSError:  # another command has just made the same one
            shutil.rmtree(draft)
    return final / name


def _write(path: Path, content: bytes, mode: int) -> None:
    """Left alone if it is right: ccache and build systems take a new time for a new compiler."""
    if not path.is_file() or path.read_bytes() != content:
        replace(path, content, mode)


def wrap(programs: Iterable[Path], folder: Path, pinned: bool, seen_as: Path | None = None) -> None:
    """A pinned shim runs exactly its program; another runs what PATH has under the name.

    `seen_as` is where the folder will be when the shims run, if it is being made elsewhere.
    """
    folder = Path(os.path.abspath(folder))
    support, final = folder / SUPPORT, (seen_as or folder) / SUPPORT
    programs = list(programs)
    for shim in (folder / real.name for real in programs):
        if os.path.lexists(shim) and not is_shim(shim):
            raise Problem(f"{shim} is not a shim, and is left as it is; use another folder")
    umask = os.umask(0o022)
    try:
        support.mkdir(parents=True, exist_ok=True)
        runtime = _runtime(support, final)
        for real in programs:
            header = None
            if COMPILER.fullmatch(real.name):
                header = bytes(final / f"{real.name}.h")
                # Which program an unpinned shim runs is known only when it runs. A file that is
                # not there makes ccache ask the preprocessor, and so the shim, every time.
                plain = pinned and re.fullmatch(r"[\w/+.@-]+", str(real), re.ASCII)
                named = bytes(real) if plain else b"/nonexistent/governor"
                _write(support / f"{real.name}.h", HEADER % named, 0o644)
            status = real.stat()
            script = SHIM.format(
                interpreter=interpreter(),
                flags=INTERPRETER_FLAGS,
                mark=program.SHIM_MARK.decode(),
                size=status.st_size,
                time=status.st_mtime_ns,
                runtime=str(runtime),
                real=bytes(real),
                pinned=pinned,
                header=header,
            )
            _write(folder / real.name, os.fsencode(script), 0o755)
    except OSError as error:
        raise Problem(
            f"cannot write shims to {folder}: {error.strerror}; choose another folder"
        ) from None
    finally:
        os.umask(umask)


def unwrap(names: Iterable[str], folder: Path) -> None:
    shims = [folder / name for name in names]
    for shim in shims:
        if shim.parent != folder or not is_shim(shim):
            raise Problem(f"there is no shim {shim}; check the name and --dir")
    try:
        for shim in shims:
            shim.unlink(missing_ok=True)
            (folder / SUPPORT / f"{shim.name}.h").unlink(missing_ok=True)
        if not in_folder(folder):
            shutil.rmtree(folder / SUPPORT, ignore_errors=True)
    except OSError as error:
        raise Problem(
            f"cannot remove shims from {folder}: {error.strerror}; try as its owner"
        ) from None
