import pytest
from pytest import approx

from governor.core.job import Event, Origin
from tests.policy.rules.desk import ASLEEP, Desk, running

POOL = ("0,1", 2)


# What a job counts for


def demands(*readings, **fields):
    desk, seen = Desk(), []
    job = desk.run(**fields)
    for seconds, usage in readings:
        desk.usage[job] = usage
        desk.read(seconds)
        seen.append(desk.policy.demand(job))
    return approx(seen, abs=0.01)


def test_demand_follows_the_runnable_threads_smoothly():
    assert demands((0.1, {"runnable": 3}), (0.1, {"runnable": 3})) == [2.26, 2.73]


def test_a_job_that_sleeps_counts_for_nothing_at_once_and_for_a_cpu_when_it_wakes():
    assert demands((0.01, {"runnable": 0, "speed": 0.04}), (0.01, {"runnable": 1})) == [0, 1]


@pytest.mark.parametrize(("speed", "cpus"), [(0.06, 0.37), (0.9, 1), (3, 1)])
def test_a_reading_between_two_of_a_jobs_processes_goes_by_its_cpu_time(speed, cpus):
    assert demands((0.1, {"runnable": 0, "speed": speed})) == [cpus]


def test_a_job_that_changes_its_pool_takes_its_load_with_it():
    desk = Desk()
    job = desk.run(cpu_pool=POOL)
    desk.usage[job]["cpu_pool"] = None
    desk.read()
    assert desk.policy.load() == 1


def test_cpu_time_from_before_a_job_was_thawed_is_not_demand():
    assert demands((0.1, ASLEEP), cpu=50) == [0]


def test_a_job_is_starved_from_when_it_last_got_its_cpu():
    desk = Desk()
    job = desk.run(cpu=50)
    desk.read(1)
    desk.usage[job]["speed"] = 0.14
    desk.read(2)
    assert desk.policy.running[job].fed[0] == desk.now - 2


def test_a_stated_need_counts_while_the_job_does_more_than_poll():
    polling = (0.1, {"runnable": 0, "speed": 0.1})
    assert demands((1, {"runnable": 1}), polling, polling, stated_cpus=3) == [3, 3, 0.14]


@pytest.mark.parametrize(
    ("readings", "cpus"),
    [([4] * 9, 4), ([0] * 9 + [4] * 4, 0), ([0] * 9 + [4] * 7, 4), ([4] * 9 + [0], 4)],
    ids=["lasting", "a blip", "more than a blip", "a gap"],
)
def test_other_work_counts_if_it_lasts(readings, cpus):
    desk = Desk()
    for desk.machine["others"] in readings:
        desk.read(0.045)
    assert desk.policy.load() == cpus


def test_other_work_stops_counting_as_soon_as_it_ends():
    desk = Desk(others=4)
    desk.read(0.01, times=20)
    desk.machine["others"] = 0
    desk.read(0.01, times=2)
    assert desk.policy.load() == 0


# Whether a job fits


@pytest.mark.parametrize(
    ("limit", "wanted", "fits"),
    [(1.36, None, True), (1.34, None, False), (2.36, 2, True), (2.34, 2, False)],
)
def test_a_job_starts_when_about_a_third_of_its_last_cpu_is_free(limit, wanted, fits):
    desk = Desk(limit, strict=True)
    desk.run()
    assert desk.starts(stated_cpus=wanted) is fits


@pytest.mark.parametrize(("limit", "wanted"), [(0.2, None), (2, 8)])
def test_a_job_that_wants_more_than_the_limit_fits_on_an_idle_machine(limit, wanted):
    desk = Desk(limit)
    job = desk.ask(stated_cpus=wanted)
    assert desk.actions[job].reason == "a CPU is free"
    desk.end(job)
    assert desk.policy.load() == 0


@pytest.mark.parametrize(("strict", "started"), [(False, 2), (True, 1)])
@pytest.mark.parametrize("is_heavy", [False, True])
def test_other_work_and_heavy_jobs_take_half_of_the_limit_unless_it_is_strict(
    strict, started, is_heavy
):
    desk = Desk(4, strict, others=0 if is_heavy else 9)
    if is_heavy:
        desk.run({"runnable": 9}, origin=Origin.HEAVY, uid=2)
    desk.read(1)
    jobs = [desk.add() for _ in range(5)]
    desk.decide()
    assert sum(running(*jobs)) == started
    assert desk.policy.load() == approx(9 + started, abs=0.01)


def test_jobs_count_for_no_more_than_their_pool_and_wait_for_it():
    desk = Desk(4, strict=True)
    desk.run({"runnable": 9}, cpu_pool=POOL)
    desk.read(1)
    assert desk.policy.load() == 2
    pinned, behind = desk.ask(cpu_pool=POOL), desk.ask()
    assert desk.reason(pinned) == "the CPUs that it may use are busy"
    assert desk.reason(behind) == "it waits for the jobs ahead of it"
    assert desk.starts(terminal=2)


def test_no_job_passes_an_earlier_one_of_its_terminal_that_waits_for_cpus():
    desk = Desk(3, strict=True)
    desk.run()
    desk.ask(stated_cpus=3)
    assert not desk.starts() and desk.starts(terminal=2)


def test_the_reason_gives_the_load():
    desk = Desk(2, strict=True, others=1)
    desk.read(1)
    desk.run()
    assert desk.reason(desk.ask()) == "load 2.0, 1 of it other work, limit 2"
    desk.machine["others"] = 0
    desk.read(1)
    assert desk.reason(desk.ask(stated_cpus=2)) == "needs 2 CPUs; load 2.0, limit 2"
    paused = Desk(0, strict=True)
    assert paused.reason(paused.ask()) == "the limit is 0"


