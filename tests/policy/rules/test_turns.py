import pytest

from governor.core.job import Event, Origin
from governor.core.workspace import Place
from tests.policy.rules.desk import ASLEEP, Desk, running


def test_an_overload_of_five_seconds_freezes_long_jobs_of_those_who_have_most():
    desk = Desk(2, strict=True)
    jobs = [desk.run(uid=uid, freeze_after=10) for uid in (1, 1, 2)]
    last = desk.run(ASLEEP, uid=3)
    desk.usage[jobs[2]] = ASLEEP
    desk.read(20)
    desk.usage[jobs[2]] = {"runnable": 1}
    desk.read(1), desk.read(4.9)
    assert all(running(*jobs))
    desk.read(0.1)
    assert running(*jobs, last) == [True, False, True, True]


@pytest.mark.parametrize(("limit", "frozen"), [(1.1, True), (1.15, False)])
def test_no_job_is_frozen_if_that_would_leave_much_of_a_cpu_idle(limit, frozen):
    desk = Desk(limit, strict=True)
    desk.run()
    job = desk.run(freeze_after=0)
    desk.read()
    assert running(job) == [not frozen]


@pytest.mark.parametrize(
    "spared",
    [
        {},
        {"freeze_after": 2.1},
        {"pinned": True},
        {"spared_until": 102.1},
        {"preemptible": False},
        {"origin": Origin.HEAVY},
        {"usage": {"listens": True}},
        {"usage": {"typed_at": True}},
        {"usage": {"runnable": 0, "in_io": True}},
    ],
    ids=str,
)
def test_some_jobs_are_not_frozen_even_at_a_limit_of_zero(spared):
    desk = Desk(0, strict=True)
    desk.run()
    job = desk.run(**{"freeze_after": 0} | spared)
    desk.read(2)
    assert running(job) == [bool(spared)]


@pytest.mark.parametrize(
    ("limit", "strict", "left"), [(1, False, 2), (1, True, 1), (0, True, 0)], ids=str
)
@pytest.mark.parametrize("weight", [0.25, 3])
def test_each_user_keeps_one_job_or_under_a_strict_limit_the_machine_does(
    limit, strict, left, weight
):
    desk = Desk(limit, strict, others=9)
    jobs = [desk.run(uid=n // 2, terminal=n, freeze_after=0, weight=weight) for n in range(4)]
    desk.read()
    assert sum(running(*jobs)) == left


def swaps(ran, waited, freeze_after=10, owner=None, strict=True, limit=2, **waiter):
    """Whether a job that waits takes the place of one of a terminal's long jobs."""
    desk = Desk(limit, strict)
    desk.know("long", cpu=9)
    long = [desk.run(freeze_after=freeze_after, uid=(owner or {}).get(n, 1)) for n in range(2)]
    desk.read(ran - waited)
    job = desk.add(**{"terminal": 2, "stated_cpus": 1} | waiter)
    desk.read(waited)
    assert sum(running(job, *long)) == 2
    return job.has_run


def test_a_long_job_gives_its_turn_to_one_that_has_waited():
    assert swaps(ran=11, waited=5) and swaps(ran=11, waited=5, strict=False)
    assert not swaps(ran=11, waited=4.9)
    assert not swaps(ran=9.9, waited=5)


def test_a_turn_lasts_at_least_a_second():
    assert swaps(ran=1, waited=0.5, freeze_after=0)
    assert not swaps(ran=0.9, waited=0.5, freeze_after=0)


def test_a_turn_goes_only_to_a_job_that_is_owed_one_or_has_been_moved():
    assert not swaps(ran=11, waited=5, terminal=1)
    assert swaps(ran=11, waited=5, terminal=1, position=1)
    assert swaps(ran=11, waited=5, uid=2)


def test_a_user_keeps_their_last_job_unless_the_limit_is_strict():
    assert swaps(ran=11, waited=5, owner={0: 2})
    assert not swaps(ran=11, waited=5, owner={0: 2}, strict=False)


def test_no_turn_goes_to_a_job_that_lacks_memory_or_a_user_who_would_have_more():
    assert not swaps(ran=11, waited=5, asked_memory=2**50)
    desk = Desk(3, strict=True)
    desk.run(uid=2, usage={"speed": 2})
    desk.run(freeze_after=0), desk.run(freeze_after=0, usage={"speed": 0.1})
    job = desk.ask(uid=2)
    desk.read(9)
    assert not job.has_run


def test_a_job_is_not_frozen_in_the_decision_that_starts_it():
    desk = Desk(1)
    desk.run(stated_cpus=1, terminal=2)
    job = desk.add(freeze_after=0)
    desk.run(terminal=3, pinned=True)
    desk.read()
    assert running(job) == [True]


def test_only_a_new_sample_freezes_a_job():
    desk = Desk(0, strict=True)
    desk.run()
    desk.read()
    job = desk.run(freeze_after=0)
    desk.now += 1
    desk.decide()
    assert running(job) == [True]


def test_no_job_is_frozen_for_one_that_its_user_has_just_stopped():
    desk = Desk(1, strict=True)
    long, job = desk.run(freeze_after=0), desk.add(uid=2)
    desk.now += 2
    desk.decide = lambda: None
    desk.read()
    for action in desk.policy.decide(desk.now):
        assert action.job is job
        desk.change(job, suspended=True)
    assert job.suspended and running(long) == [True]


@pytest.mark.parametrize(
    ("limit", "fields", "thawed"),
    [
        (1, {}, True),
        (0, {}, False),
        (1, {"freeze_after": 0.5}, False),
        (1, {"held_by_owner": True}, False),
        (0, {"origin": Origin.HEAVY, "freeze_after": 0, "held_by_owner": True}, True),
    ],
    ids=str,
)
def test_a_job_that_was_frozen_only_for_memory_goes_on_whatever_the_load(limit, fields, thawed):
    desk = Desk(limit, strict=True)
    desk.run()
    job = desk.run(**{key: value for key, value in fields.items() if key != "held_by_owner"})
    desk.now += 1
    desk.apply(job, Event.PREEMPT)
    desk.change(job, held_by_owner="held_by_owner" in fields)
    desk.decide()
    assert running(job) == [thawed]


@pytest.mark.parametrize("is_shared", [False, True])
def test_protection_keeps_no_cpu_from_another_user(is_shared):
    desk = Desk(limit=2, strict=True, is_shared=is_shared)
    jobs = [desk.run(freeze_after=1, place=Place(protected=True)) for _ in range(2)]
    waiting = desk.ask(uid=2 if is_shared else 1, terminal=2)
    desk.read(1, times=3)
    assert waiting.has_run == is_shared and sum(running(*jobs, waiting)) == 2
