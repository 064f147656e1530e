import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from governor.core.job import Event, Origin, State
from governor.core.trend import Trend
from governor.core.workspace import Place
from governor.memory.estimates import Estimates, Run
from governor.memory.runaways import Runaways
from governor.memory.verdicts import Suspect, Verb
from governor.policy.model import MACHINE, Headroom
from tests.policy.rules.desk import Desk, running
from tests.policy.simulator import MIB

ROOM, MARGIN = 1000, 80  # MiB
OURS = {"is_kernels": False}  # the pool is `memory_limit`
SHARED_FATE = {"dies_with_others": frozenset([MACHINE])}


class Brink(Desk):
    """The policy has all the room that it wants, so only the rules for runaways act.

    No kernel kills here, so a job that is left to the kernel grows on.
    """

    def __init__(self, delay=None, **pool):
        self.runaways = Runaways(self.inspect, estimates := Estimates())
        self.runaways.delay, self.pool = delay, pool
        self.verdicts, self.rates, self.facts = [], {}, {}
        self.outside = self.outside_rate = 0
        self.unconfirmed = None  # the job for which an exact reading has been asked
        super().__init__()
        self.proven = estimates.commands

    def inspect(self, job):
        return Suspect(**{"age": job.time_in(State.RUNNING, self.now)} | self.facts[job])

    def start(self, size, rate=0, busy=False, facts=(), **fields):
        usage = {"runnable": int(busy), "memory": size * MIB, "trend": Trend(size * MIB)}
        job = self.run(usage, **{"program": "app"} | fields)
        self.rates[job], self.facts[job] = rate, dict(facts)
        self.runaways.update(job)
        self.wait(0.1)
        return job

    def end(self, job):
        self.runaways.remove(job)
        super().end(job)

    def left(self):
        return int((ROOM - self.outside) * MIB) - sum(u["memory"] for u in self.usage.values())

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            self.outside += self.outside_rate / 10
            for job in self.policy.running:
                usage = self.usage[job]
                usage["memory"] += int(self.rates[job] * MIB / 10)
                usage["trend"].note(usage["memory"], usage["trend"].clock + 0.1)
            self.read(0.1)
            self.judge()
            if self.unconfirmed:  # the exact reading comes at once
                for usage in self.policy.sample.usage.values():
                    usage.trend.note(usage.memory, usage.trend.clock + 0.001)
                self.judge()

    def judge(self):
        sample, left = self.policy.sample, self.left()
        sizes = ROOM * MIB, ROOM * MIB - left, left, left, MARGIN * MIB
        sample.headroom = [Headroom(MACHINE, "memory", *sizes, **self.pool)]
        sample.is_exact_for, self.unconfirmed = self.unconfirmed, None
        for verb, job, *_ in self.runaways.decide(sample, self.policy.activity):
            self.verdicts.append((verb, job))
            if verb is Verb.MEASURE:
                self.unconfirmed = job
            elif verb is Verb.STOP:
                job.out_of_room = True
                self.apply(job, Event.PREEMPT)
            elif verb in (Verb.RESUME, Verb.END, Verb.END_ALL) and job.state is State.FROZEN:
                self.apply(job, Event.ADMIT)
            self.runaways.update(job)

    def until(self, job, verb):
        began = self.now
        while verb not in self.said(job):
            assert self.now < began + 1000, self.said(job)
            self.wait(0.1)
        return self.now - began

    def said(self, job):
        """The aim is left out, since it comes at each sample."""
        return [verb.name for verb, about in self.verdicts if about is job and verb is not Verb.AIM]


def stopped_leak(desk, **options):
    leak = desk.start(100, 100, **options)
    desk.until(leak, "STOP")
    return leak


# The kernel decides


@pytest.mark.parametrize("rate", [4, 60, 1000])
def test_a_leak_is_aimed_at_then_frozen_for_a_tenth_of_its_age_then_left_to_the_kernel(rate):
    desk = Brink()
    leak = desk.start(1, rate)
    while leak not in desk.runaways.aimed:
        desk.wait(0.1)
    assert 0 < desk.left() < 0.2 * ROOM * MIB
    desk.until(leak, "STOP")
    assert -max(rate / 10, 2) * MIB <= desk.left() <= 0
    assert desk.until(leak, "RESUME") == pytest.approx(ROOM / rate / 10, abs=0.25)
    desk.wait(60)
    assert desk.said(leak) == ["STOP", "ACCUSE", "RESUME"] and desk.runaways.aimed == {leak}