@pytest.mark.parametrize(
    ("waited", "started_after", "is_kept"), [(9.9, 9, False), (10, 4.9, False), (10, 5.1, True)]
)
@pytest.mark.parametrize("by_hold", [False, True])
def test_cpus_are_kept_for_a_wide_job_once_only_jobs_that_passed_it_are_in_its_way(
    waited, started_after, is_kept, by_hold
):
    desk = Desk(4, strict=True)
    desk.run(ASLEEP)
    first, wide = desk.run(), desk.ask(stated_cpus=4, terminal=2)
    desk.read(started_after)
    desk.run()
    desk.end(first)
    desk.read(waited - started_after)
    assert desk.starts() is not is_kept
    if is_kept:
        assert desk.reason(desk.add(uid=2)) == "the CPUs are kept for a job that needs several"
    desk.apply(wide, Event.HOLD) if by_hold else desk.end(wide)
    assert desk.starts()


def test_cpus_are_not_kept_for_a_job_that_waits_for_its_own_pool():
    desk = Desk(4, strict=True)
    first = desk.run(cpu_pool=("0", 1))
    desk.ask(cpu_pool=("0", 1), terminal=2)
    desk.read(9)
    desk.run(cpu_pool=("0", 1))
    desk.end(first)
    desk.read(2)
    assert desk.starts()


# Batch jobs


def test_a_batch_job_keeps_its_cpu_until_it_has_mostly_slept_for_half_a_minute():
    work, poll = (10, {"runnable": 1}), {"runnable": 0, "speed": 0.04}
    assert demands(work, work, (19, poll), (2, poll), work, is_batch=True) == [1, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("earlier", "after", "cpus"),
    [
        ({}, 9, 0.2),
        ({}, 11, 1),
        ({"cpu": 3}, 9, 1),
        ({"exit_status": 1}, 9, 1),
        ({"removed": True}, 9, 1),
        ({"ended_as": "timed out"}, 9, 1),
        ({"directory": "/elsewhere"}, 9, 1),
        ({"uid": 2}, 9, 1),
        ({"program": "sim 1"}, 9, 1),
        ({"is_batch": False}, 9, 1),
    ],
    ids=str,
)
def test_it_keeps_less_if_jobs_like_it_have_succeeded_with_less(earlier, after, cpus):
    desk = Desk()
    first = desk.run(ASLEEP, **{"is_batch": True, "program": "get 1 ftp://a", "cpu": 0.2} | earlier)
    desk.read(5)
    desk.end(first)
    job = desk.run(ASLEEP, is_batch=True, program="get 22 ftp://b")
    desk.read(after)
    assert desk.policy.demand(job) == cpus


def test_the_cpu_time_of_the_jobs_inside_it_counts_and_one_that_never_ran_shows_nothing():
    desk = Desk()
    first = desk.run(ASLEEP, is_batch=True, cpu=0.1)
    desk.read(5)
    inner = desk.run(inside=first, cpu=0.2), desk.run(inside=first, cpu=0.2)
    desk.end(*inner, first, desk.add(is_batch=True, suspended=True))
    job = desk.run(ASLEEP, is_batch=True)
    desk.read(1)
    assert desk.policy.demand(job) == 0.5


def test_jobs_inside_a_batch_job_use_its_cpus_and_nobody_else_does():
    desk = Desk(4, strict=True)
    outers = [desk.run(ASLEEP, is_batch=True, stated_cpus=2) for _ in range(2)]
    between = desk.run(ASLEEP, inside=outers[1])
    desk.read(99)
    outside = desk.ask(uid=2)
    inner = [desk.ask(inside=outer) for outer in (outers[0], between) for _ in range(3)]
    assert running(outside, *inner) == [False, *[True, True, False] * 2]
    desk.end(inner[3])
    assert running(outside, inner[2], inner[5]) == [False, False, True]
    desk.end(*inner[:3])
    assert (desk.policy.demand(outers[0]), desk.policy.load()) == (2, 4)
    desk.end(outers[1], *inner[4:], between, outside, outers[0])
    assert not (desk.policy.load() or desk.policy.loans.keepers)


@pytest.mark.parametrize(("usage", "starts"), [(ASLEEP, True), ({}, False)])
def test_an_inner_job_that_wants_more_starts_if_its_batch_job_is_waiting(usage, starts):
    desk = Desk(3, strict=True)
    outer = desk.run(usage, is_batch=True, stated_cpus=2)
    desk.run()
    desk.read(1)
    assert running(desk.ask(inside=outer, stated_cpus=3)) == [starts]
    assert not desk.starts(inside=outer, stated_cpus=3)


def test_a_batch_job_lends_no_more_than_the_limit_and_nothing_while_it_is_held():
    desk = Desk(2, strict=True)
    outer = desk.run(ASLEEP, is_batch=True, stated_cpus=9)
    desk.read(1)
    assert running(*(desk.ask(inside=outer) for _ in range(3))) == [True, True, False]
    desk.apply(outer, Event.HOLD)
    assert desk.policy.demand(outer) == 0 and not desk.starts(inside=outer)
    assert desk.policy.load() == 2


def test_a_batch_job_counts_for_no_more_than_it_has_stated():
    assert demands((1, {"runnable": 9}), is_batch=True, stated_cpus=2) == [2]


def test_a_busy_batch_job_lends_the_cpus_that_it_does_not_use():
    desk = Desk(2, strict=True)
    outer = desk.run(is_batch=True, stated_cpus=2)
    assert running(desk.ask(inside=outer), desk.ask(inside=outer)) == [True, False]
