"""Reading values as people type them, in flags and in the config.

Each reader takes what was written, and returns the value or raises ValueError with the remedy.
"""

import math
import re
import shlex
from collections.abc import Callable, Iterable
from typing import NamedTuple

from governor.shim import units

NUMBER = r"(\d+\.?\d*|\.\d+)"
MIN_INTERVAL_S = 0.01
LEAST_MEMORY_LIMIT = 2**24  # bytes; less is a slip, such as a missing unit


class Amount(NamedTuple):
    """An amount of memory: a number of bytes, or a fraction of the machine's."""

    size: int = 0
    fraction: float = 0.0

    def of(self, total: int) -> int:
        return self.size + int(self.fraction * total)


def nearest(word: str, known: Iterable[str]) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word.lower(), list(known), 1, 0.55)), None)


# Numbers


def number(low: float, high: float) -> Callable[[object], float]:
    def read(value: object) -> float:
        try:
            result = float(str(value))
        except ValueError:
            shown = str(value).lower() if isinstance(value, bool) else repr(value)
            raise ValueError(f"{shown} is not a number") from None
        if result < low or math.isnan(result):
            raise ValueError(f"it should be greater than or equal to {low}, not {value!r}")
        if result > high:
            raise ValueError(f"it should be less than or equal to {high}, not {value!r}")
        return result

    return read


def integer(low: int, high: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        result = number(low, high)(value)
        if not result.is_integer():
            raise ValueError(f"it should be a whole number, not {value!r}")
        return int(result)

    return read


def load(value: object) -> float:
    if not re.fullmatch(NUMBER, str(value).strip()):
        raise ValueError(f"{value!r} is not a load; give a number of 0 or more, such as 4 or 1.5")
    return min(float(str(value)), 1e9)


def time(value: object) -> float:
    return units.seconds(f"{value:f}" if isinstance(value, float) else str(value))


def time_or_never(value: object) -> float:
    is_never = value is False or str(value).strip().lower() in ("never", "off")
    return math.inf if is_never else time(value)


def interval(value: object) -> float:
    if (seconds := time(value)) < MIN_INTERVAL_S:
        raise ValueError(f"{value!r} is too short; give at least {MIN_INTERVAL_S} seconds")
    return seconds


def size(value: object) -> int:
    return units.size(str(value))


def cpus(value: object) -> float:
    return units.cpus(str(value))


def _amount(value: object) -> Amount:
    if found := re.fullmatch(NUMBER + r"\s*%", str(value).strip()):
        return Amount(fraction=float(found[1]) / 100)
    return Amount(size=size(value))


def reserve(value: object) -> Amount:
    if (amount := _amount(value)).fraction >= 1:
        raise ValueError(f"{value!r} leaves no memory for jobs; give less than 100%")
    return amount


def memory_limit(value: object) -> Amount:
    if (amount := _amount(value)).size < LEAST_MEMORY_LIMIT and not amount.fraction:
        raise ValueError(f'{value!r} leaves no memory for jobs; give a size such as "8G", or "80%"')
    return amount


# Words


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "t", "yes", "y", "on", "1", "1.0"):
        return True
    if word in ("false", "f", "no", "n", "off", "0", "0.0"):
        return False
    raise ValueError(f"it should be true or false, not {value!r}")


def one_of(*choices: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        word = str(value).strip().lower()
        if word in choices:
            return word
        guess = nearest(word, choices)
        remedy = f'did you mean "{guess}"?' if guess else f"choose from {', '.join(choices)}"
        raise ValueError(f"{value!r} is not known; {remedy}")

    return read


def line(value: object) -> str:
    if type(value) not in (str, int, float):
        raise ValueError(f"it should be one value in quotes, not {value!r}")
    word = str(value)
    if not word.strip() or not word.isprintable():
        raise ValueError(f"{word!r} is empty or has a control character; write it on one line")
    return word.strip()


def path(value: object) -> str:
    if not (word := line(value)).startswith("/"):
        raise ValueError(f"{value!r} is not an absolute path; begin it with /")
    return word


# Lists. Each may also be written as one string.


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def names(value: object) -> tuple[str, ...]:
    if not all(type(item) in (str, int) for item in _items(value)):
        raise ValueError(f'{value!r} is not a name or a list of names, such as ["cc1", "ld"]')
    return tuple(name for item in _items(value) for name in re.split(r"[,;\s]+", str(item)) if name)


def programs(value: object) -> tuple[str, ...]:
    for name in names(value):
        if "/" in name:
            alone = name.rpartition("/")[2]
            raise ValueError(f'{name!r} is a path; give the name alone, "{alone}"')
    return names(value)


def not_empty(value: object) -> object:
    if not value:
        raise ValueError("it is empty; name something, or leave the key out to match everything")
    return value


def paths(value: object) -> tuple[str, ...]:
    items = re.split(r"[,;:]\s*(?=/)", value) if isinstance(value, str) else _items(value)
    return tuple(map(path, items))


def srun_options(value: object) -> tuple[str, ...]:
    """Split as a shell would, so that `"--time 10"` is two words also inside a list."""
    words = [word for item in _items(value) for word in shlex.split(str(item))]
    if words and not words[0].startswith("-"):
        raise ValueError(f'{words[0]!r} is not an option of srun; write one as "--time=10"')
    return tuple(map(line, words))