@pytest.mark.parametrize(("delay", "age", "seconds"), [(None, 9999, 30), (99, 1, 99), (0, 99, 0)])
def test_the_freeze_has_a_longest_time_unless_someone_has_set_one(delay, age, seconds):
    desk = Brink(delay)
    leak = stopped_leak(desk, facts={"age": age})
    assert desk.until(leak, "RESUME") == pytest.approx(seconds, abs=0.25)


def test_where_a_shell_would_see_a_stop_it_is_only_aimed_at():
    desk = Brink()
    leak = desk.start(100, 100, facts={"may_stop": False})
    desk.wait(30)
    assert desk.said(leak) == [] and desk.runaways.aimed == {leak}


def test_the_aim_is_lowered_when_the_shortage_passes():
    desk = Brink()
    desk.outside = 500
    job = desk.start(100, 100)
    desk.wait(3)
    assert desk.runaways.aimed == {job}
    desk.outside = 0
    desk.wait(0.1)
    assert not desk.runaways.aimed


def test_memory_that_comes_free_is_used_but_the_delay_does_not_start_afresh():
    desk = Brink(10)
    desk.outside = 200
    leak = stopped_leak(desk)
    desk.wait(8)
    desk.outside = 0
    desk.wait(5)
    assert desk.said(leak) == ["STOP", "ACCUSE", "RESUME", "STOP", "RESUME"]


def test_a_short_stall_ends_nothing_and_thrashing_ends_the_job_that_grows():
    desk = Brink(pressure=1.0)
    steady, leak = desk.start(500), desk.start(100, 10)
    desk.wait(35)
    assert desk.said(leak) == []
    desk.pool["thrashes"] = True
    assert desk.until(leak, "END") < 0.5 and desk.said(steady) == []


@pytest.mark.parametrize("may_stop", [True, False])
def test_where_the_kernel_would_kill_others_with_it_we_end_it_in_time(may_stop):
    desk = Brink()
    leak = desk.start(100, 100, facts={**SHARED_FATE, "may_stop": may_stop})
    desk.until(leak, "END")
    assert (Verb.AIM, leak) not in desk.verdicts and desk.left() >= -(MARGIN + 10) * MIB


def test_where_readings_are_slow_it_is_ended_that_much_earlier():
    desk = Brink()
    desk.machine["cost"] = 0.25
    desk.until(desk.start(100, 100, facts=SHARED_FATE), "END")
    assert desk.left() > 0


# Our own limits


def test_at_our_own_limit_it_is_ended_after_an_exact_reading_and_killed_if_it_grows_on():
    desk = Brink(**OURS)
    leak = stopped_leak(desk)
    desk.wait(9)
    assert desk.said(leak) == ["STOP", "ACCUSE", "RESUME", "MEASURE", "END", "KILL"]
    assert (Verb.AIM, leak) not in desk.verdicts


@pytest.mark.parametrize("rate", [2, 20, 80])
def test_a_leak_that_cannot_be_frozen_is_ended_at_our_limit_however_slow(rate):
    desk = Brink(**OURS)
    desk.until(desk.start(900, rate, facts={"may_stop": False}), "END")
    assert desk.left() > -20 * MIB


def test_a_runaway_stays_frozen_while_another_job_is_being_ended():
    desk = Brink(math.inf)
    leak = stopped_leak(desk)
    desk.until(desk.start(2, asked_max_memory=MIB), "END_ALL")
    desk.wait(5)
    assert "RESUME" not in desk.said(leak)


def test_a_jobs_own_limit_counts_the_jobs_inside_it():
    desk = Brink(delay=math.inf)
    outer = desk.start(50, asked_max_memory=200 * MIB)
    inner = desk.start(150, inside=outer)
    assert desk.verdicts == []
    desk.rates[inner] = 10
    desk.wait(0.2)
    assert desk.verdicts == [(Verb.MEASURE, outer), (Verb.END_ALL, outer)]


