"""Following the size of some processes, and each one's part in its growth."""

from governor.core.trend import Trend
from governor.linux import proc
from governor.memory import job_memory
from governor.memory.job_memory import Gauge


class Meter:
    """A command keeps its meter, and so its trend, when it becomes a job and when it is let go."""

    def __init__(self, grew_unseen: bool) -> None:
        self.grew_unseen = grew_unseen  # so what it holds at its first reading is not growth
        self.gauge = Gauge()
        self.size = 0
        self.left_behind = 0  # the bytes of the idle commands inside it, which count as growth
        self.trend = Trend()
        self.parts: dict[int, Trend] = {}  # of each process, on the same clock

    def read(
        self,
        processes: list[proc.Process],
        seconds: float,
        room: float,
        charged: job_memory.Charged | None = None,
        is_all_charged: bool = False,
    ) -> int:
        """Take a reading, `seconds` after the last. `room` is how much more they may take.

        `charged` is the count of their cgroup, which lacks what they held before they moved there.
        """
        quick = job_memory.read_quickly(processes)
        if charged and is_all_charged:
            self.size, in_files = charged.size, charged.shared - job_memory.most_shared(quick)
        else:
            self.size = self.gauge.size(processes, quick, room)
            mapped = max(self.gauge.exact.shared, job_memory.most_shared(quick))
            in_files = max(charged.shared - mapped, 0) if charged else 0
            self.size += in_files
        if self.grew_unseen:
            self.trend, self.grew_unseen = Trend(self.size), False
            self.parts = {pid: Trend(each.made + each.shared) for (pid, _), each in quick.items()}
        parts, self.parts, clock = self.parts, {}, self.trend.clock
        for (pid, _), each in quick.items():
            part = self.parts[pid] = parts.get(pid) or Trend(0, clock)
            written = min(proc.written(pid), in_files) if in_files > job_memory.LEAST_DOUBT else 0
            part.note(each.made + each.shared + written, clock + seconds)
        self.pass_time(seconds)
        return self.size

    def pass_time(self, seconds: float) -> None:
        self.trend.note(self.size + self.left_behind, self.trend.clock + seconds)

    def gains(self, seconds: float) -> dict[int, int]:
        """Return what each process has taken in the last so many seconds."""
        clock = self.trend.clock
        return {pid: part.gain(seconds - (clock - part.clock)) for pid, part in self.parts.items()}
