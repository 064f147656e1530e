"""Users' text, made safe to show."""

import shlex
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Any

MAX_PATH = 400  # characters that are kept of a directory, from its end


def printable(text: str) -> str:
    """Escape control characters, so that they cannot drive a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def command(argv: Iterable[str]) -> str:
    return printable(shlex.join(argv))


def shortened(argv: list[str], characters: int) -> list[str]:
    """Cut the arguments, taken together, to about this length."""
    whole = "\0".join(argv[1:])
    return argv if len(whole) <= characters else [argv[0], *f"{whole[:characters]}...".split("\0")]


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # a real-time signal
        return f"signal {number}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes = int(seconds // 60)
    return (
        f"{minutes}m{int(seconds % 60):02}s"
        if minutes < 60
        else f"{minutes // 60}h{minutes % 60:02}m"
    )


def age(seconds: float) -> str:
    """Return a time in its largest unit."""
    units = (("d", 86400), ("h", 3600), ("m", 60))
    return next(
        (f"{seconds // n:.0f}{unit}" for unit, n in units if seconds >= n),
        f"{max(seconds, 0):.0f}s",
    )


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{max(count, 0) / 2**20:.0f} MiB"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def cpus(number: float) -> str:
    return f"{number:g} CPU{'' if number == 1 else 's'}"


def leftovers(held: float) -> str:
    return f"`governor rm --leftovers` would free {size(held)} that leftovers hold"


def batch_ids(numbers: Iterable[int]) -> str:
    """List batch jobs in short, as in `b1-b3, b7`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ", ".join("-".join(f"b{number}" for number in run) for run in runs)


def backlog(entry: Mapping[str, Any]) -> str:
    """Describe a user's batch jobs that have yet to reach the daemon."""
    held = ", held by an admin" if entry["held"] else ""
    return printable(f"{entry['user']} has {count(entry['jobs'], 'more batch job')}{held}")


def values(named: dict[str, str]) -> str:
    """Write a batch job's values, as in `lr=0.1 seed=3`."""
    return " ".join(f"{name}={command([value])}" for name, value in named.items())


def budget(limits: Mapping[str, Any]) -> str:
    return ", ".join(BUDGET_PARTS[key](amount) for key, amount in limits.items())


BUDGET_PARTS: dict[str, Callable[[Any], str]] = {
    "memory": size,
    "cpus": cpus,
    "gpus": lambda number: count(number, "GPU"),
    "time_limit": lambda seconds: f"{duration(seconds)} of running",
}
