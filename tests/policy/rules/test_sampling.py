"""Measuring must be often enough to act in time, and seldom enough to cost little."""

import pytest

from governor.core.gpu import Ask
from governor.policy.model import FASTEST_GROWTH
from tests.policy.rules.desk import ASLEEP, Desk
from tests.policy.simulator import GIB, MIB


def period(desk):
    return desk.policy.next_sample(desk.now) - desk.now


def with_settled_jobs(*usages, **options):
    desk = Desk(**options)
    for usage in usages:
        desk.run(usage)
    desk.read(4)
    return desk


def test_with_nothing_running_it_measures_only_while_jobs_wait():
    desk = Desk(0, strict=True)
    assert desk.policy.next_sample(desk.now) is None
    desk.ask()
    assert desk.policy.next_sample(desk.now)
    assert not desk.policy.is_stale(desk.now) and desk.policy.is_stale(desk.now + 1)


@pytest.mark.parametrize(
    ("usages", "limit", "waits", "is_more_often"),
    [
        ([{}, {}], 1, False, True),
        ([{"memory": MIB}], 1, False, True),
        ([{}], 1, True, True),
        ([{}], 0, True, False),
    ],
    ids=["two at work", "one grows", "one waits", "one waits for an admin"],
)
def test_it_measures_more_often_while_a_reading_may_change_a_decision(
    usages, limit, waits, is_more_often
):
    calm = with_settled_jobs({}, ASLEEP, limit=1, strict=True)
    desk = with_settled_jobs(*usages, limit=limit, strict=True)
    if waits:
        desk.ask()
    assert (period(desk) < 0.9 * period(calm)) == is_more_often


def test_it_measures_most_often_while_jobs_start_and_go_straight_to_sleep():
    desk = Desk()
    desk.run(ASLEEP), desk.run()
    usual = period(desk)
    desk.read(0.09)
    assert period(desk) < usual / 2
    desk.read(1)
    desk.run()
    assert period(desk) == pytest.approx(usual)


def test_it_measures_seldom_beside_jobs_that_have_long_slept_unless_another_waits():
    desk = with_settled_jobs(ASLEEP)
    calm = period(with_settled_jobs({}))
    desk.read(1, times=60)
    assert period(desk) > 10 * calm
    desk.ask(gpu_ask=Ask(), shim_image=1)
    assert period(desk) <= calm * 1.001


@pytest.mark.parametrize(("room", "share"), [(100 * GIB, 0.05), (MIB, 0.25)])
def test_measuring_takes_a_small_share_of_a_cpu_however_many_jobs_there_are(room, share):
    assert 0.1 / period(with_settled_jobs({}, {}, cost=0.1, room=room)) <= share * 1.001


@pytest.mark.parametrize("usage", [{}, ASLEEP])
@pytest.mark.parametrize("room", [GIB, 2 * GIB])
def test_it_measures_several_times_before_jobs_could_fill_memory(usage, room):
    assert 4 * period(with_settled_jobs(usage, usage, room=room)) <= room / FASTEST_GROWTH


def test_a_job_of_unknown_size_is_watched_from_its_start_and_one_of_known_size_is_not():
    desk = Desk(room=MIB)
    desk.run(asked_memory=1)
    usual = period(desk)
    job = desk.run()
    assert period(desk) < usual / 10
    desk.end(job)
    assert period(desk) == pytest.approx(usual)
