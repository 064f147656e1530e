import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from governor import folders, text

Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="Programs on PATH.")]
Folder = Annotated[Path | None, typer.Option("--dir", metavar="DIR", help="The shim folder.")]


def wrap(names: Names, folder: Folder = None) -> None:
    """Make shims named after programs, in a folder for the front of PATH."""
    from governor import shims

    folder = Path(os.path.abspath(folder or folders.default_shims()))
    shims.wrap([shims.find(name) for name in names], folder, pinned=False)
    if folder not in shims.path_folders():
        print(text.printable(f'to use the shims: export PATH={shlex.quote(str(folder))}:"$PATH"'))


def unwrap(names: Names, folder: Folder = None) -> None:
    """Remove shims."""
    from governor import shims

    shims.unwrap(names, folder or folders.default_shims())
