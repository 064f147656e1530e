import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from governor.core.job import Event, Origin, State
from governor.core.policy.model import MACHINE, Headroom
from governor.core.policy.runaways import Runaways, Verb
from tests.core.policy.rules.desk import Desk, running
from tests.core.policy.simulator import MIB

ROOM, MARGIN = 1000, 80  # MiB


class Brink(Desk):
    """The policy has all the room that it wants, so only the rules for runaways act."""

    def __init__(self, delay=30.0, last_try=0):
        self.runaways, self.verdicts, self.outside, self.rates = Runaways(), [], 0, {}
        self.runaways.delay, self.last_try = delay, last_try * MIB
        super().__init__()

    def start(self, size, rate=0, busy=False, **fields):
        job = self.run({"runnable": int(busy), "memory": size * MIB}, program="app", **fields)
        self.rates[job] = rate
        self.runaways.update(job)
        self.wait(0.1)
        return job

    def end(self, job):
        self.runaways.remove(job)
        super().end(job)

    def left(self):
        return (ROOM - self.outside) * MIB - sum(u["memory"] for u in self.usage.values())

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            for job in self.policy.running:
                self.usage[job]["memory"] += int(self.rates[job] * MIB / 10)
            self.read(0.1)
            sample = self.policy.sample
            sample.headroom = [
                Headroom(MACHINE, "memory", self.left(), MARGIN * MIB, self.last_try)
            ]
            for verb, job, _ in self.runaways.decide(sample, self.policy.activity):
                self.verdicts.append((verb, job))
                if verb is Verb.STOP:
                    job.out_of_room = True
                    self.apply(job, Event.PREEMPT)
                elif verb not in (Verb.TELL, Verb.ACCUSE) and job.state is State.FROZEN:
                    self.apply(job, Event.ADMIT)
                self.runaways.update(job)

    def said(self, job):
        return [verb.name for verb, about in self.verdicts if about is job]


@pytest.mark.parametrize("rate", [0.5, 2, 60, 1000])
def test_a_leak_is_stopped_at_the_end_of_memory_and_ended_after_the_delay(rate):
    desk = Brink()
    leak = desk.start(ROOM - int(min(rate * 5, 900)) - 1, rate)
    while running(leak) == [True] and desk.left() > -ROOM * MIB:
        desk.wait(0.1)
    assert -max(rate / 10, 12) * MIB <= desk.left() <= 0
    desk.rates[leak] = 0
    desk.wait(29.9)
    assert desk.said(leak) == ["STOP", "ACCUSE"]
    desk.wait(0.4)
    assert desk.said(leak) == ["STOP", "ACCUSE", "END"]


def stopped_leak(desk):
    leak = desk.start(800, 100)
    desk.wait(9)
    assert desk.said(leak)[:1] == ["STOP"]
    return leak


def test_it_is_killed_once_if_it_grows_on():
    desk = Brink(delay=1)
    assert desk.said(stopped_leak(desk)) == ["STOP", "ACCUSE", "END", "KILL"]


def test_memory_that_comes_free_is_used_but_the_delay_does_not_start_afresh():
    desk = Brink()
    desk.outside = 100
    leak = stopped_leak(desk)
    desk.outside = 0
    desk.wait(24)
    assert desk.said(leak)[:5] == ["STOP", "ACCUSE", "RESUME", "STOP", "END"]


def test_a_job_that_needs_only_a_little_more_gets_it_after_the_delay():
    desk = Brink(last_try=60)
    job = stopped_leak(desk)
    desk.rates[job] = 10
    desk.wait(26)
    desk.rates[job] = 0
    desk.wait(100)
    assert desk.said(job) == ["STOP", "ACCUSE", "LAST_TRY"] and desk.left() < -20 * MIB
    desk.rates[job] = 10  # much later, so its owner is told again, and has time again
    desk.wait(20)
    assert desk.said(job)[3:] == ["STOP", "ACCUSE"]


@pytest.mark.parametrize("rate", [1, 60])
def test_a_leak_gets_one_last_try_and_no_second_delay(rate):
    desk = Brink(last_try=60)
    leak = stopped_leak(desk)
    desk.rates[leak] = rate
    while "END" not in desk.said(leak) and desk.left() > -ROOM * MIB:
        desk.wait(0.1)
    assert desk.said(leak) == ["STOP", "ACCUSE", "LAST_TRY", "STOP", "END"]
    assert desk.left() >= -(61 + rate / 10) * MIB


def test_a_steady_job_is_left_alone_however_short_memory_gets():
    desk = Brink(delay=0)
    job = desk.start(100, 200, busy=True)
    desk.wait(3)
    desk.rates[job] = 0.1
    desk.wait(15)
    desk.outside = 500
    desk.wait(30)
    assert desk.said(job) == []


