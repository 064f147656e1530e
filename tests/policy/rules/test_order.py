import math

import pytest

from governor.core.job import Event, Origin, Slot
from governor.policy.ledger import Obstacle, Resource
from tests.policy.rules.desk import ASLEEP, Desk, running
from tests.policy.simulator import GIB

# Shares


def paused():
    return Desk(0, strict=True)


def test_users_take_turns_and_then_their_terminals():
    desk = paused()
    a1, a2, b1, b2 = (desk.add(terminal=n) for n in (1, 1, 2, 2))
    c1, c2, c3 = (desk.add(uid=2) for _ in range(3))
    assert desk.policy.order() == [a1, c1, b1, c2, a2, c3, b2]


def test_a_weight_multiplies_the_turns():
    desk = paused()
    a1, a2 = desk.add(), desk.add()
    b1, b2, b3, b4 = (desk.add(uid=2, weight=2.5) for _ in range(4))
    assert desk.policy.order() == [a1, b1, b2, b3, a2, b4]


@pytest.mark.parametrize("account", ["uid", "terminal"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"usage": {"runnable": 2, "speed": 0.1}}, {}),
        ({"usage": {"speed": 1}}, {"usage": {"runnable": 1.4, "speed": 0.5}}),
        ({"usage": {"speed": 0.1}}, {"usage": {"runnable": 2}, "weight": 3}),
        ({"usage": {"speed": 0.5}}, {"usage": {"runnable": 2, "speed": 0.8}, "weight": 2}),
        ({"usage": {"runnable": 4}}, {"usage": {"runnable": 9, "speed": 1}}),
    ],
    ids=["fewer CPUs", "less time", "CPUs over weight", "time over weight", "at most the limit"],
)
def test_the_account_that_has_less_goes_next(account, first, second):
    desk = Desk(4, strict=True, others=9)
    desk.run(**first, **{account: 1}), desk.run(**second, **{account: 2})
    desk.read(1)
    earlier, later = desk.add(**{account: 1}), desk.add(**{account: 2})
    assert desk.policy.order() == [later, earlier]


@pytest.mark.parametrize(("ago", "is_forgiven"), [(50, False), (70, True)])
def test_cpu_time_adds_up_and_fades(ago, is_forgiven):
    desk = paused()
    old, new = desk.add(uid=1), desk.add(uid=2)
    for uid, seconds, pause in ((1, 1.35, 0), (1, 1.35, ago), (2, 1, 0)):
        job = desk.run(uid=uid, cpu=50)
        job.cpu += seconds
        desk.end(job)
        desk.now += pause
    assert desk.policy.order() == ([old, new] if is_forgiven else [new, old])


def test_a_job_that_ends_before_it_is_read_has_had_a_turn():
    desk = paused()
    first, second = desk.add(), desk.add(uid=2)
    desk.end(desk.run())
    assert desk.policy.order() == [second, first]


def test_moved_jobs_go_first_and_an_owners_move_can_change_the_terminal():
    desk = paused()
    a, b, c, d, e = (desk.add() for _ in range(5))
    desk.move(e, 2), desk.move(d, 3), desk.change(c, slot=Slot(2, c.order))
    assert desk.policy.order() == [e, d, a, c, b]
    desk.change(a, suspended=True)
    assert desk.policy.order() == [e, d, b, c]
    desk.end(c)
    assert len(desk.policy.shares.users().first().terminals) == 1
    desk.end(a, b, d, e)
    assert not desk.policy.waiting
    assert not (desk.policy.shares.accounts or desk.policy.shares.users())


# Places and the longest wait


def test_a_job_has_its_place_from_its_start_to_its_end():
    desk = Desk()
    a, b, c, d = (desk.ask(at_once=2) for _ in range(4))
    assert running(a, b, c, d) == [True, True, False, False]
    assert desk.reason(c) == "a rule allows 2 such jobs at once"
    assert desk.starts() and desk.starts(at_once=1, at_once_rule=1)
    desk.apply(a, Event.HOLD)
    desk.apply(a, Event.RELEASE)
    assert desk.policy.order() == [a, c, d]
    desk.apply(c, Event.HOLD)
    desk.end(b)
    assert running(a, c, d) == [True, False, True]


