import pytest
from pytest import approx

from tests.policy.rules.desk import ASLEEP, Desk
from tests.policy.simulator import GIB, MIB


def period(desk):
    return approx(desk.policy.next_sample(desk.now) - desk.now)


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
    assert period(desk) == 1
    assert [desk.policy.is_stale(desk.now + age) for age in (0.49, 0.51)] == [False, True]


@pytest.mark.parametrize(
    ("usages", "limit", "waits", "seconds"),
    [
        ([{}, ASLEEP], 1, False, 0.25),
        ([{}, {}], 1, False, 0.1),
        ([{"memory": MIB}], 1, False, 0.1),
        ([{}], 1, True, 0.1),
        ([{}], 0, True, 0.25),
    ],
    ids=["calm", "two at work", "one grows", "one waits", "one waits for an admin"],
)
def test_it_measures_more_often_while_a_reading_may_change_a_decision(
    usages, limit, waits, seconds
):
    desk = with_settled_jobs(*usages, limit=limit, strict=True)
    if waits:
        desk.ask()
    assert period(desk) == seconds


def test_it_measures_most_often_while_jobs_start_and_go_straight_to_sleep():
    desk = Desk()
    desk.run(ASLEEP), desk.run()
    assert period(desk) == 0.1
    desk.read(0.09)
    assert period(desk) == 0.025
    desk.read(0.02)
    assert period(desk) == 0.1


def test_but_not_while_jobs_start_beside_ones_that_work_or_were_asleep_already():
    desk = with_settled_jobs({}, ASLEEP)
    desk.read(1)
    desk.run()
    assert period(desk) == 0.1


def test_measuring_takes_a_twentieth_of_a_cpu_or_a_quarter_when_memory_is_short():
    assert period(with_settled_jobs({}, cost=0.1)) == 2
    assert period(with_settled_jobs({}, {}, cost=0.1, room=MIB)) == 0.4


@pytest.mark.parametrize(
    ("usages", "room", "seconds"),
    [
        ([{}, {}], 2 * GIB, 1 / 16),
        ([{}, {}], MIB, 0.05),
        ([{}], MIB, 0.25),
        ([ASLEEP, ASLEEP], GIB, 1 / 16),
        ([ASLEEP, ASLEEP], MIB, 0.05),
        ([ASLEEP], MIB, 0.25),
    ],
)
def test_it_measures_several_times_before_jobs_could_fill_memory(usages, room, seconds):
    assert period(with_settled_jobs(*usages, room=room)) == seconds


def test_a_job_of_unknown_size_is_watched_from_its_start_and_one_of_known_size_is_not():
    desk = Desk(room=MIB)
    desk.run(asked_memory=1)
    assert period(desk) == 0.1
    job = desk.run()
    assert period(desk) == 0.005
    desk.end(job)
    assert period(desk) == 0.1
