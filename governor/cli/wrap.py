import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from governor.config import paths
from governor.core import text

Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="Programs on PATH.")]
Directory = Annotated[Path | None, typer.Option("--dir", metavar="DIR", help="The shim directory.")]


def _login_directory(directory: Path) -> Path | None:
    """Return where logins find this directory's shims, if `governor install` has set that up."""
    logins = paths.login_directory(directory)
    is_installed = directory in (paths.SYSTEM_SHIMS, paths.user_shims()) and logins.is_dir()
    return logins if is_installed else None


def wrap(names: Names, directory: Directory = None) -> None:
    """Govern every call of a program, through a shim on PATH.

    \b
    Example:
      governor wrap ffmpeg xz
    """
    from governor.cli.setup import shims

    directory = Path(os.path.abspath(directory or paths.default_shims()))
    shims.wrap([shims.find(name) for name in names], directory, pinned=False)
    on_path = shims.path_directories()
    if logins := _login_directory(directory):
        shims.link(names, logins)
    if directory not in on_path and logins not in on_path:
        print(
            text.printable(f'to use the shims: export PATH={shlex.quote(str(directory))}:"$PATH"')
        )


def unwrap(names: Names, directory: Directory = None) -> None:
    """Remove shims.

    \b
    Example:
      governor unwrap ffmpeg
    """
    from governor.cli.setup import shims

    directory = Path(os.path.abspath(directory or paths.default_shims()))
    shims.unwrap(names, directory)
    if logins := _login_directory(directory):
        for name in names:
            (logins / name).unlink(missing_ok=True)