def test_a_job_lends_its_place_to_one_job_inside_it_at_a_time():
    desk = Desk()
    outer, stranger = desk.ask(at_once=1), desk.ask(at_once=1)
    between = desk.ask(inside=outer)
    a, b = desk.ask(at_once=1, inside=between), desk.ask(at_once=1, inside=outer)
    innermost = desk.ask(at_once=1, inside=a)
    assert running(a, innermost, b, stranger) == [True, True, False, False]
    desk.end(innermost, a)
    assert running(b, stranger) == [True, False]
    desk.end(outer)
    assert running(stranger) == [False]
    desk.end(b)
    assert running(stranger) == [True]


def test_a_lent_place_counts_once():
    desk = Desk()
    inner = desk.ask(at_once=2, inside=desk.ask(at_once=2))
    assert running(inner, desk.ask(at_once=2), desk.ask(at_once=2)) == [True, True, False]


def test_overdue_jobs_start_one_a_check_and_batch_jobs_are_overdue_only_once_started():
    desk = Desk(0, strict=True, max_time=10)
    submitted, first, second = desk.add(is_batch=True), desk.add(), desk.add()
    ruled, frozen = desk.add(is_batch=True, max_time=20), desk.run(is_batch=True)
    desk.apply(frozen, Event.PREEMPT)
    jobs, started = [first, second, frozen, ruled, submitted], []
    for seconds in (9.5, 0.5, 0.5, 0.5, 1, 7, 1, 9999):
        desk.read(seconds)
        started.append(sum(running(*jobs)))
    assert started == [0, 1, 1, 2, 3, 3, 4, 4]
    assert first.pinned and not submitted.has_run


@pytest.mark.parametrize(("ahead", "starts"), [(200, True), (201, False)])
def test_a_job_passes_only_so_many_that_do_not_fit(ahead, starts):
    desk = Desk(strict=True, room=GIB)
    desk.run(asked_memory=1)
    for _ in range(ahead):
        desk.add(asked_memory=2 * GIB)
    assert desk.starts(asked_memory=1) is starts


@pytest.mark.parametrize("others", [0, 9], ids=["a CPU is free", "one job always runs"])
def test_a_moved_job_starts_first(others):
    desk = Desk(1, strict=True, others=others)
    desk.read(1)
    jobs = desk.add(), desk.add(position=1)
    desk.decide()
    assert running(*jobs) == [False, True]


def test_a_new_resource_is_asked_about_each_job_and_told_once_a_sample_to_keep_itself():
    class Printer(Resource):
        kept = ()

        def obstacle(self, job, now):
            return Obstacle(self, "the printer is busy") if job.program == "lp" else None

        def keep_for(self, job, passed_since):
            self.kept += (passed_since,)

    desk, printer = Desk(), Printer()
    desk.policy.resources.append(printer)
    job = desk.ask(program="lp")
    assert desk.reason(job) == "the printer is busy" and desk.starts()
    desk.read(12)
    assert printer.kept == (math.inf, desk.now - 6)


# Above the limit


def full(limit=2, **options):
    desk = Desk(limit, **options)
    return desk, [desk.run() for _ in range(limit)]


def test_a_user_with_nothing_running_gets_one_job_and_a_moved_one_comes_first():
    desk, _ = full()
    desk.run(ASLEEP, uid=2)
    desk.read()
    jobs = [desk.add(uid=uid, terminal=n, stated_cpus=1) for n, uid in enumerate((2, 2, 3, 3, 3))]
    desk.move(jobs[3], 1), desk.move(jobs[4], 2)
    desk.decide()
    assert running(*jobs) == [True, False, False, True, False]


def test_one_decision_tries_only_so_many_users():
    desk, _ = full()
    jobs = [desk.add(uid=uid) for uid in range(2, 42)]
    desk.decide()
    assert sum(running(*jobs)) == 32


def test_under_a_strict_limit_one_job_that_fits_in_memory_always_runs():
    desk = Desk(2, strict=True, others=9, room=GIB)
    desk.run({"runnable": 0, "speed": 0.1}, asked_memory=1)
    desk.read(0.2, times=2)
    jobs = [desk.add(asked_memory=size, uid=size) for size in (2 * GIB, 2, 3)]
    desk.decide(), desk.decide()
    assert running(*jobs) == [False, True, False]


