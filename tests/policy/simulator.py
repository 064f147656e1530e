"""Drives a pure policy with a simulated machine, for sizes that a real one cannot show.

python -m tests.policy.simulator    the long run: many seeds on 2 to 256 CPUs
"""

import heapq
import itertools
import math
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from governor.core.job import Event, Job, Origin, Passing, State, Terms
from governor.core.settings import Limits, Settings
from governor.core.trend import Trend
from governor.core.workspace import Place, Workspace
from governor.jobs.job_usage import SLEEPERS_PER_SAMPLE
from governor.memory.estimates import Estimates
from governor.policy.adaptive import Adaptive
from governor.policy.model import MACHINE, Sample, Usage

STEP_S = 0.025
SAMPLE_COST_S = 0.0002  # what the daemon takes to read the machine
READING_COST_S = 0.0001  # and each job
EVENT_COST_S = 0.00005  # and to decide on an arrival, an exit or a sample
MIB, GIB = 2**20, 2**30

commands = itertools.count(1)


def batch(number):
    """The fields that make a job a batch job."""
    return {"origin": Origin.BATCH, "batch": f"b{number}.0"}


def make_job(**fields):
    """Also takes the fields that are not stored."""
    passing = {name: fields.pop(name) for name in Passing.__annotations__ if name in fields}
    job = Job(**fields)
    vars(job).update(passing)
    return job


@dataclass(eq=False)
class Work:
    """What a job does: sleeps, computes on `width` threads while its memory grows, and lingers."""

    cpu: float
    sleep: float = 0.0
    linger: float = 0.0
    polls: bool = False  # while it lingers, with 6% of a CPU
    width: int = 1
    memory: int = 10 * MIB
    program: str = "cc"
    command: str = field(default_factory=lambda: str(next(commands)))
    preemptible: bool = True
    listens: bool = False
    stalls: bool = False  # it also has a thread that waits for a disk or for memory
    stated: dict = field(default_factory=dict)  # as by `governor run --memory`
    done: float = 0.0
    slept: float = 0.0
    lingered: float = 0.0
    arrived: float = math.nan
    began: float = math.nan
    ended: float = math.nan
    freezes: int = 0

    @property
    def threads(self):
        if self.done >= self.cpu - 1e-9:
            return int(self.polls and self.lingered % (STEP_S / 0.06) < STEP_S)
        return self.width if self.slept >= self.sleep else 0

    @property
    def resident(self):
        return int(self.memory * min(1.0, 0.002 + 2 * self.done / self.cpu))


@dataclass(eq=False)
class Build:
    """A terminal with `make -j`: keeps up to `jobs` of its works under way."""

    works: list
    jobs: int = 10**6
    uid: int = 1
    at: float = 0.0
    gap: float = 0.0  # from one job's end to the next one's arrival
    terms: Terms = field(default_factory=Terms)
    pools: tuple = ()
    cpu_pool: tuple | None = None
    batch: bool = False
    workspace: Workspace | None = None

    @property
    def ended(self):
        return max(work.ended for work in self.works)


