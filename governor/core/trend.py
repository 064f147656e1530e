"""How a size has grown, and how much of that growth is still going on."""

import math
from bisect import bisect_right
from typing import NamedTuple

STEP = 2**20  # bytes; a smaller change of size is noise
RATE_FADES_S = 0.03
MAX_RATE = 4 * 2**30  # bytes a second; a faster rise is a correction of an earlier reading
SHORTEST_SPAN_S = 0.25
PAUSE_SHARE = 0.02  # of a size; a leak that comes in steps may have gained nothing lately
MAX_POINTS = 256


class Growth(NamedTuple):
    size: int  # bytes
    seconds: float  # in which it took those


class Trend:
    """Its clock is the caller's, who leaves out the time in which nothing could grow."""

    __slots__ = ("clock", "has_risen", "rate", "sizes", "times")

    def __init__(self, size: int = 0, clock: float = 0.0) -> None:
        # Since each time the size has been at least that much, so both lists rise.
        self.times, self.sizes = [clock], [size]
        self.clock = clock
        self.rate = 0.0  # bytes a second, over the last few readings
        self.has_risen = False  # at the last reading

    @property
    def size(self) -> int:
        return self.sizes[-1]

    def note(self, size: int, clock: float) -> None:
        elapsed, self.clock = clock - self.clock, clock
        step = size - self.size
        self.has_risen = step >= STEP
        self.rate *= math.exp(-elapsed / RATE_FADES_S)
        if self.has_risen:
            self.rate = min(max(self.rate, step / max(elapsed, 0.001)), MAX_RATE)
            self.times.append(clock)
            self.sizes.append(size)
        elif step <= -STEP:
            first_above = bisect_right(self.sizes, size)
            del self.times[first_above + 1 :], self.sizes[first_above + 1 :]
            self.sizes[first_above] = size
        if len(self.times) > MAX_POINTS:
            self._thin_out()

    def _thin_out(self) -> None:
        """Keep fewer points the older they are, since a longer span needs less detail."""
        kept = [len(self.times) - 1]
        for point in range(kept[0] - 1, 0, -1):
            if self.times[kept[-1]] - self.times[point] >= (self.clock - self.times[point]) / 8:
                kept.append(point)
        kept = [0, *reversed(kept)]
        self.times, self.sizes = [self.times[n] for n in kept], [self.sizes[n] for n in kept]

    def gain(self, seconds: float) -> int:
        """Return what it has taken in the last so many seconds, and still holds."""
        before = max(bisect_right(self.times, self.clock - seconds) - 1, 0)
        return self.size - self.sizes[before]

    def present_growth(self) -> Growth:
        """Return what it has taken at about its present pace.

        For a leak, fast or slow, that is all of it. For a database that has loaded its data and now
        creeps, it is only the creep. So look back twice as far each time, until the earlier half of
        a span holds far more of its gain than the later.
        """
        found = Growth(self.gain(span := SHORTEST_SPAN_S), span)
        later = found.size
        while span <= self.clock - self.times[0]:
            span *= 2
            whole = self.gain(span)
            if later + self._slack() < whole / 4:
                break
            if later >= whole / 4 and whole > found.size:
                found = Growth(whole, span)
            later = whole
        return found

    def keeps_its_pace(self) -> bool:
        """Whether the time since its last rise is no more than a pause, at its present pace."""
        size, seconds = self.present_growth()
        return size / seconds * (self.clock - self.times[-1]) <= self._slack()

    def _slack(self) -> float:
        return max(PAUSE_SHARE * self.size, STEP)