@pytest.mark.parametrize(
    ("fields", "is_extra"),
    [
        ({}, True),
        ({"command": "brief"}, True),
        ({"command": "long"}, False),
        ({"stated_cpus": 1}, False),
    ],
    ids=str,
)
def test_a_job_that_may_be_brief_is_its_terminals_extra_job(fields, is_extra):
    desk, _ = full()
    desk.know("brief", cpu=2.9), desk.know("long", cpu=3)
    assert desk.starts(**fields) is is_extra


def test_a_batch_job_is_not_brief():
    desk = Desk(1)
    desk.run(is_batch=True)
    assert not desk.starts(is_batch=True)


def test_a_job_that_has_run_is_not_brief():
    desk, _ = full()
    job = desk.run(freeze_after=0)
    desk.apply(job, Event.PREEMPT)
    desk.decide()
    assert running(job) == [False]


def test_of_several_jobs_none_is_extra_unless_the_terminal_has_nothing_running():
    desk, _ = full(4)
    jobs = [desk.add(terminal=terminal) for terminal in (1, 1, 2, 2)]
    desk.decide()
    assert running(*jobs) == [False, False, True, False]


def test_while_a_job_is_frozen_an_idle_terminal_gets_only_a_brief_job():
    desk, _ = full(4)
    desk.apply(desk.run(freeze_after=0), Event.PREEMPT)
    desk.know("long", cpu=9)
    assert desk.starts(terminal=2) and not desk.starts(terminal=2, command="long")


@pytest.mark.parametrize("change", ["nothing", "it sleeps", "it is held", "an exit", "a sleeper"])
def test_a_terminal_gets_another_extra_job_once_the_first_is_no_longer_one(change):
    desk, (first, _) = full()
    extra = desk.ask()
    match change:
        case "nothing":
            desk.read()
        case "it sleeps" | "a sleeper":
            desk.usage[extra if change == "it sleeps" else first] = ASLEEP
            desk.read()
        case "it is held":
            desk.apply(extra, Event.HOLD)
        case "an exit":
            desk.end(first)
    assert desk.starts() is (change != "nothing")


@pytest.mark.parametrize("forced", [{"pinned": True}, {"origin": Origin.HEAVY}])
def test_a_job_that_never_waited_for_a_cpu_does_not_take_the_extra_place(forced):
    desk, _ = full()
    desk.run(**forced)
    assert desk.starts()


def test_the_extra_job_of_a_pool_stays_one_while_that_pool_is_full():
    desk, pool = Desk(8), ("0", 1)
    jobs = [desk.ask(cpu_pool=pool) for _ in range(3)]
    desk.end(desk.run(terminal=2))
    desk.read(2)
    assert running(*jobs) == [True, True, False]
    desk.end(jobs[2], jobs[0])
    assert desk.starts(cpu_pool=pool)


def test_a_programs_extra_jobs_are_bounded_and_builds_get_half_of_them():
    desk, _ = full(4)
    builds = [desk.add(terminal=terminal) for terminal in (2, 3, 4) for _ in range(2)]
    desk.decide()
    assert running(*builds[::2]) == [True, True, False]
    assert desk.starts(program="ld")
    desk.end(*builds[:3:-1])
    lone = [desk.ask(terminal=terminal) for terminal in range(5, 10)]
    desk.read(0.09)
    assert sum(running(*lone)) == 2
    desk.read(0.02)
    assert sum(running(*lone)) == 4


@pytest.mark.parametrize("pool", [None, ("0-3", 4)])
@pytest.mark.parametrize(("jobs", "starts"), [(3, True), (4, True), (5, False)])
def test_after_a_second_other_work_no_longer_keeps_a_brief_job_waiting(jobs, starts, pool):
    desk = Desk(4, others=2)
    desk.read(1)
    for _ in range(jobs):
        desk.run(cpu_pool=pool)
    brief = desk.ask(cpu_pool=pool)
    desk.read(0.9)
    assert running(brief) == [False]
    desk.read(0.1)
    assert running(brief) == [starts]