def test_our_limit_bends_for_what_frozen_jobs_hold_so_that_one_can_finish():
    desk = Brink(**OURS)
    frozen = desk.start(600)
    frozen.suspended = True
    desk.apply(frozen, Event.PREEMPT)
    job = desk.start(1, 100)
    desk.wait(4.4)
    assert desk.left() < -40 * MIB and desk.said(job) == []
    desk.until(job, "END")
    assert desk.left() >= -(MARGIN + 20) * MIB


# Who pays


def test_a_steady_job_is_left_alone_however_short_memory_gets():
    desk = Brink(delay=0, **OURS)
    job = desk.start(100, 200, busy=True)
    desk.wait(3)
    desk.rates[job] = 0.05
    desk.wait(15)
    desk.outside = 500
    desk.wait(30)
    assert desk.verdicts == []


@pytest.mark.parametrize("rate", [5, 500])
def test_a_leak_pays_and_not_a_bigger_job_that_creeps(rate):
    desk = Brink()
    database = desk.start(1, 300)
    desk.wait(2)
    desk.rates[database] = 0.5
    desk.wait(30)
    leak = desk.start(1, rate)
    desk.until(leak, "ACCUSE")
    assert {job for _, job in desk.verdicts} == {leak}


def test_a_fast_tool_is_not_blamed_for_a_slow_leak():
    desk = Brink()
    leak = desk.start(1, 10)
    desk.wait(85)
    tool = desk.start(1, 500)
    desk.wait(1)
    assert desk.said(tool) == [] and desk.runaways.aimed == {leak}


def test_nobody_pays_if_more_goes_to_a_program_that_is_no_job():
    desk = Brink()
    desk.start(100, 10)
    desk.outside_rate = 100
    desk.wait(20)
    assert desk.verdicts == []


def test_growth_below_an_earlier_peak_counts():
    desk = Brink()
    job = desk.start(900)
    desk.usage[job]["memory"], desk.outside = 10 * MIB, 700
    desk.wait(10)
    desk.rates[job] = 100
    assert desk.until(job, "ACCUSE") < 4


def test_a_job_that_is_not_ours_to_choose_gets_only_a_warning():
    desk = Brink()
    job = desk.start(900, 100, facts={"is_ours": False})
    desk.wait(5)
    assert set(desk.verdicts) == {(Verb.WARN, job)}


@pytest.mark.parametrize("word", [{"asked_memory": 600 * MIB}, {"command": "known"}], ids=str)
def test_a_job_within_its_word_is_never_chosen(word):
    desk = Brink()
    desk.proven["known"] = Run(600 * MIB, 1, 1, proven=600 * MIB)
    leak = desk.start(400, 10)
    desk.wait(5)
    desk.start(1, 100, **word)
    desk.wait(5.5)
    assert desk.runaways.aimed == {leak}


def test_if_that_leaves_no_grower_a_job_pays_that_is_over_what_it_has_stated():
    desk = Brink()
    desk.start(100)
    liar = desk.start(600, asked_memory=50 * MIB)
    desk.start(1, 100, asked_memory=500 * MIB)
    desk.wait(4)
    assert desk.runaways.aimed == {liar}
    desk.end(liar)
    desk.outside = 600
    desk.wait(0.5)
    assert not desk.runaways.aimed


def test_a_small_job_does_not_pay_for_a_browser_because_a_bigger_one_keeps_its_word():
    desk = Brink()
    desk.start(1, 60, asked_memory=900 * MIB)
    desk.start(1, 5)
    desk.outside_rate = 40
    desk.wait(9)
    assert not desk.runaways.aimed


def test_a_word_that_is_more_than_the_whole_pool_protects_nothing():
    desk = Brink(**OURS)
    desk.until(desk.start(1, 100, asked_memory=9000 * MIB), "END")
    assert desk.left() > -MARGIN * MIB


@pytest.mark.parametrize(("held", "bends"), [(850, True), (450, False)])
def test_our_limit_bends_while_steady_holders_have_over_half_of_it(held, bends):
    desk = Brink(**OURS)
    desk.outside = held
    desk.until(desk.start(1, 50), "STOP")
    assert (desk.left() <= -MARGIN * MIB) is bends and desk.left() > -(MARGIN + 10) * MIB


