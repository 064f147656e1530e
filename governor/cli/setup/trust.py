"""Whether this installation is fit for root to run and for every user to share."""

import os
import stat
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import governor
from governor.core.errors import Problem

REMEDY = (
    "install for the whole machine, with the system's Python: "
    "sudo PIPX_HOME=/opt/pipx PIPX_BIN_DIR=/usr/local/bin pipx install --python /usr/bin/python3 ."
)


def _paths() -> Iterator[Path]:
    package = Path(governor.__file__).parent
    libraries = Path(sysconfig.get_path("purelib"))
    starts = [Path(sys.executable), Path(sysconfig.get_path("stdlib")), package, libraries]
    for start in starts + list(Path(sys.prefix).glob("pyvenv.cfg")):
        for path in (start, start.resolve()):
            yield from (*reversed(path.parents), path)
    for top in {package, libraries}:
        for directory, directories, names in os.walk(top):
            yield from (Path(directory, name) for name in directories + names)


def _flaw(path: Path) -> str | None:
    status = path.stat()
    mode, is_directory = status.st_mode, stat.S_ISDIR(status.st_mode)
    # In a sticky directory such as /tmp, nobody can replace what root has put there.
    is_shared = mode & stat.S_IWOTH or (mode & stat.S_IWGRP and status.st_gid != 0)
    if status.st_uid != 0 or (is_shared and not (is_directory and mode & stat.S_ISVTX)):
        return "can write to {}, and so could run code as root"
    if not mode & (stat.S_IXOTH if is_directory else stat.S_IROTH):
        return "cannot read {}, so their shims and commands would fail"
    return None


def check() -> None:
    for path in _paths():
        if path.exists() and (flaw := _flaw(path)):
            raise Problem(f"other users {flaw.format(path)}; {REMEDY}")


def is_public(program: Path) -> bool:
    return all(path.stat().st_mode & stat.S_IXOTH for path in (program, *program.parents))
