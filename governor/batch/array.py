"""Reading the arrays of `submit`, and giving each job its values."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from governor.batch import job_file
from governor.batch.job_file import MAX_LINE, MAX_LINES
from governor.batch.store.job import UNNAMED, Values
from governor.core.errors import Problem

Array = tuple[bytes, list[bytes]]  # its name, which may be empty, and its values

NUMBER = r"-?(?:[0-9]{1,18}(?:\.[0-9]{1,18})?|\.[0-9]{1,18})(?:[eE][-+]?[0-9]{1,2}(?![0-9]))?"
RANGE = rf"({NUMBER})(?:-|\.\.\.?)({NUMBER})(?:(?::|\.\.)({NUMBER}))?"
MEANT_AS_RANGE = r"\{.*\.\..*\}|[a-zA-Z]\.\.[a-zA-Z]|[-0-9. ]*[0-9] *(?:\.\.| -|- ).*"
# These could be words, but hardly the only one of a list.
MEANT_AS_LIST = (
    rf"{NUMBER}(?:[:\s\u2013]+{NUMBER})+|{RANGE}:|\[.*,.*\]"
    r"|(?P<stem>[^\W\d]+)\d+(?:-|\.\.)(?P=stem)\d+"
)
NAMED = r"(?s)\s*([A-Za-z_][\w-]*)\s*=([^=]*)"  # `a=1,a=2` is two words


def _refusal(cause: str) -> Problem:
    return Problem(f"--array: {cause}", status=2)


def _numbers(part: str, first: str, last: str, step: str | None) -> Iterator[str]:
    if (first + last + (step or "")).replace("-", "").isdecimal():
        width = len(first) if first.startswith("0") else 0
        numbers = range(int(first), int(last) + 1, int(step or 1) or -1)
        return (str(n).zfill(width) for n in (numbers if numbers.step > 0 else ()))
    if step is None:
        raise _refusal(f"{part!r} needs a step; write a range such as 0.1-0.5:0.1")

    from decimal import Decimal  # with floats, 0.1 + 0.2 would not be 0.3

    start, stop, stride = map(Decimal, (first, last, step))
    count = math.floor((stop - start) / stride) + 1 if stride > 0 else 0
    return (f"{start + n * stride:f}" for n in range(count))


def _expand(part: str) -> Iterator[str]:
    if found := re.fullmatch(RANGE, part):
        numbers = _numbers(part, found[1], found[2], found[3])
        if (first := next(numbers, None)) is None:
            raise _refusal(f"{part!r} has no numbers in it; write one such as 1-100")
        return itertools.chain([first], numbers)
    if re.fullmatch(MEANT_AS_RANGE, part):
        raise _refusal(f"{part!r} is not a range; write 1-100, 0-1:0.25 or a,b,c")
    return iter([part])


def values(given: str) -> list[str]:
    """Read a list such as `1-100`, `001-100:10`, `0.1-0.5:0.1` or `small,large,7-9`."""
    parts = [part.strip() for part in given.split(",")]
    if not all(part and part.isprintable() for part in parts):
        raise _refusal("give numbers or words, such as 1-100 or a,b,c")
    if re.fullmatch(MEANT_AS_LIST, given.strip()):
        raise _refusal(f"{given!r} is not a list; write 1-100, 0-1:0.25 or a,b,c")
    found = list(itertools.islice((v for part in parts for v in _expand(part)), MAX_LINES + 1))
    if len(found) > MAX_LINES:
        raise _refusal(f"give at most {MAX_LINES:,} values")
    return found


def from_option(given: str) -> Array:
    name, listed = found.groups() if (found := re.fullmatch(NAMED, given)) else ("", given)
    if name and not (name.isascii() and name.isidentifier()):
        raise _refusal(f"{name!r} cannot be a name; use letters, digits and _")
    return name.encode(), [os.fsencode(each) for each in values(listed)]


def from_file(file: BinaryIO, name: str) -> Array:
    """Read a value from each line, or from between NULs if there are any."""
    content = job_file.content_of(file, name)
    if b"\0" in content:
        parts = (found[0] for found in re.finditer(rb"[^\0]+", content) if found[0] != b"\n")
    else:
        lines = (line for _, line in job_file.lines(content, name))
        # Spaces around a line are a slip, unless they are in a file's name.
        parts = (x if x == x.strip() or os.path.lexists(x) else x.strip() for x in lines)
    listed = list(itertools.islice(parts, MAX_LINES + 1))
    if len(listed) > MAX_LINES or max(map(len, listed), default=0) > MAX_LINE // 2:
        raise Problem(f"{name} has over {MAX_LINES:,} values, or one of 64 KiB; split it")
    if not listed:
        raise Problem(f"{name} has no values, so nothing was queued")
    return b"", listed


def combinations(arrays: Sequence[Array]) -> list[Values]:
    """Return each job's values. The last array changes fastest."""
    names = [name or UNNAMED for name, _ in arrays]
    for name in (name for name in names if names.count(name) > 1):
        if name == UNNAMED:
            raise _refusal("only one array can be `{}`; name the others, as in seed=1-3")
        raise _refusal(f"{name.decode()} is given twice; put its values in one list")
    if (count := math.prod(len(each) for _, each in arrays)) > MAX_LINES:
        raise _refusal(f"that is {count:,} jobs; give at most {MAX_LINES:,}")
    choices = ([(name, value) for value in each] for name, each in arrays)
    return list(map(dict, itertools.product(*choices)))
