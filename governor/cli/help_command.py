"""`governor help`, the grouped list of commands, and hints for other tools' command names."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from governor.core.errors import Problem

GROUPS = {
    "Govern your own work": ("shell", "run", "wrap", "unwrap", "protect", "hook"),
    "Queue batch jobs": ("submit", "show", "log", "wait", "retry", "clean"),
    "See and remove jobs": ("ps", "queue", "top", "status", "explain", "history", "usage", "rm"),
    "Set up and administer": ("doctor", "completion", "install", "uninstall", "daemon", "ctl"),
}
MEANT = {
    "list": "queue",
    "ls": "queue",
    "jobs": "queue",
    "kill": "rm",
    "cancel": "rm",
    "add": "submit",
    "logs": "log",
    "why": "explain",
    **{name: f"ctl {name}" for name in ("freeze", "thaw", "move", "set", "reload", "stop")},
}


class Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(n.ljust(width), self.commands[n].get_short_help_str(100)) for n in names]
                )

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        if args[0] in MEANT and not ctx.resilient_parsing:
            raise Problem(f"there is no `{args[0]}`; use `governor {MEANT[args[0]]}`", status=2)
        return super().resolve_command(ctx, args)


def show_help(
    context: typer.Context,
    words: Annotated[list[str] | None, typer.Argument(metavar="[COMMAND]...")] = None,
) -> None:
    """Show the help for a command, or list them all.

    \b
    Example:
      governor help ctl move
    """
    root = context.find_root().command
    root.main([*(words or []), "--help"], prog_name="governor", standalone_mode=False)
