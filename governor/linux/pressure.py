"""The kernel's count of the time that processes have lost in waiting for memory or a disk."""

import re
from typing import NamedTuple

from governor.shim import files


class Stall(NamedTuple):
    share: float  # of about the last 10 s
    seconds: float  # so far


def read(path: str, kind: bytes) -> Stall | None:
    """The kind is `some` for the time in which any process waited, and `full` for all of them."""
    try:
        found = re.search(kind + rb" avg10=([\d.]+) .* total=(\d+)", files.read(path))
    except OSError:  # EOPNOTSUPP: PSI is built in, but was not turned on at boot
        return None
    return Stall(float(found[1]) / 100, int(found[2]) / 1e6) if found else None


def share(path: str, kind: bytes) -> float:
    return stall.share if (stall := read(path, kind)) else 0.0
