"""Measuring running jobs, at a cost that does not grow with those that sleep."""

import asyncio
import copy
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from governor.core.job import Job, State
from governor.core.trend import SHORTEST_SPAN_S, Trend
from governor.jobs import job_cgroups
from governor.jobs.job_processes import JobProcesses
from governor.jobs.placement import Cgroups, Placements
from governor.linux import proc, sockets, tty
from governor.memory import job_memory
from governor.memory.job_memory import Gauge
from governor.memory.oom_kills import OomKills
from governor.policy.activity import STARVED_BELOW
from governor.policy.model import Usage

SLEEPERS_PER_SAMPLE = 16  # sleeping jobs take turns, so that many of them cost no more than these
ASLEEP_AFTER_S = 0.6  # long enough for the policy to see that it has stopped growing
# Reading a thread's state takes 15 microseconds, so a job with many has them read less often.
THREAD_PAUSE_S = 0.001  # for each thread of a busy job
IDLE_THREAD_PAUSE_S = 0.02
BUSY_ABOVE = 0.25  # CPUs
LISTENING_KEPT_S = 5.0
OUTSIDE_SHARE = 0.02  # of a CPU, for reading the governed processes that are in no job
LEAST_UNSTALLED = 0.05  # of the time; a trend's clock never quite stops while its job runs
STARVED_S = 0.05  # CPU time is counted in ticks, so a shorter span cannot show that a job got none


@dataclass
class Meter:
    """What is kept of one job between readings."""

    cgroups: Cgroups
    read_at: float
    stirred_at: float  # when it was last seen to run or change
    usage: Usage = field(default_factory=Usage)
    pids: list[int] = field(default_factory=list)
    rss: int = 0  # of all of those
    states: str = ""  # of its threads
    states_at: float = -math.inf
    listens_at: float = -math.inf
    gauge: Gauge = field(default_factory=Gauge)
    trend: Trend = field(default_factory=Trend)
    parts: dict[int, Trend] = field(default_factory=dict)  # of each process, on the same clock
    ran: float = 0.0  # seconds, at the last reading
    clock: float = 0.0  # for the trends; it leaves out the time in which the job was held up
    grew_unseen: bool = False  # so what it holds at its first reading is not present growth


