"""Reading times and sizes as people type them. Built-in modules only."""

AUTO = -1  # in place of a size of GPU memory: what earlier runs have needed
LETTERS = "abcdefghijklmnopqrstuvwxyz"
TIME_UNITS = (
    (("ms",), 0.001),
    (("s", "sec", "secs", "second", "seconds"), 1),
    (("m", "min", "mins", "minute", "minutes"), 60),
    (("h", "hr", "hrs", "hour", "hours"), 3600),
    (("d", "day", "days"), 86400),
)


def _split(text: str) -> tuple[str, str]:
    """Return the number, or nothing if there is none, and the unit."""
    text = text.strip().lower()
    number = text.rstrip(LETTERS)
    is_number = number.strip().replace(".", "", 1).isdecimal()
    return number.strip() if is_number else "", text[len(number) :]


def seconds(text: str) -> float:
    """Read a time such as `1.5`, `90s`, `15 min`, `4 H` or `1h30m`."""
    rest, total = text.strip().lower(), 0.0
    if not any(letter in rest for letter in LETTERS):
        rest += "s"
    for names, length in TIME_UNITS:  # from the right, so each unit is larger than the last
        before = rest.rstrip(LETTERS).rstrip().rstrip("0123456789.")
        number, unit = _split(rest[len(before) :])
        if unit in names and number:
            rest, total = before.rstrip(), total + float(number) * length
    if not rest:
        return min(total, 1e9)  # the kernel's timers overflow far above this
    raise ValueError(f"{text!r} is not a time; give seconds, or a time such as 90s, 15m or 1h30m")


def size(text: str) -> int:
    """Read a size in bytes. Every unit is a power of 1024, as for `free` and systemd."""
    number, unit = _split(text)
    if number and unit in ("", "b", "byte", "bytes"):
        power = 0
    elif number and unit[0] in "kmgt" and unit[1:] in ("", "b", "i", "ib"):
        power = "kmgt".index(unit[0]) + 1
    else:
        raise ValueError(f'{text!r} is not a size; give one such as "512M" or "2 GiB"')
    if not unit and 0 < float(number) < 2**20:
        raise ValueError(f'{text!r} has no unit; write "{number}M" or "{number}G"')
    return int(min(float(number) * 1024**power, 2**62))


def cpus(text: str) -> float:
    number, unit = _split(text)
    if unit or not number or float(number) < 0.01:
        raise ValueError(f"{text!r} is not a number of CPUs; give one such as 4 or 0.5")
    return min(float(number), 1e6)


def gpus(text: str) -> int:
    if not (text := text.strip()).isdecimal() or len(text) > 6:
        advice = "give one such as 2, or use --gpu-memory for part of one"
        raise ValueError(f"{text!r} is not a number of GPUs; {advice}")
    return int(text)


def gpu_memory(text: str) -> int:
    return AUTO if text.strip().lower() == "auto" else size(text)


def check_memory(need: float | None, limit: float | None) -> None:
    if need and limit and need > limit:
        raise ValueError("--memory is more than --max-memory; lower the first or raise the second")