# Work beside the job that pays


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
    leak = stopped_leak(desk, pipeline=7)
    desk.wait(60)
    assert ("ACCUSE" in desk.said(leak)) is is_runaway
    assert running(leak) == [is_runaway]


@pytest.mark.parametrize(
    ("delay", "fields", "is_hurried"),
    [(30, {}, True), (30, {"is_batch": True}, False), (math.inf, {}, False)],
)
def test_smaller_work_may_use_the_margin_of_our_limit_and_beyond_that_ends_the_runaway(
    delay, fields, is_hurried
):
    desk = Brink(delay, **OURS)
    leak = stopped_leak(desk)
    tool = desk.start(1, 20, **fields)
    desk.wait(3)
    assert running(leak, tool) == [False, is_hurried]
    desk.wait(2)
    assert ("END" in desk.said(leak)) is is_hurried
    desk.end(leak)
    desk.wait(0.1)
    assert running(tool) == [True]


@pytest.mark.parametrize("frozen_by", ["the end of memory", "the policy"])
def test_it_does_not_wait_for_a_job_that_starves_at_the_end_of_memory(frozen_by):
    desk = Brink()
    desk.start(100, busy=True)
    leak = stopped_leak(desk)
    if frozen_by == "the policy":
        desk.change(leak, out_of_room=False, held_by_owner=True)
        desk.policy.set_limits(Desk(0).policy.limits)
        desk.runaways.update(leak)
    desk.outside = 10
    desk.wait(3)
    assert running(leak) == [False]
    desk.pool["pressure"] = 0.5
    assert desk.until(leak, "SPARE" if frozen_by == "the policy" else "RESUME") < 1.5


def test_memory_is_read_often_only_while_it_could_soon_be_gone():
    desk = Brink()
    assert desk.runaways.next_sample() is None
    job = desk.start(100, busy=True)
    assert desk.runaways.next_sample() - desk.now > 0.1
    desk.rates[job] = 2200
    desk.wait(0.4)
    assert desk.runaways.next_sample() - desk.now < 0.01


JOBS = st.lists(st.tuples(st.integers(1, 400), st.sampled_from([2, 60, 300])), max_size=6)


def grow_to_their_peaks(desk, jobs, seconds):
    """Yield after each sample."""
    peaks = {desk.start(1, busy=True): peak for peak, _ in jobs}
    rates = dict(zip(peaks, (rate for _, rate in jobs), strict=True))
    for _ in range(10 * seconds):
        for job, peak in peaks.items():
            desk.rates[job] = min(rates[job], 10 * max(peak - desk.usage[job]["memory"] / MIB, 0))
        desk.wait(0.1)
        yield


@given(JOBS)
def test_jobs_that_fit_together_are_never_stopped_and_the_rest_stay_within_the_margin(jobs):
    desk = Brink(delay=math.inf)
    assert all(
        desk.left() > -(MARGIN + 40 * len(jobs)) * MIB for _ in grow_to_their_peaks(desk, jobs, 6)
    )
    fits = sum(peak for peak, _ in jobs) <= ROOM - 60
    assert not (fits and any(map(desk.said, desk.usage)))


@given(JOBS)
def test_in_a_pool_of_the_kernels_nothing_is_ended_and_some_job_soon_runs(jobs):
    desk, ran_at = Brink(), math.inf
    for _ in grow_to_their_peaks(desk, jobs, 15):
        if any(running(*desk.usage)):
            ran_at = desk.now
        assert desk.now - ran_at < 2
    assert not {Verb.END, Verb.KILL} & {verb for verb, _ in desk.verdicts}


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_protected_leak_pays_rather_than_leave_the_kernel_to_choose_among_users(is_shared):
    brink = Brink()
    brink.machine["is_shared"] = is_shared
    other = brink.start(500, uid=2 if is_shared else 1)
    leak = brink.start(10, rate=100, place=Place(protected=True))
    brink.wait(10)
    assert ("ACCUSE" in brink.said(leak)) == is_shared and not brink.said(other)
