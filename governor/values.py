"""Reading loads, times and sizes as people type them, in flags and in the config."""

import re

from governor import protocol
from governor.settings import Reserve

NUMBER = r"(\d+\.?\d*|\.\d+)"
SIZE = re.compile(NUMBER + r"\s*(?:([kmgt])(?:i?b|i)?|(b|bytes?))?", re.IGNORECASE)
MIN_INTERVAL_S = 0.01


def load(value: object) -> float:
    if not re.fullmatch(NUMBER, str(value).strip()):
        raise ValueError(f"{value!r} is not a load; give a number of 0 or more, such as 4 or 1.5")
    return min(float(str(value)), 1e9)


def time(value: object) -> float:
    return protocol.seconds(f"{value:f}" if isinstance(value, float) else str(value))


def interval(value: object) -> float:
    if (seconds := time(value)) < MIN_INTERVAL_S:
        raise ValueError(f"{value!r} is too short; give at least {MIN_INTERVAL_S} seconds")
    return seconds


def size(value: object) -> int:
    """Every unit is a power of 1024, as for `free` and systemd."""
    found = SIZE.fullmatch(str(value).strip())
    if not found:
        raise ValueError(f'{value!r} is not a size; give one such as "512M" or "2 GiB"')
    number, prefix, in_bytes = float(found[1]), found[2], found[3]
    if not prefix and not in_bytes and 0 < number < 2**20:
        raise ValueError(f'{value!r} has no unit; write "{found[1]}M" or "{found[1]}G"')
    return int(min(number * 1024 ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0), 2**62))


def reserve(value: object) -> Reserve:
    if found := re.fullmatch(NUMBER + r"\s*%", str(value).strip()):
        if float(found[1]) >= 100:
            raise ValueError(f"{value!r} leaves no memory for jobs; give less than 100%")
        return Reserve(fraction=float(found[1]) / 100)
    return Reserve(size=size(value))
