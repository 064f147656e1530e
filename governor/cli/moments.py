"""Reading a moment, as for `submit --at` and `explain --since`."""

import re
from contextlib import suppress
from datetime import datetime, timedelta

from governor.shim import units


def read(given: str, now: datetime | None = None, is_past: bool = False) -> float:
    """Return seconds since the epoch for `+2h` or `2h` ago, the nearest `22:00`, or a date."""
    text, sign, now = given.strip(), -1 if is_past else 1, now or datetime.now()
    with suppress(ValueError, OverflowError):
        if found := re.fullmatch(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?", text):
            hour, minute, second = (int(part or 0) for part in found.groups())
            today = now.replace(hour=hour, minute=minute, second=second, microsecond=0)
            return (today + timedelta(days=sign * ((today > now) == is_past))).timestamp()
        if "-" not in text if is_past else text.startswith("+"):
            return now.timestamp() + sign * units.seconds(text.removeprefix("+"))
        if (moment := datetime.fromisoformat(text).timestamp()) >= now.timestamp() or is_past:
            return moment
    remedy = "; give 2h, 22:00" if is_past else " to come; give 22:00, +2h"
    raise ValueError(f'{given!r} is not a time{remedy} or "2030-01-31 06:00"')
