"""Measuring running jobs, at a cost that does not grow with those that sleep."""

import asyncio
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from governor.core.job import Job, State
from governor.core.trend import SHORTEST_SPAN_S
from governor.jobs.job_processes import JobProcesses
from governor.jobs.placement import Cgroups, Placements
from governor.linux import cgroup_limits, proc, sockets, tty
from governor.memory import job_memory
from governor.memory.meter import Meter
from governor.memory.oom_kills import OomKills
from governor.policy.activity import STARVED_BELOW
from governor.policy.model import MACHINE, Usage, pools_of
from governor.workspaces.commands import Command, Commands

SLEEPERS_PER_SAMPLE = 16  # sleeping jobs take turns, so that many of them cost no more than these
ASLEEP_AFTER_S = 0.6  # long enough for the policy to see that it has stopped growing
# Reading a thread's state takes 15 microseconds, so a job with many has them read less often.
THREAD_PAUSE_S = 0.001  # for each thread of a busy job
IDLE_THREAD_PAUSE_S = 0.02
BUSY_ABOVE = 0.25  # CPUs
LISTENING_KEPT_S = 5.0
LEAST_UNSTALLED = 0.05  # of the time; a trend's clock never quite stops while its job runs
STARVED_S = 0.05  # CPU time is counted in ticks, so a shorter span cannot show that a job got none


@dataclass
class Last:
    """What is kept of one job between readings."""

    cgroups: Cgroups
    meter: Meter
    read_at: float
    stirred_at: float  # when it was last seen to run or change
    usage: Usage = field(default_factory=Usage)
    pids: list[int] = field(default_factory=list)
    rss: int = 0  # of all of those
    states: str = ""  # of its threads
    states_at: float = -math.inf
    listens_at: float = -math.inf
    ran: float = 0.0  # seconds, at the last reading
    load: float = 0.0  # the CPUs that it has used lately


