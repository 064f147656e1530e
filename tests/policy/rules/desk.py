"""The default policy with no machine: a test dictates each job and each reading.

The simulator shows that the rules work together. These tests show what each one is for.
"""

import itertools

from governor.core.job import Event, Slot, State, Terms
from governor.core.settings import Limits
from governor.core.trend import Trend
from governor.memory.estimates import Estimates, Run
from governor.policy.adaptive import Adaptive
from governor.policy.model import MACHINE, Sample, Usage
from tests.policy.simulator import GIB, batch, make_job

ASLEEP = {"runnable": 0}


class Desk:
    def __init__(self, limit=100, strict=False, room=1000 * GIB, max_time=9999, **machine):
        self.estimates = Estimates()
        self.policy = Adaptive(Limits(limit, max_time, 1.0, strict), self.estimates)
        self.now = 100.0
        self.pids = itertools.count(1)
        self.room = room
        self.pools = {}  # their sizes
        self.machine = machine  # the other fields of each sample
        self.usage = {}  # by job: the fields of its readings
        self.trends = {}
        self.actions = {}  # the last for each job
        self.read(0)

    def add(
        self, terminal=1, uid=1, program="cc", inside=None, is_batch=False, position=None, **fields
    ):
        """Queue a job, with no decision. Fields of `Terms` may be given with the job's own."""
        pid = next(self.pids)
        terms = {key: fields.pop(key) for key in Terms.__struct_fields__ if key in fields}
        job = make_job(
            pid=pid, start=pid, uid=uid, argv=[program], build=terminal, since=self.now,
            seniority=inside.seniority if inside else (pid, pid), outer=inside and inside.pid,
            terms=Terms(**terms), slot=Slot(0, (), position),
            **fields, **(batch(pid) if is_batch else {}),
        )  # fmt: skip
        job.put_inside(*(inside, *inside.outers) if inside else ())
        self.usage[job] = {"runnable": 1, "cpu_pool": job.cpu_pool}
        self.policy.update(job, self.now)
        return job

    def ask(self, **fields):
        """Let a job arrive, and decide."""
        job = self.add(**fields)
        self.decide()
        return job

    def starts(self, **fields):
        """Whether such a job would start now. It is taken away again, and teaches nothing."""
        job = self.ask(**fields)
        started, known = job.has_run, self.policy.estimates
        saved = known.commands.copy(), known.programs.copy()
        self.end(job)
        known.commands, known.programs = saved
        return started

    def run(self, usage=(), **fields):
        """Start a job whatever the policy thinks."""
        job = self.add(**fields)
        self.usage[job].update(usage)
        self.apply(job, Event.ADMIT)
        return job

    def apply(self, job, event):
        job.apply(event, self.now)
        self.policy.update(job, self.now)

    def move(self, job, position):
        self.change(job, slot=Slot(job.terminal, job.order, position))

    def change(self, job, **fields):
        for name, value in fields.items():
            setattr(job, name, value)
        self.policy.update(job, self.now)

    def end(self, *jobs):
        for job in jobs:
            del self.usage[job]
            job.leave_tree()
            self.policy.remove(job, self.now)
            self.decide()

    def know(self, command, memory=0, seconds=1.0, cpu=1.0):
        self.estimates.commands[command] = Run(memory, seconds, cpu)

    def read(self, seconds=0.1, times=1):
        """Let time pass, take a sample and decide. A job gets `speed` of each CPU that it wants."""
        for _ in range(times):
            self.now = round(self.now + seconds, 6)
            usage = {}
            for job, fields in self.usage.items():
                if job.state is State.RUNNING:
                    fields = dict(fields)
                    job.cpu += fields.pop("speed", fields["runnable"]) * seconds
                    job.memory = fields.get("memory", 0)
                    job.peak_memory = max(job.peak_memory, job.memory)
                    if "trend" not in fields:  # a heavy job grew before it was found
                        first = Trend(job.memory if job.heavy else 0)
                        trend = fields["trend"] = self.trends.setdefault(job, first)
                        trend.note(job.memory, job.time_in(State.RUNNING, self.now))
                    usage[job] = Usage(cpu=job.cpu, **fields)
            free = {
                pool: size - sum(
                    fields.get("memory", 0)
                    for job, fields in self.usage.items()
                    if pool in (MACHINE, *job.pools)
                )
                for pool, size in {MACHINE: self.room, **self.pools}.items()
            }  # fmt: skip
            self.policy.observe(Sample(self.now, usage=usage, free=free, **self.machine))
            self.decide()

    def decide(self):
        for action in self.policy.decide(self.now):
            assert action.reason
            self.actions[action.job] = action
            action.job.pinned |= action.pin
            self.apply(action.job, action.event)

    def reason(self, job):
        assert not running(job)[0]
        return self.policy.reason(job, self.now)


def running(*jobs):
    return [job.state is State.RUNNING for job in jobs]
