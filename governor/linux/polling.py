"""Looking again and again at what the kernel has no event for, at a bounded cost."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.002, 0.05
PAUSE_SHARE = 0.05  # of the wait so far, so that polling makes no wait much longer

T = TypeVar("T")


def pauses(seconds: float) -> Iterator[float]:
    began = time.monotonic()
    while (waited := time.monotonic() - began) < seconds:
        yield min(max(PAUSE_SHARE * waited, SHORTEST_PAUSE_S), LONGEST_PAUSE_S)


def until(look: Callable[[], T], seconds: float = math.inf, *errors: type[Exception]) -> T:
    """Return the first true result, or else the last. These errors count only at the last look."""
    for pause in pauses(seconds):
        with suppress(*errors):
            if result := look():
                return result
        time.sleep(pause)
    return look()


class Paced(Generic[T]):
    """Gives the last result of a slow reading, until another would take only a share of a CPU."""

    def __init__(self, read: Callable[[], T], share: float) -> None:
        self.read, self.share = read, share
        self.due = -math.inf

    def __call__(self) -> T:
        if time.monotonic() >= self.due:
            began = time.thread_time()
            self.result = self.read()
            self.due = time.monotonic() + (time.thread_time() - began) / self.share
        return self.result
