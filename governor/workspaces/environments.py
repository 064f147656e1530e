"""Processes' environments as they were at the start. Redis and others soon write over theirs."""

from cachetools import TTLCache

from governor.linux import proc

KEPT_S = 2.0  # by then the census has met the process
MAX_KEPT = 2**23  # bytes

# By image, which a program shares with its forks. So one that detaches is found too.
_noted: TTLCache[int, bytes] = TTLCache(MAX_KEPT, KEPT_S, getsizeof=len)


def is_wiped(variables: list[bytes]) -> bool:
    return not any(b"=" in each for each in variables)


def note(pid: int) -> None:
    if (process := proc.find(pid)) and process.image and process.image not in _noted:
        variables = proc.environment(pid)
        # It may have made another exec meanwhile, as `env LOAD=off` does.
        if not is_wiped(variables) and (again := proc.find(pid)) and again.image == process.image:
            _noted[process.image] = b"\0".join(variables)


def of(pid: int) -> list[bytes]:
    """A process that has written over its environment has left empty variables in it."""
    variables = proc.environment(pid)
    is_whole = not is_wiped(variables) and all(variables[:-1])
    if not is_whole and (process := proc.find(pid)) and (noted := _noted.get(process.image)):
        return noted.split(b"\0")
    return variables
