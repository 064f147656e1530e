import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from governor.config import paths
from governor.core import text

Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="Programs on PATH.")]
Directory = Annotated[Path | None, typer.Option("--dir", metavar="DIR", help="The shim directory.")]


def wrap(names: Names, directory: Directory = None) -> None:
    """Make shims named after programs, in a directory for the front of PATH."""
    from governor.cli import shims

    directory = Path(os.path.abspath(directory or paths.default_shims()))
    shims.wrap([shims.find(name) for name in names], directory, pinned=False)
    if directory not in shims.path_directories():
        print(
            text.printable(f'to use the shims: export PATH={shlex.quote(str(directory))}:"$PATH"')
        )


def unwrap(names: Names, directory: Directory = None) -> None:
    """Remove shims."""
    from governor.cli import shims

    shims.unwrap(names, directory or paths.default_shims())