class JobUsage:
    def __init__(self, processes: JobProcesses, placements: Placements, commands: Commands) -> None:
        self.commands = commands
        self.processes = processes
        self.placements = placements
        self.oom_kills = OomKills()
        self.last: dict[Job, Last] = {}
        self.awake: set[Job] = set()
        self.asleep: OrderedDict[Job, None] = OrderedDict()
        self.total_cpu = 0.0  # seconds, of all jobs so far
        self.absent: list[Job] = []  # from their own cgroups, at the last reading
        self.room: Callable[[Job], float] = lambda job: math.inf  # how much more it may take

    def set_running(self, job: Job, running: bool, now: float) -> None:
        self.awake.discard(job)
        self.asleep.pop(job, None)
        if running:
            self.awake.add(job)
            if job not in self.last:
                ran = job.time_in(State.RUNNING, now)
                is_restored = ran > SHORTEST_SPAN_S and not job.out_of_room
                meter = self.commands.meter_of(job.pid, job.start, grew_unseen=is_restored)
                cgroups = self.placements.cgroups(job.pid)
                self.last[job] = Last(cgroups, meter, now, now, ran=ran)
                if is_restored:  # its record lags, so it would seem to have been busy just now
                    self._count_cpu(job, self.processes.of(job))

    def forget(self, job: Job, now: float) -> bool:
        """Take the last figures of a job that has ended. Returns whether the OOM killer took it."""
        self.set_running(job, False, now)
        last = self.last.pop(job, None)
        was_killed = last is not None and self.oom_kills.took(job, last.cgroups.oom_counter, now)
        self._count_cpu(job)
        return was_killed

    def commands_in_jobs(self) -> set[Command]:
        return self.commands.led_by(pid for last in self.last.values() for pid in last.pids)

    def held(self) -> Counter[str]:
        """Return the bytes of all jobs, and of the governed commands that are in none, by pool."""
        held = self.commands.total.copy()
        for command in self.commands_in_jobs():
            held.subtract(dict.fromkeys((MACHINE, *command.place.within), command.counted))
        for job in self.last:
            held.update(dict.fromkeys(pools_of(job), 0 if job.in_use else job.memory))
        return held

    def reread_cgroups(self) -> None:
        """Call this when a CPU quota around running jobs has changed."""
        self.placements.forget()
        for job, last in self.last.items():
            last.cgroups = self.placements.cgroups(job.pid)

    async def read_exactly(self, jobs: Iterable[Job] | None) -> None:
        """Correct the sizes of these jobs or, given None, of all that `held` counts."""
        outside = set() if jobs else set(self.commands) - self.commands_in_jobs()
        parts = {each: list(each.processes.values()) for each in outside if each.counted}
        jobs = [job for job in jobs or self.last if job in self.last]
        readings = [each.meter.gauge.start_reading(parts[each]) for each in parts]
        readings += [self.last[j].meter.gauge.start_reading(self.processes.of(j)) for j in jobs]
        await asyncio.gather(*map(asyncio.wrap_future, readings))
        for command in filter(lambda each: each.processes, parts):
            command.meter.read(parts[command], 0, math.inf)
            self.commands.recount(command)
        for job in jobs:
            if last := self.last.get(job):
                last.usage.memory = self._measure(job, last, self.processes.of(job), 0)

    def read(self, now: float, stalled: float) -> dict[Job, Usage]:
        """Read every job that is awake, and the next few sleepers.

        `stalled` is the share of recent time that was lost to memory pressure.
        """
        self.absent = []
        self.oom_kills.check(now)
        jobs = [*self.awake, *islice(self.asleep, SLEEPERS_PER_SAMPLE)]
        return {job: self._read(job, now, max(1 - stalled, LEAST_UNSTALLED)) for job in jobs}

    def _read(self, job: Job, now: float, unstalled: float) -> Usage:
        last, before = self.last[job], job.cpu
        ran = job.time_in(State.RUNNING, now)
        seconds, last.ran = (ran - last.ran) * unstalled, ran
        self._count_cpu(job)
        is_quiet = not (last.usage.runnable or last.usage.in_io or last.meter.gauge.is_unsure)
        if job.cgroup and job.cpu == before and is_quiet and last.usage.memory:
            last.meter.pass_time(seconds)
        else:
            last.usage = self._usage(job, last, before, now, seconds)
        last.load = proc.smoothed_load(last.load, job.cpu - before, now - last.read_at)
        last.read_at = now
        self.set_running(job, False, now)
        if last.usage.runnable or last.usage.in_io or job.cpu != before:
            last.stirred_at = now
        if now - last.stirred_at < ASLEEP_AFTER_S or last.meter.gauge.is_unsure:
            self.awake.add(job)
        else:
            self.asleep[job] = None
        return last.usage

    def _measure(self, job: Job, last: Last, processes: list[proc.Process], seconds: float) -> int:
        charged = job_memory.charged_to(job.cgroup) if job.cgroup and processes else None
        began_as_shim = job.first_image is not None  # and so held nothing before its move
        job.memory = last.meter.read(processes, seconds, self.room(job), charged, began_as_shim)
        job.peak_memory = max(job.peak_memory, job.memory)
        return job.memory

    def _count_cpu(self, job: Job, processes: Iterable[proc.Process] = ()) -> None:
        if job.cgroup:
            seconds = cgroup_limits.cpu_used(job.cgroup) or job.cpu
        else:
            seconds = max(job.cpu, sum(process.cpu for process in processes))
        self.total_cpu += seconds - job.cpu
        job.cpu = seconds

    def _usage(self, job: Job, last: Last, cpu_before: float, now: float, seconds: float) -> Usage:
        processes = self.processes.of(job)
        main = next((process for process in processes if process.pid == job.pid), None)
        if main is None:
            self.absent.append(job)
        if not job.cgroup:
            self._count_cpu(job, processes)
        used, elapsed = job.cpu - cpu_before, now - last.read_at
        states = self._states(last, processes, used > BUSY_ABOVE * elapsed, now)
        wanted_cpu = last.usage.runnable and "R" in states and elapsed >= STARVED_S
        if wanted_cpu and used < STARVED_BELOW * elapsed:  # a leak that starves has not stopped
            seconds *= LEAST_UNSTALLED
        rss = sum(process.rss for process in processes)  # a slow leak takes no measurable CPU time
        is_same = job.cpu == cpu_before and rss == last.rss and "R" not in states
        if job in self.asleep and main and is_same:
            last.meter.pass_time(seconds)
            return last.usage
        last.pids, last.rss = [process.pid for process in processes], rss

        # Until its exec a job is a shim, whose size says nothing of the program.
        is_program = job.launched and not (main and main.image == job.first_image)
        memory = self._measure(job, last, processes if is_program else [], seconds)
        self.oom_kills.note(job, last.cgroups.oom_counter, memory)
        listens = last.usage.listens
        # It matters only to a job that could be frozen for a CPU.
        if now - job.since >= job.terms.freeze_after and now - last.listens_at > LISTENING_KEPT_S:
            listeners, last.listens_at = sockets.Listeners(), now
            listens = any(listeners.include(process.pid) for process in processes)
        return Usage(
            # A shim that waits for our answer is about to work.
            runnable=states.count("R") if is_program or "T" in states else 1,
            cpu=job.cpu,
            memory=memory,
            trend=last.meter.trend,
            in_io="D" in states,
            typed_at=main is not None and tty.is_typed_at(main),
            listens=listens,
            cpu_pool=self.placements.cpu_pool(job.pid, last.cgroups.quota),
            written=sum(map(proc.written, last.pids)) if job.batch else 0,
        )

    def _states(self, last: Last, processes: list[proc.Process], is_busy: bool, now: float) -> str:
        """Return the state of each thread, or a cheaper guess if they were read lately."""
        further = sum(process.threads - 1 for process in processes)
        pause = THREAD_PAUSE_S if is_busy or "R" in last.states else IDLE_THREAD_PAUSE_S
        if now - last.states_at >= further * pause:
            last.states, last.states_at = "".join(map(proc.thread_states, processes)), now
            return last.states
        if "R" in last.states:
            return last.states if is_busy else "R"
        return "R" if is_busy else "".join(process.state for process in processes)
