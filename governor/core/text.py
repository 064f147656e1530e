"""Users' text, made safe to show."""

import shlex
from collections.abc import Iterable


def printable(text: str) -> str:
    """Escape control characters, so that they cannot drive a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def command(argv: Iterable[str]) -> str:
    return printable(shlex.join(argv))


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes = int(seconds // 60)
    return (
        f"{minutes}m{int(seconds % 60):02}s"
        if minutes < 60
        else f"{minutes // 60}h{minutes % 60:02}m"
    )


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{max(count, 0) / 2**20:.0f} MiB"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