class Simulation:
    """Takes samples when the daemon would, and reads sleeping jobs in rotation as it does.

    The daemon hears of no arrival or exit while it is behind with its work. Each decision has a
    fixed price, so that a run can be repeated, or else costs what `clock` says that it took.
    """

    def __init__(
        self,
        cpus,
        builds,
        memory=10**4 * GIB,
        others=lambda now: 0,
        limits=None,
        policy=None,
        clock=None,
    ):
        self.cpus, self.memory, self.others = cpus, memory, others
        self.policy = policy or Adaptive(limits or Limits(cpus, 4 * 3600, 1.0), Estimates())
        self.reserve = Settings().memory_reserve.of(memory)
        self.clock = clock
        self.deciding = 0.0  # CPU seconds in the policy
        self.busy_until = 0.0  # when the daemon will have caught up
        self.now = 0.0
        self.sample_due = None
        self.pids = itertools.count(1)
        self.trends = {}
        self.jobs = {}
        self.started = {}  # and running; those read longest ago come first
        self.awake = set()
        self.arrivals = []
        self.left = {}
        self.average = 0.0
        self.io_pressure = self.memory_pressure = 0.0
        self.free_in_pools = {}
        self.idle = 0.0  # CPU seconds unused while a job waited
        self.peak_memory = self.most_started = 0
        self.served = Counter()  # CPU seconds, by build
        self.add(*builds)

    def add(self, *builds):
        for build in builds:
            self.left[build] = iter(build.works), len(self.left) + 1
            for _ in range(min(build.jobs, len(build.works))):
                self.schedule(build, max(build.at, self.now))
        return self

    def schedule(self, build, when):
        if work := next(self.left[build][0], None):
            heapq.heappush(self.arrivals, (when, next(self.pids), build, work))

    def ask(self, method, *arguments):
        """Call the policy, and charge the daemon if there is a clock."""
        began = self.clock and self.clock()
        answer = method(*arguments)
        if self.clock:
            self.deciding += (seconds := self.clock() - began)
            self.charge(seconds)
        return answer

    def charge(self, seconds):
        self.busy_until = max(self.busy_until, self.now) + seconds

    @property
    def is_behind(self):
        return self.busy_until > self.now + STEP_S

    def running(self):
        return [(job, *self.jobs[job]) for job in self.started]

    def resident(self):
        return sum(work.resident for work, _ in self.jobs.values() if work.began >= 0)

    def observe(self):
        sleepers = (job for job in self.started if job not in self.awake)
        usage = {}
        for job in [*self.awake, *itertools.islice(sleepers, SLEEPERS_PER_SAMPLE)]:
            work, build = self.jobs[job]
            trend = self.trends.setdefault(job, Trend())
            trend.note(int(work.resident), job.time_in(State.RUNNING, self.now))
            usage[job] = Usage(work.threads, work.done, work.resident, trend, work.stalls)
            usage[job].listens, usage[job].cpu_pool = work.listens, build.cpu_pool
            job.peak_memory, job.cpu = max(job.peak_memory, work.resident), work.done
            self.started[job] = self.started.pop(job)
        self.awake = {job for job, reading in usage.items() if reading.runnable}
        unread = sum(self.jobs[job][0].threads for job in self.started if job not in usage)
        free = {MACHINE: int(self.memory - self.reserve - self.resident()), **self.free_in_pools}
        sample = Sample(
            self.now, self.average, self.others(self.now) + unread, usage, free, self.reserve,
            self.memory_pressure, self.io_pressure, SAMPLE_COST_S + READING_COST_S * len(usage),
        )  # fmt: skip
        self.charge(sample.cost)
        self.ask(self.policy.observe, sample)

    def decide(self):
        if self.policy.waiting and self.policy.is_stale(self.now):
            self.observe()
        self.charge(0 if self.clock else EVENT_COST_S)
        actions = self.policy.decide(self.now)
        while action := self.ask(next, actions, None):
            job, (work, _) = action.job, self.jobs[action.job]
            assert action.reason
            if action.event is Event.PREEMPT:
                assert job.preemptible and not job.pinned
                assert "memory" in action.reason or self.now - job.since >= job.terms.freeze_after
                work.freezes += 1
                del self.started[job]
                self.awake.discard(job)
            else:
                self.started[job] = None
                self.awake.add(job)
            job.apply(action.event, self.now)
            job.pinned |= action.pin
            job.shim_image = None
            self.ask(self.policy.update, job, self.now)
            if math.isnan(work.began):
                work.began = self.now
        self.sample_due = self.ask(self.policy.next_sample, self.now)

    def arrive(self):
        while self.arrivals and self.arrivals[0][0] <= self.now and not self.is_behind:
            _, pid, build, work = heapq.heappop(self.arrivals)
            start = round(self.now * 100)
            job = make_job(
                pid=pid, start=start, uid=build.uid, argv=[work.program], command=work.command,
                build=self.left[build][1], seniority=(start, pid), since=self.now, shim_image=1,
                terms=build.terms, preemptible=work.preemptible, pools=build.pools,
                cpu_pool=build.cpu_pool, **work.stated, **(batch(pid) if build.batch else {}),
            )  # fmt: skip
            if build.workspace:
                job.place, job.workspaces = Place((build.workspace.id,)), (build.workspace,)
            work.arrived = self.now
            self.jobs[job] = work, build
            self.ask(self.policy.update, job, self.now)
            self.decide()

    def step(self):
        if (
            self.sample_due is not None
            and self.sample_due <= self.now + 1e-9
            and not self.is_behind
        ):
            self.observe()
            self.decide()
        self.arrive()
        running = self.running()
        wanted = Counter()
        for _, work, build in running:
            wanted[build.cpu_pool] += work.threads
        usable = {pool: min(cpus, pool[1]) if pool else cpus for pool, cpus in wanted.items()}
        runnable = self.others(self.now) + sum(usable.values())
        speed = min(1.0, self.cpus / max(runnable, 1))
        self.average += (runnable - self.average) * STEP_S / 60
        self.idle += min(len(self.jobs) - len(running), max(0, self.cpus - runnable)) * STEP_S
        self.most_started = max(self.most_started, sum(job.has_run for job in self.jobs))
        self.peak_memory = max(self.peak_memory, self.resident())
        self.now += STEP_S
        for job, work, build in running:
            share = usable[build.cpu_pool] / max(wanted[build.cpu_pool], 1)
            seconds = work.threads * speed * share * STEP_S
            self.served[build] += seconds
            work.lingered += STEP_S * (work.done >= work.cpu - 1e-9)
            work.done += seconds
            work.slept += STEP_S
            is_over = work.done >= work.cpu - 1e-9 and work.lingered >= work.linger
            if is_over and job.state is State.RUNNING and not self.is_behind:
                work.ended, job.cpu = self.now, work.done
                del self.jobs[job], self.started[job]
                self.awake.discard(job)
                self.ask(self.policy.remove, job, self.now)
                self.schedule(build, self.now + build.gap)
                self.decide()

    def run(self, until=math.inf):
        while (self.jobs or self.arrivals) and self.now < until:
            assert self.now < 3600, "some job starves"
            self.step()
        return self


