"""Making a command for each value of `submit --array`."""

import re
import shlex
from collections.abc import Iterator
from itertools import islice, pairwise

from governor.batch.job_file import MAX_BYTES, MAX_LINES
from governor.core.errors import Problem

PLACEHOLDER = b"{}"
SHELLS = (b"sh", b"bash", b"dash", b"zsh", b"ksh", b"fish")


def _expand(part: str) -> Iterator[str]:
    if not (found := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})(?::([0-9]{1,18}))?", part)):
        yield part
        return
    first, last, step = int(found[1]), int(found[2]), int(found[3] or 1)
    if first > last or not step:
        raise Problem(f"--array: {part!r} has no numbers in it; write one such as 1-100", status=2)
    width = len(found[1]) if found[1].startswith("0") else 0
    yield from (str(number).zfill(width) for number in range(first, last + 1, step))


def values(given: str) -> list[str]:
    """Read a list such as `1-100`, `001-100:10` or `small,large,7-9`."""
    parts = [part.strip() for part in given.split(",")]
    if not all(part and part.isprintable() for part in parts):
        raise Problem("--array: give numbers or words, such as 1-100 or a,b,c", status=2)
    found = list(islice((value for part in parts for value in _expand(part)), MAX_LINES + 1))
    if len(found) > MAX_LINES:
        raise Problem(f"--array: give at most {MAX_LINES:,} values", status=2)
    return found


def _has_placeholder_in_script(argv: list[bytes]) -> bool:
    shells = (n for n, word in enumerate(argv) if word.rpartition(b"/")[2] in SHELLS)
    rest = argv[next(shells, len(argv)) :]
    return any(
        re.fullmatch(rb"-[a-z]*c[a-z]*", option) and PLACEHOLDER in script
        for option, script in pairwise(rest)
    )


def commands(argv: list[bytes], items: list[str]) -> list[list[bytes]]:
    if _has_placeholder_in_script(argv):
        for item in (item for item in items if shlex.quote(item) != item):
            raise Problem(
                f'--array: a shell would read {item!r} as code; write "$GOVERNOR_INDEX" for {{}}',
                status=2,
            )
    if sum(map(len, argv)) * len(items) > MAX_BYTES:
        raise Problem(f"--array: the commands come to more than {MAX_BYTES >> 20} MiB", status=2)
    return [[word.replace(PLACEHOLDER, item.encode()) for word in argv] for item in items]
