"""Whole scenes of leaks, servers, idle holders and tools, with the policy and the runaway rules.

They check only what a user would see: who is ended, and whether the rest finishes in time.
"""

import math
import random

import pytest

from governor.core.job import Event, Origin
from governor.memory.verdicts import Verb
from tests.policy.rules.test_runaways import MARGIN, OURS, ROOM, Brink
from tests.policy.simulator import MIB

EITHER_LIMIT = pytest.mark.parametrize("pool", [{}, OURS], ids=["kernel", "memory_limit"])
SEEDS = pytest.mark.parametrize("seed", range(25))


class Scene(Brink):
    """A kernel's pool has an OOM killer, which follows our aim or else takes the biggest."""

    def __init__(self, **pool):
        self.peaks, self.work, self.lost, self.finished = {}, {}, [], {}
        super().__init__(**pool)
        self.room = ROOM * MIB

    def begin(self, rate, peak=math.inf, work=math.inf, origin=Origin.HEAVY, **fields):
        """Start a program that grows to its peak, and ends after computing for `work` seconds."""
        self.rates = dict.fromkeys(self.rates, 0)
        job = self.start(1, 0, busy=True, origin=origin, **fields)
        self.peaks[job], self.work[job] = (peak, rate), work
        return job

    def play(self, seconds):
        for _ in range(round(seconds * 10)):
            for job in list(self.policy.running):
                self.advance(job)
            self.wait(0.1)
            ended = {job for verb, job in self.verdicts if verb is Verb.END} & self.usage.keys()
            if self.pool.get("is_kernels", True) and self.left() < -MARGIN * MIB:
                ended = ended or {max(self.runaways.aimed or self.usage, key=lambda j: j.memory)}
            for job in ended:
                self.lost.append(job)
                self.end(job)

    def advance(self, job):
        (peak, rate), usage = self.peaks[job], self.usage[job]
        self.rates[job] = round(min(rate, 10 * max(peak - usage["memory"] / MIB, 0)), 1)
        is_computing = not self.rates[job] and self.work[job] < math.inf
        usage["runnable"] = int(is_computing or self.rates[job] > 50)
        self.work[job] -= 0.1 * is_computing
        if self.work[job] <= 0:
            self.finished[job] = self.now
            self.end(job)

    def apply(self, job, event):
        job.out_of_room &= event is Event.PREEMPT
        super().apply(job, event)
        self.runaways.update(job)

    def hold(self, chance, size):
        """Start servers and idle programs that hold about so much, and let them settle."""
        count = chance.randint(1, 6)
        origins = chance.choices([Origin.SERVER, Origin.HEAVY], k=count)
        holders = [self.begin(200, size / count, origin=origin) for origin in origins]
        self.play(20)
        return holders


@EITHER_LIMIT
@SEEDS
def test_only_the_leak_is_lost_beside_holders_and_a_server_that_creeps(pool, seed):
    chance, scene = random.Random(seed), Scene(**pool)
    server, *_ = scene.hold(chance, chance.uniform(100, 700))
    scene.peaks[server] = math.inf, chance.choice([0, 0.2, 1])
    scene.play(20)
    leak = scene.begin(chance.choice([10, 60, 400]))
    scene.play(120)
    assert scene.lost == [leak]


@EITHER_LIMIT
@SEEDS
def test_a_tool_finishes_beside_a_server_that_has_leaked_most_of_the_memory(pool, seed):
    chance, scene = random.Random(seed), Scene(**pool)
    rate, size = chance.uniform(4, 20), chance.uniform(700, 850)
    server = scene.begin(rate, origin=Origin.SERVER)
    scene.play(size / rate)
    tool = scene.begin(chance.choice([100, 500]), peak=chance.uniform(250, 400), work=2)
    began = scene.now
    scene.play(120)
    assert scene.lost == [server] and scene.finished[tool] - began < 45


@SEEDS
def test_a_tool_finishes_beside_idle_holders_of_most_of_our_own_limit(seed):
    chance, scene = random.Random(seed), Scene(**OURS)
    scene.hold(chance, 850)
    began, tool = scene.now, scene.begin(200, peak=chance.uniform(100, 200), work=2)
    scene.play(10)
    assert not scene.lost and scene.finished[tool] - began < 4


@EITHER_LIMIT
@SEEDS
def test_small_programs_that_start_together_and_then_idle_all_reach_their_size_soon(pool, seed):
    chance, scene = random.Random(seed), Scene(**pool)
    count = chance.randint(8, 22)
    helpers = [scene.begin(chance.uniform(100, 400), 850 / count) for _ in range(count)]
    scene.play(8)
    assert not scene.lost and all(job.memory >= 849 / count * MIB for job in helpers)


@EITHER_LIMIT
@SEEDS
def test_tools_that_each_fit_all_finish_although_together_they_would_not(pool, seed):
    chance, scene = random.Random(seed), Scene(**pool)
    sizes = [chance.uniform(250, 500) for _ in range(chance.randint(3, 5))]
    tools = [scene.begin(chance.uniform(100, 400), size, work=2) for size in sizes]
    scene.play(40)
    assert not scene.lost and scene.finished.keys() == set(tools)