def works(count, cpu, **options):
    return [Work(cpu, **options) for _ in range(count)]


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


def check_storm(seed, cpus, clock=None):
    """No idle core, no build left waiting, and no started job frozen. Returns the figures."""
    builds = storm(seed, cpus)
    run = Simulation(cpus, builds, clock=clock).run()
    everything = [work for build in builds for work in build.works]
    figures = {
        "idle": run.idle / sum(work.cpu for work in everything),
        "first start": max(build.works[0].began - build.at for build in builds),
        "freezes": sum(work.freezes for work in everything),
    }
    # Started jobs are not frozen, so a new build may have to wait for some to end.
    longest = max(work.ended - work.began for work in everything)
    bounds = {"idle": 0.08, "first start": 2 * longest, "freezes": 0}
    assert all(figures[name] <= bound for name, bound in bounds.items()), (seed, cpus, figures)
    return figures


def cost_of_deciding(cpus, terminals):
    """The share of a core that the policy takes, while jobs of about a second fill the CPUs."""
    chance = random.Random(0)
    builds = [
        Build(
            [Work(chance.uniform(0.5, 1.5)) for _ in range(12 * cpus // terminals)],
            jobs=2 * cpus // terminals,
            uid=number % 3,
        )
        for number in range(terminals)
    ]
    run = Simulation(cpus, builds, clock=time.thread_time).run(until=2)
    before = run.deciding
    return (run.run(until=8).deciding - before) / 6


if __name__ == "__main__":
    for cpus, target in ((64, 0.03), (256, 0.1)):
        share = max(cost_of_deciding(cpus, terminals) for terminals in (4, cpus // 2))
        print(f"{cpus} CPUs: deciding takes {share:.1%} of a core (target {target:.0%})")
    for cpus in (2, 4, 16, 64, 256):
        runs = [check_storm(seed, cpus, time.thread_time) for seed in range(max(3, 200 // cpus))]
        worst = ", ".join(f"{name} {max(run[name] for run in runs):.2f}" for name in runs[0])
        print(f"{cpus} CPUs, worst of {len(runs)} storms: {worst}", flush=True)
