"""Drives a pure policy with a simulated machine, for sizes that a real one cannot show.

python -m tests.core.policy.simulator    the long run: many seeds on 2 to 256 CPUs
"""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field

from governor.core.job import Event, Job, State, Terms
from governor.core.policy import Adaptive
from governor.core.policy.model import MACHINE, Sample, Usage
from governor.core.settings import Limits

STEP_S = 0.025
GIB = 2**30


@dataclass
class Work:
    """What a job does: sleeps, then computes on `width` threads while its memory grows."""

    cpu: float
    sleep: float = 0.0
    width: int = 1
    memory: int = GIB // 100
    program: str = "cc"
    preemptible: bool = True
    stalls: bool = False  # it also has a thread that waits for a disk or for memory
    done: float = 0.0
    slept: float = 0.0
    arrived: float = math.nan
    began: float = math.nan
    ended: float = math.nan
    freezes: int = 0

    @property
    def threads(self):
        return self.width if self.slept >= self.sleep else 0

    @property
    def resident(self):
        return int(self.memory * min(1.0, 0.02 + 2 * self.done / self.cpu))


@dataclass(eq=False)
class Build:
    """`make -j`: keeps up to `jobs` of its works under way."""

    works: list
    jobs: int = 10**6
    uid: int = 1
    at: float = 0.0
    gap: float = 0.0  # from one job's end to the next one's arrival
    terms: Terms = field(default_factory=Terms)
    pools: tuple = ()

    @property
    def ended(self):
        return max(work.ended for work in self.works)


class Simulation:
    def __init__(
        self, cpus, builds, memory=10**4 * GIB, others=lambda now: 0, policy=Adaptive, limits=None
    ):
        self.cpus, self.memory, self.others = cpus, memory, others
        self.policy = policy(limits or Limits(cpus, 4 * 3600, 1.0))
        self.now = 0.0
        self.pids = itertools.count(1)
        self.jobs = {}
        self.arrivals = []
        self.left = {build: iter(build.works) for build in builds}
        self.numbers = {build: number for number, build in enumerate(builds)}
        for build in builds:
            for _ in range(min(build.jobs, len(build.works))):
                self.schedule(build, build.at)
        self.average = 0.0
        self.io_pressure = self.memory_pressure = 0.0
        self.free_in_pools = {}
        self.idle = 0.0  # CPU seconds unused while a job waited
        self.overload = 0.0  # thread seconds beyond the CPUs, but for one wide job's
        self.peak_memory = self.most_started = 0
        self.served = Counter()  # CPU seconds, by build

    def schedule(self, build, when):
        if work := next(self.left[build], None):
            heapq.heappush(self.arrivals, (when, next(self.pids), build, work))

    def running(self):
        return [(job, *self.jobs[job]) for job in self.policy.running.values()]

    def observe(self):
        resident = sum(work.resident for work, _ in self.jobs.values() if work.began >= 0)
        self.peak_memory = max(self.peak_memory, resident)
        usage = {}
        for job, work, _ in self.running():
            usage[job.pid] = Usage(work.threads, work.done, work.resident, work.stalls)
            job.peak_memory = max(job.peak_memory, work.resident)
        free = {MACHINE: int(0.95 * self.memory) - resident, **self.free_in_pools}
        pressures = self.memory_pressure, self.io_pressure
        self.policy.observe(
            Sample(self.now, self.average, self.others(self.now), usage, free, *pressures)
        )

    def decide(self):
        for action in self.policy.decide(self.now):
            job, (work, _) = action.job, self.jobs[action.job]
            assert action.reason
            assert action.event is Event.ADMIT or (job.preemptible and not job.pinned)
            self.policy.withdraw(job)
            job.apply(action.event, self.now)
            job.pinned |= action.pin
            self.policy.enter(job, self.now)
            job.shim_image = None
            work.freezes += action.event is Event.PREEMPT
            if math.isnan(work.began):
                work.began = self.now

    def arrive(self):
        while self.arrivals and self.arrivals[0][0] <= self.now:
            _, pid, build, work = heapq.heappop(self.arrivals)
            start = round(self.now * 100)
            job = Job(
                pid=pid, start=start, uid=build.uid, argv=[work.program], build=self.numbers[build],
                seniority=(start, pid), since=self.now, shim_image=1, terms=build.terms,
                preemptible=work.preemptible, pools=build.pools,
            )  # fmt: skip
            work.arrived = self.now
            self.jobs[job] = work, build
            self.policy.enter(job, self.now)
            self.decide()

    def step(self):
        self.observe()
        self.decide()
        self.arrive()
        running = self.running()
        runnable = self.others(self.now) + sum(work.threads for _, work, _ in running)
        speed = min(1.0, self.cpus / max(runnable, 1))
        self.average += (runnable - self.average) * STEP_S / 60
        waiting = len(self.jobs) - len(running)
        self.idle += min(waiting, max(0, self.cpus - runnable)) * STEP_S
        widest = max((work.threads for _, work, _ in running), default=1) or 1
        self.overload += max(0, runnable - self.cpus - (widest - 1)) * STEP_S
        started = sum(job.state is not State.QUEUED for job in self.jobs)
        self.most_started = max(self.most_started, started)
        self.now += STEP_S
        for job, work, build in running:
            self.served[build] += work.threads * speed * STEP_S
            work.done += work.threads * speed * STEP_S
            work.slept += STEP_S
            if work.done >= work.cpu - 1e-9 and job.state is State.RUNNING:
                work.ended = self.now
                del self.jobs[job]
                self.policy.forget(job, self.now)
                self.schedule(build, self.now + build.gap)
                self.decide()

    def run(self, until=math.inf):
        while (self.jobs or self.arrivals) and self.now < until:
            assert self.now < 3600, "some job starves"
            self.step()
        return self


