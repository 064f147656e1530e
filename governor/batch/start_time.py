"""Reading the time of `submit --at`."""

import re
from contextlib import suppress
from datetime import datetime, timedelta

from governor.shim import units


def read(given: str, now: datetime) -> float:
    """Return seconds since the epoch for `+2h`, for the next `22:00`, or for a date and a time."""
    text = given.strip()
    with suppress(ValueError, OverflowError):
        if text.startswith("+"):
            return now.timestamp() + units.seconds(text[1:])
        if found := re.fullmatch(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?", text):
            hour, minute, second = (int(part or 0) for part in found.groups())
            today = now.replace(hour=hour, minute=minute, second=second, microsecond=0)
            return (today if today > now else today + timedelta(days=1)).timestamp()
        if (moment := datetime.fromisoformat(text).timestamp()) >= now.timestamp():
            return moment
    raise ValueError(f'{given!r} is not a time to come; give 22:00, +2h or "2030-01-31 06:00"')
