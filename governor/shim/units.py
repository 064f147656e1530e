"""Reading times as people type them. Built-in modules only."""


def seconds(text: str) -> float:
    """Read a time such as `1.5`, `90s`, `15 min` or `4 H`."""
    number = text.strip().lower().rstrip("abcdefghijklmnopqrstuvwxyz")
    unit = text.strip().lower()[len(number) :]
    for names, length in (
        (("", "s", "sec", "secs", "second", "seconds"), 1),
        (("ms",), 0.001),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hr", "hrs", "hour", "hours"), 3600),
        (("d", "day", "days"), 86400),
    ):
        if unit in names and number.strip().replace(".", "", 1).isdecimal():
            return min(float(number) * length, 1e9)  # the kernel's timers overflow far above this
    raise ValueError(f"{text!r} is not a time; give seconds, or a time such as 90s, 15m or 4h")
