"""Manual pages, made from the commands' help and the commented config."""

from collections.abc import Iterator
from importlib.metadata import version
from importlib.resources import files
from typing import Any

ENDING = """\
.SH ENVIRONMENT
.TP
.B LOAD
\\fBoff\\fR goes straight to the program; \\fBquiet\\fR never prints "queued";
\\fBverbose\\fR always does, and under governor shell tells an agent's command of a long wait.
.TP
.B GOVERNOR_SPOOL
The spool. Unset: /run/governor if a daemon is live there, else the user's runtime directory.
.SH EXIT STATUS
A job's is the program's own; or 125 if it was removed, refused or timed out, 126 if the program
is not executable, and 127 if it was not found.
.SH SEE ALSO
.BR governor.toml (5)
"""


def commented_config() -> str:
    return files("governor.cli.setup").joinpath("config.toml").read_text()


def _roff(text: str) -> str:
    return "\\&" + text.replace("\\", "\\e").replace("-", "\\-")


def _heading(name: str, section: int, purpose: str) -> str:
    title = f'.TH {name.upper()} {section} "" "governor {version("governor")}"\n'
    return f"{title}.SH NAME\n{name} \\- {purpose}\n"


def _describe(command: Any, context: Any, path: str) -> Iterator[str]:
    for name, child in getattr(command, "commands", {}).items():
        if hasattr(child, "commands"):
            yield from _describe(child, context, f"{path} {name}")
            continue
        usage = " ".join([path, name, *child.collect_usage_pieces(context)])
        about, _, examples = child.help.partition("\b\n")
        yield f'.SS "{_roff(usage)}"\n{_roff(" ".join(about.split()))}\n.PP\n.nf\n'
        yield "".join(f"{_roff(line)}\n" for line in examples.splitlines()) + ".fi\n"
        for record in filter(None, (each.get_help_record(context) for each in child.params)):
            yield f".TP\n\\fB{_roff(record[0])}\\fR\n{_roff(record[1])}\n"


def commands_page(context: Any) -> str:
    """Return governor(1), given typer's context for the top-level command."""
    heading = _heading("governor", 1, "keep a machine responsive and within its memory")
    commands = "".join(_describe(context.command, context, "governor"))
    return (
        f"{heading}.SH DESCRIPTION\n{_roff(context.command.help)}\n.SH COMMANDS\n{commands}{ENDING}"
    )


def config_page() -> str:
    introduction, *blocks = commented_config().split("\n\n")
    page = _heading("governor.toml", 5, "settings of the load governor")
    page += ".SH FILES\n/etc/governor/config.toml, or for a user's own daemon\n"
    page += "~/.config/governor/config.toml.\n"
    page += "".join(_roff(line[2:]) + "\n" for line in introduction.splitlines()[1:]) + ".SH KEYS\n"
    for lines in (block.splitlines() for block in blocks):
        keys = "\n.TQ\n".join(f"\\fB{_roff(line[1:])}\\fR" for line in lines if line[1] != " ")
        page += f".TP\n{keys}\n" + "".join(
            _roff(line[2:]) + "\n" for line in lines if line[1] == " "
        )
    return page + ".SH SEE ALSO\n.BR governor (1)\n"