def storm(seed, cpus):
    """Users' builds of every kind, arriving over ten seconds."""
    chance = random.Random(seed)
    kinds = [
        lambda: Work(chance.uniform(0.05, 0.2)),
        lambda: Work(chance.lognormvariate(0, 0.7)),
        lambda: Work(chance.uniform(4, 9)),
        lambda: Work(0.3, sleep=chance.uniform(0.2, 1)),
        lambda: Work(chance.uniform(1, 4), width=chance.randint(2, 4)),
    ]
    return [
        Build(
            [kind() for _ in range(chance.randint(cpus, 3 * cpus))],
            jobs=chance.choice([cpus, 4 * cpus]),
            uid=chance.randint(1, 3),
            at=chance.uniform(0, 10),
        )
        for kind in chance.choices(kinds, k=6)
    ]


def check_storm(seed, cpus):
    """No idle core, no overload, no starvation, no oscillation. Returns the figures."""
    builds = storm(seed, cpus)
    run = Simulation(cpus, builds).run()
    works = [work for build in builds for work in build.works]
    total = sum(work.cpu for work in works)
    figures = {
        "idle": run.idle / total,
        "overload": run.overload / total,
        "first start": max(build.works[0].began - build.at for build in builds),
        "freezes per CPU second": sum(work.freezes for work in works) / total,
    }
    bounds = {"idle": 0.08, "overload": 0.35, "first start": 10, "freezes per CPU second": 1.5}
    assert all(figures[name] <= bound for name, bound in bounds.items()), (seed, cpus, figures)
    return figures


if __name__ == "__main__":
    for cpus in (2, 4, 16, 64, 256):
        runs = [check_storm(seed, cpus) for seed in range(max(3, 200 // cpus))]
        worst = ", ".join(f"{name} {max(run[name] for run in runs):.2f}" for name in runs[0])
        print(f"{cpus} CPUs, worst of {len(runs)} storms: {worst}", flush=True)
