import math

import pytest

from tests.policy.rules.desk import ASLEEP, Desk, running
from tests.policy.simulator import GIB, MIB

NEEDS = pytest.mark.parametrize(
    "need", [{"stated_cpus": 2}, {"asked_memory": 3 * GIB}], ids=["cpus", "memory"]
)


# Batch jobs that sleep


def sweep(need, count=3, **machine):
    """A sleeping batch job that has what the next ones need. They will sleep too."""
    desk = Desk(2 if "stated_cpus" in need else 99, room=4 * GIB, **machine)
    jobs = [desk.ask(is_batch=True, **need) for _ in range(count)]
    for job in jobs:
        desk.usage[job] = ASLEEP | {"memory": MIB}
    return desk, jobs


@NEEDS
@pytest.mark.parametrize("machine", [{}, {"strict": True}, {"others": 2}], ids=str)
def test_idle_jobs_lend_one_after_another_and_none_lends_during_a_short_wait(need, machine):
    desk, jobs = sweep(need, **machine)
    desk.read(1, times=60)
    counts = [sum(running(*jobs))]
    for _ in range(90):
        desk.read(10)
        counts.append(sum(running(*jobs)))
    assert counts == sorted(counts) and counts[0] == 1
    assert counts.count(2) >= 6 and counts[-1] == 3


@NEEDS
def test_a_job_that_downloads_lends_nothing(need):
    desk, (first, second) = sweep(need, 2)
    for minute in range(60):
        desk.usage[first]["written"] = minute * MIB
        desk.read(10, times=6)
    assert not second.has_run


@NEEDS
def test_a_job_whose_inner_jobs_come_and_go_lends_nothing(need):
    desk, (first, second) = sweep(need, 2)
    for _ in range(10):
        desk.end(desk.run(inside=first))
        desk.read(10, times=6)
    assert not second.has_run


@NEEDS
def test_a_job_that_waits_for_others_lends_at_once_to_each_in_turn_until_it_works_again(need):
    desk, (first, *others) = sweep(need, 4)
    first.waits_until = math.inf
    desk.usage[others[0]]["runnable"] = 2
    desk.read(times=1)
    assert running(*others) == [True, False, False]
    for _ in range(700):
        desk.read(1)
        assert running(*others) == [True, False, False]
    desk.end(others[0])
    desk.read()
    assert running(*others[1:]) == [True, False]
    desk.usage[first]["runnable"], first.waits_until = 1, 0
    desk.read(1, times=3)
    desk.usage[first]["runnable"] = 0
    desk.end(others[1])
    desk.read(1, times=60)
    assert not others[2].has_run


def test_borrowers_that_work_fill_the_lent_cpus_and_no_more():
    desk = Desk(4, strict=True)
    lender = desk.run(ASLEEP, is_batch=True, stated_cpus=4)
    jobs = [desk.ask(is_batch=True) for _ in range(6)]
    lender.waits_until = math.inf
    desk.read(0.5, times=60)
    assert running(*jobs) == [True] * 4 + [False] * 2


def test_the_owner_of_the_idle_job_borrows_first():
    desk, (first, second) = sweep({"stated_cpus": 2}, 2, strict=True)
    other = desk.ask(uid=2)
    first.waits_until = math.inf
    desk.read()
    assert running(second, other) == [True, False]


@NEEDS
def test_nothing_is_lent_at_a_limit_of_zero(need):
    desk, (_, second) = sweep(need, 2)
    desk.policy.set_limits(Desk(0, strict=True).policy.limits)
    desk.read(100, times=3)
    assert not second.has_run


@pytest.mark.parametrize(
    ("waits", "uid", "starts"), [(False, 1, False), (True, 2, False), (True, 1, True)]
)
def test_memory_that_is_in_use_is_lent_only_to_a_job_that_may_be_awaited(waits, uid, starts):
    desk, [first] = sweep({"asked_memory": 3 * GIB}, 1)
    desk.usage[first]["memory"] = 3 * GIB
    second = desk.ask(is_batch=True, asked_memory=3 * GIB, uid=uid)
    desk.read(1, times=5)
    if waits:
        first.waits_until = math.inf
    desk.read(1, times=200)
    assert second.has_run == starts


# Ranks


def launch(desk, launcher=99, count=4, **fields):
    return [desk.ask(launcher=launcher, task=str(n), **fields) for n in range(count)]


@pytest.mark.parametrize("strict", [False, True])
def test_ranks_start_together_and_are_not_frozen_and_launches_go_in_order(strict):
    desk = Desk(2, strict)
    first, second = launch(desk, freeze_after=5), launch(desk, 98)
    for _ in range(30):
        desk.read(1)
        assert all(running(*first)) and not any(running(*second))
    desk.end(*first)
    desk.read()
    assert all(running(*second))
    desk.end(*second)
    assert not desk.policy.activity.ranks.launches


def test_the_jobs_of_one_rank_wait_as_usual():
    desk = Desk(2, strict=True)
    jobs = [desk.ask(launcher=99, task=task) for task in "000011"]
    desk.read(1, times=5)
    assert running(*jobs) == [True, True, False, False, True, False]


def test_a_compiler_starts_while_its_rank_sleeps_and_the_others_spin():
    desk = Desk(2, strict=True)
    first, *_ = launch(desk)
    desk.usage[first] = ASLEEP
    compiler = desk.ask(inside=first, launcher=99, task="0")
    desk.read(1, times=2)
    assert compiler.has_run


def test_a_rank_does_not_wait_for_the_memory_of_the_others():
    assert all(running(*launch(Desk(room=4 * GIB), asked_memory=3 * GIB)))


@pytest.mark.parametrize("uid", [1, 2])
def test_of_two_launches_that_have_started_in_part_the_first_goes_on(uid):
    desk, need = Desk(room=4 * GIB), {"asked_memory": GIB + 500 * MIB}
    used = {"memory": need["asked_memory"]}
    first = [desk.run(used, launcher=99, task="0", **need)]
    second = [desk.run(used, launcher=98, task="0", uid=uid, **need)]
    desk.read(1, times=5)
    second.append(desk.add(launcher=98, task="1", uid=uid, **need))
    first.append(desk.add(launcher=99, task="1", **need))
    desk.read(1, times=20)
    assert running(*first, *second) == [True, True, True, False]
    desk.end(*first)
    desk.read()
    assert all(running(*second))


def test_a_rank_waits_for_the_memory_of_a_later_launch_that_runs_whole():
    desk, need = Desk(room=4 * GIB), {"asked_memory": GIB + 200 * MIB}
    for launcher, task in ((99, "0"), (98, "0"), (98, "1")):
        desk.run({"memory": need["asked_memory"]}, launcher=launcher, task=task, **need)
    desk.read(1, times=5)
    job = desk.ask(launcher=99, task="1", **need)
    desk.read(1, times=20)
    assert not job.has_run


def test_another_users_job_is_no_rank_of_the_launch():
    desk = Desk(1, strict=True)
    desk.run(launcher=99, task="0")
    job = desk.ask(launcher=99, task="1", uid=2)
    desk.read()
    assert not job.has_run