class JobUsage:
    def __init__(self, processes: JobProcesses, placements: Placements) -> None:
        self.processes = processes
        self.placements = placements
        self.oom_kills = OomKills()
        self.meters: dict[Job, Meter] = {}
        self.awake: set[Job] = set()
        self.asleep: OrderedDict[Job, None] = OrderedDict()
        self.total_cpu = 0.0  # seconds, of all jobs so far
        self.absent: list[Job] = []  # from their own cgroups, at the last reading
        self.governed: Callable[[], Iterable[proc.Process]] = tuple  # those in governed shells
        self.earlier_trend: Callable[[int], Trend | None] = lambda pid: None  # before it was a job
        self.room: Callable[[Job], float] = lambda job: math.inf  # how much more it may take
        self.outside_gauge = Gauge()
        self.outside = 0  # the bytes of governed processes that are in no job
        self.outside_due = -math.inf
        self.outside_of: set[int] = set()  # the pids that were in jobs then

    def set_running(self, job: Job, running: bool, now: float) -> None:
        self.awake.discard(job)
        self.asleep.pop(job, None)
        if running:
            self.awake.add(job)
            if job not in self.meters:
                self.meters[job] = self._new_meter(job, now)

    def _new_meter(self, job: Job, now: float) -> Meter:
        meter = Meter(self.placements.cgroups(job.pid, now), now, now)
        meter.ran = job.time_in(State.RUNNING, now)
        meter.grew_unseen = meter.ran > SHORTEST_SPAN_S and not job.out_of_room  # after a restart
        if earlier := self.earlier_trend(job.pid):
            meter.trend, meter.parts[job.pid] = copy.deepcopy(earlier), copy.deepcopy(earlier)
            meter.clock = earlier.clock
        return meter

    def forget(self, job: Job, now: float) -> bool:
        """Take the last figures of a job that has ended. Returns whether the OOM killer took it."""
        self.set_running(job, False, now)
        meter = self.meters.pop(job, None)
        was_killed = meter is not None and self.oom_kills.took(job, meter.cgroups.oom_counter, now)
        if job.cgroup:
            self._count_cpu(job, [])
        return was_killed

    def _outside(self) -> list[proc.Process]:
        self.outside_of = self._inside()
        return [each for each in self.governed() if each.pid not in self.outside_of]

    def _inside(self) -> set[int]:
        return {pid for meter in self.meters.values() for pid in meter.pids}

    def held(self, now: float) -> int:
        """Return the bytes of all jobs, and of those governed processes that are in none."""
        if now >= self.outside_due or self._inside() != self.outside_of:  # or one counts twice
            began, processes = time.thread_time(), self._outside()
            quick = job_memory.read_quickly(processes)
            self.outside = self.outside_gauge.size(processes, quick, math.inf)
            self.outside_due = now + (time.thread_time() - began) / OUTSIDE_SHARE
        return self.outside + sum(job.memory for job in self.meters if not job.in_use)

    async def read_exactly(self, jobs: Iterable[Job] | None) -> None:
        """Correct the sizes of these jobs or, given None, of all that `held` counts."""
        gauges = [] if jobs else [(self.outside_gauge, self._outside())]
        jobs = [job for job in jobs or self.meters if job in self.meters]
        gauges += [(self.meters[job].gauge, self.processes.glance(job)) for job in jobs]
        await asyncio.gather(*(asyncio.wrap_future(g.start_reading(each)) for g, each in gauges))
        self.outside_due = -math.inf
        for job in jobs:
            if meter := self.meters.get(job):
                meter.usage.memory = self._measure(job, meter, self.processes.glance(job))

    def read(self, now: float, stalled: float) -> dict[Job, Usage]:
        """Read every job that is awake, and the next few sleepers.

        `stalled` is the share of recent time that was lost to memory pressure.
        """
        self.absent = []
        self.oom_kills.check(now)
        jobs = [*self.awake, *islice(self.asleep, SLEEPERS_PER_SAMPLE)]
        with self.processes.one_look():
            return {job: self._read(job, now, max(1 - stalled, LEAST_UNSTALLED)) for job in jobs}

    def _read(self, job: Job, now: float, unstalled: float) -> Usage:
        meter, before = self.meters[job], job.cpu
        ran = job.time_in(State.RUNNING, now)
        meter.clock, meter.ran = meter.trend.clock + (ran - meter.ran) * unstalled, ran
        if job.cgroup:
            self._count_cpu(job, [])
        is_quiet = not (meter.usage.runnable or meter.usage.in_io or meter.gauge.is_unsure)
        if not (job.cgroup and job.cpu == before and is_quiet and meter.usage.memory):
            meter.usage = self._usage(job, meter, before, now)
        meter.trend.note(meter.usage.memory, meter.clock)
        meter.read_at = now
        self.set_running(job, False, now)
        if meter.usage.runnable or meter.usage.in_io or job.cpu != before:
            meter.stirred_at = now
        if now - meter.stirred_at < ASLEEP_AFTER_S or meter.gauge.is_unsure:
            self.awake.add(job)
        else:
            self.asleep[job] = None
        return meter.usage

    def _measure(self, job: Job, meter: Meter, processes: list[proc.Process]) -> int:
        quick = job_memory.read_quickly(processes)
        charged = job_memory.charged_to(job.cgroup) if job.cgroup else None
        # A cgroup is not charged for what was held before the move, which for a shim is nothing.
        if charged and job.first_image is not None:
            size, in_files = charged.size, charged.shared - job_memory.most_shared(quick)
        else:
            size = meter.gauge.size(processes, quick, self.room(job))
            mapped = max(meter.gauge.exact.shared, job_memory.most_shared(quick))
            in_files = max(charged.shared - mapped, 0) if charged else 0
            size += in_files
        job.memory, job.peak_memory = size, max(job.peak_memory, size)
        if meter.grew_unseen:
            meter.trend, meter.grew_unseen = Trend(size), False
            meter.parts = {pid: Trend(each.made + each.shared) for (pid, _), each in quick.items()}
        parts, meter.parts = meter.parts, {}
        for (pid, _), each in quick.items():
            part = meter.parts[pid] = parts.get(pid) or Trend(0, meter.trend.clock)
            written = min(proc.written(pid), in_files) if in_files > job_memory.LEAST_DOUBT else 0
            part.note(each.made + each.shared + written, meter.clock)
        return size

    def gains(self, job: Job) -> dict[int, int]:
        """Return each process's part in a job's present growth."""
        meter = self.meters[job]
        span, clock = meter.trend.present_growth().seconds, meter.trend.clock
        return {pid: part.gain(span - (clock - part.clock)) for pid, part in meter.parts.items()}

    def _count_cpu(self, job: Job, processes: list[proc.Process]) -> None:
        if job.cgroup:
            seconds = job_cgroups.cpu_seconds(job.cgroup) or job.cpu
        else:
            seconds = max(job.cpu, sum(process.cpu for process in processes))
        self.total_cpu += seconds - job.cpu
        job.cpu = seconds

    def _usage(self, job: Job, meter: Meter, cpu_before: float, now: float) -> Usage:
        processes = self.processes.of(job)
        main = next((process for process in processes if process.pid == job.pid), None)
        if main is None:
            self.absent.append(job)
        if not job.cgroup:
            self._count_cpu(job, processes)
        used, elapsed = job.cpu - cpu_before, now - meter.read_at
        states = self._states(meter, processes, used > BUSY_ABOVE * elapsed, now)
        wanted_cpu = meter.usage.runnable and "R" in states and elapsed >= STARVED_S
        if wanted_cpu and used < STARVED_BELOW * elapsed:  # a leak that starves has not stopped
            meter.clock = meter.trend.clock + (meter.clock - meter.trend.clock) * LEAST_UNSTALLED
        rss = sum(process.rss for process in processes)  # a slow leak takes no measurable CPU time
        is_same = job.cpu == cpu_before and rss == meter.rss and "R" not in states
        if job in self.asleep and main and is_same:
            return meter.usage
        meter.pids, meter.rss = [process.pid for process in processes], rss

        # Until its exec a job is a shim, whose size says nothing of the program.
        is_program = job.launched and not (main and main.image == job.first_image)
        memory = self._measure(job, meter, processes) if is_program else 0
        self.oom_kills.note(job, meter.cgroups.oom_counter, memory)
        listens = meter.usage.listens
        # It matters only to a job that could be frozen for a CPU.
        if now - job.since >= job.terms.freeze_after and now - meter.listens_at > LISTENING_KEPT_S:
            listeners, meter.listens_at = sockets.Listeners(), now
            listens = any(listeners.include(process.pid) for process in processes)
        return Usage(
            # A shim that waits for our answer is about to work.
            runnable=states.count("R") if is_program or "T" in states else 1,
            cpu=job.cpu,
            memory=memory,
            trend=meter.trend,
            in_io="D" in states,
            typed_at=main is not None and tty.is_typed_at(main),
            listens=listens,
            cpu_pool=self.placements.cpu_pool(job.pid, meter.cgroups.quota),
            written=sum(map(proc.written, meter.pids)) if job.batch else 0,
        )

    def _states(
        self, meter: Meter, processes: list[proc.Process], is_busy: bool, now: float
    ) -> str:
        """Return the state of each thread, or a cheaper guess if they were read lately."""
        further = sum(process.threads - 1 for process in processes)
        pause = THREAD_PAUSE_S if is_busy or "R" in meter.states else IDLE_THREAD_PAUSE_S
        if now - meter.states_at >= further * pause:
            meter.states, meter.states_at = "".join(map(proc.thread_states, processes)), now
            return meter.states
        if "R" in meter.states:
            return meter.states if is_busy else "R"
        return "R" if is_busy else "".join(process.state for process in processes)
