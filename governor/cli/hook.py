import json
import os
import shlex
import sys
from typing import Annotated, Literal, NamedTuple

import typer

from governor.core.errors import Problem

TIMEOUT_S = 5


class Format(NamedTuple):
    file: str
    events: tuple[str, ...]
    tool: str
    timeout: int


FORMATS = {
    "claude": Format(
        "~/.claude/settings.json", ("PostToolUse", "PostToolUseFailure"), "Bash", TIMEOUT_S
    ),
    "codex": Format("~/.codex/hooks.json", ("PostToolUse",), "Bash", TIMEOUT_S),
    "gemini": Format(
        "~/.gemini/settings.json", ("AfterTool",), "run_shell_command", TIMEOUT_S * 1000
    ),
}


def hook(
    settings: Annotated[
        Literal["claude", "codex", "gemini"] | None,
        typer.Option(help="Print what to add to this agent's settings."),
    ] = None,
) -> None:
    """Tell a coding agent what governor did to its last tool call.

    The agent runs this after each call, with the event on stdin. It prints nothing unless the call
    waited, was frozen or was ended.

    \b
    Example:
      governor hook --settings claude
    """
    if settings is None:  # with an event to read, `__main__` has got there first
        raise Problem(
            "`hook` reads an agent's event from stdin; see `governor hook --settings claude`"
        )
    # An agent may run its hooks with another PATH.
    command = shlex.join([os.path.abspath(sys.argv[0]), "hook"])
    chosen = FORMATS[settings]
    handler = {"type": "command", "command": command, "timeout": chosen.timeout}
    events = {event: [{"matcher": chosen.tool, "hooks": [handler]}] for event in chosen.events}
    print(json.dumps({"hooks": events}, indent=2))
    if sys.stdout.isatty():
        print(f"Add this to {chosen.file}.", file=sys.stderr)
