from pathlib import Path
from typing import Annotated

import typer

Root = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Work on the files under DIR, and leave systemd alone."),
]
ForUser = Annotated[bool, typer.Option("--user", help="For you alone. This needs no root.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done.")]


def install(
    context: typer.Context, root: Root = None, user: ForUser = False, dry_run: DryRun = False
) -> None:
    """Govern every terminal from now on: yours with --user, or everybody's.

    It installs a service, a config file, manual pages and shell completion, and adds a line to
    the login profile.

    \b
    Examples:
      governor install --user
      governor install --user --dry-run
    """
    from governor.cli.setup import installer, manual

    installer.Installer(root, user, dry_run).install(manual.commands_page(context.find_root()))


def uninstall(
    root: Root = None,
    user: ForUser = False,
    dry_run: DryRun = False,
    purge: Annotated[
        bool, typer.Option("--purge", help="Remove the config too, even if it was edited.")
    ] = False,
) -> None:
    """Thaw every job, and remove what `install` set up.

    \b
    Example:
      governor uninstall --user
    """
    from governor.cli.setup import installer

    installer.Installer(root, user, dry_run).uninstall(purge)
