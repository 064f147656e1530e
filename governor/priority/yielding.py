"""When jobs give way to other work, and when they compete with it as equals.

Lowered work gets almost nothing beside a busy loop, and its timeouts keep running. So jobs give up
half of the CPUs for good, but more than that only for a moment.
"""

import math

# Starvation is over after about 2 s: this, plus the time to see it and to raise the jobs.
YIELD_S = 1.6
CALM_S = 1.0  # for which the other work must have gone, before jobs give way again


class Yielding:
    def __init__(self, cpus: float) -> None:
        self.half = cpus / 2
        self.ceiling: float | None = None  # while jobs compete: other work must fall to this
        self.crowded_since = self.calm_since = math.inf

    @property
    def yields(self) -> bool:
        return self.ceiling is None

    def is_crowded(self, other_work: float) -> bool:
        return other_work > self.half

    def observe(self, other_work: float, starved_since: float, now: float) -> None:
        """Take the CPUs that normal work wants, and since when a lowered job has had none."""
        crowded = self.is_crowded(other_work)
        self.crowded_since = min(self.crowded_since, now) if crowded else math.inf
        if self.ceiling is None:
            # With no other work, it is the jobs that crowd each other.
            if other_work >= 1 and now - min(self.crowded_since, starved_since) >= YIELD_S:
                self.ceiling, self.calm_since = min(self.half, other_work - 0.5), math.inf
        elif other_work > self.ceiling:
            self.calm_since = math.inf
        else:
            self.calm_since = min(self.calm_since, now)
            if now - self.calm_since >= CALM_S:
                self.ceiling = None