@pytest.mark.parametrize(
    ("size", "fields", "is_runaway"),
    [
        (100, {"busy": True}, False),
        (100, {}, True),
        (30, {"busy": True}, True),
        (100, {"busy": True, "origin": Origin.SERVER}, True),
        (100, {"busy": True, "pipeline": 7}, True),
    ],
    ids=["works", "idles", "is too small", "is a server", "is in its pipeline"],
)
def test_it_is_no_runaway_while_another_job_can_finish_and_make_room(size, fields, is_runaway):
    desk = Brink()
    desk.start(size, **fields)
    leak = desk.start(800, 100, pipeline=7)
    desk.wait(60)
    assert ("END" in desk.said(leak)) is is_runaway


@pytest.mark.parametrize(
    ("delay", "fields", "is_hurried"),
    [(30, {}, True), (30, {"is_batch": True}, False), (math.inf, {}, False)],
)
def test_smaller_work_may_use_the_margin_and_beyond_that_ends_the_runaway(
    delay, fields, is_hurried
):
    desk = Brink(delay)
    leak = stopped_leak(desk)
    tool = desk.start(1, 20, **fields)
    desk.wait(3)
    assert running(leak, tool) == [False, True]
    desk.wait(2)
    assert desk.said(tool) == ["STOP"] and ("END" in desk.said(leak)) is is_hurried
    desk.end(leak)
    desk.wait(0.1)
    assert running(tool) == [True]


@pytest.mark.parametrize(("program", "seconds"), [("app", 3), ("cc", 30)])
def test_with_another_job_at_work_that_takes_a_little_longer_and_for_a_compiler_much(
    program, seconds
):
    desk = Brink()
    desk.start(300, busy=True)
    leak = desk.start(600, 100)
    leak.argv = [program]
    desk.wait(9)
    assert desk.said(leak) == ["STOP", "TELL"]
    desk.start(1, 500)
    desk.wait(seconds - 0.1)
    assert "END" not in desk.said(leak)
    desk.wait(0.5)
    assert "END" in desk.said(leak)


def test_growth_below_an_earlier_peak_counts():
    desk = Brink()
    job = desk.start(900)
    desk.usage[job]["memory"], desk.outside, desk.rates[job] = 10 * MIB, 700, 100
    desk.wait(4)
    assert desk.said(job) == ["STOP", "ACCUSE"]


def test_a_fast_tool_is_not_blamed_for_a_slow_leak():
    desk = Brink()
    leak = desk.start(880, 2)
    desk.wait(10)
    tool = desk.start(1, 500)
    desk.wait(1.5)
    assert desk.said(tool) == ["STOP"] and desk.said(leak)[:3] == ["STOP", "ACCUSE", "END"]


@pytest.mark.parametrize("fields", [{"in_use": True}, {"exempt": True}, {"removed": True}])
def test_some_jobs_are_never_stopped(fields):
    desk = Brink()
    job = desk.start(900, 100, **fields)
    desk.wait(5)
    assert desk.said(job) == []


def test_a_jobs_own_limit_counts_the_jobs_inside_it():
    desk = Brink(delay=math.inf)
    outer = desk.start(50, asked_max_memory=200 * MIB)
    inner = desk.start(150, inside=outer)
    assert desk.verdicts == []
    desk.rates[inner] = 10
    desk.wait(0.2)
    assert desk.verdicts == [(Verb.END_ALL, outer)]


def test_memory_is_read_often_only_while_it_could_soon_be_gone():
    desk = Brink()
    assert desk.runaways.next_sample() is None
    job = desk.start(100, busy=True)
    assert desk.runaways.next_sample() - desk.now > 0.1
    desk.rates[job] = 2200
    desk.wait(0.4)
    assert desk.runaways.next_sample() - desk.now < 0.01


def test_a_job_that_runs_out_beside_a_frozen_runaway_is_not_kept_waiting_for_readings():
    desk = Brink()
    stopped_leak(desk)
    assert desk.runaways.next_sample() - desk.now > 0.05
    tool = desk.start(1, 500)
    while running(tool) == [True]:
        desk.wait(0.1)
    for _ in ("to judge the runaway", "to see that it has gone"):
        assert desk.runaways.next_sample() - desk.now < 0.02
        desk.wait(0.1)


@given(st.lists(st.tuples(st.integers(1, 400), st.sampled_from([2, 60, 300])), max_size=6))
def test_jobs_that_fit_together_are_never_touched_and_the_rest_stay_within_the_margin(jobs):
    desk = Brink(delay=math.inf)
    peaks = {desk.start(1, busy=True): peak for peak, _ in jobs}
    desk.rates = dict(zip(peaks, (rate for _, rate in jobs), strict=True))
    for _ in range(60):
        for job, peak in peaks.items():
            desk.rates[job] = min(desk.rates[job], max(peak - desk.usage[job]["memory"] / MIB, 0))
        desk.wait(0.1)
    assert desk.left() > -(MARGIN + 40 * len(jobs)) * MIB
    assert not desk.verdicts or sum(peaks.values()) > ROOM - 40
