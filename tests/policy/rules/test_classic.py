"""The parts of the classic policy that its scenes in the simulator do not show."""

from governor.core.job import Event
from governor.core.settings import Limits
from governor.policy.classic import Classic
from tests.policy.rules.desk import Desk, running


def classic(limit, load):
    desk = Desk(load_average=load)
    desk.policy = Classic(Limits(limit, max_time=100, interval=60), desk.estimates)
    desk.read(0)
    return desk


def test_it_shares_the_queues_moves_and_places():
    desk = classic(limit=2, load=2)
    a, b, c, d = desk.ask(at_once=1), desk.ask(at_once=1), desk.ask(), desk.ask()
    desk.move(d, 1)
    assert desk.policy.order() == [d, a, c, b]
    assert desk.reason(a) == "load average 2.00, limit 2"
    assert desk.reason(b) == "a rule allows 1 such jobs at once"
    desk.machine["load_average"] = 0.5
    desk.read(59)
    assert desk.reason(a) == "waits for the next check"
    assert desk.policy.next_sample(desk.now) == desk.now + 1
    desk.read(1)
    assert running(a, b, c, d) == [True, False, False, True]
    desk.end(a, c)
    assert desk.policy.order() == [b]


def test_the_longest_wait_starts_a_job_only_if_the_load_does_not():
    desk = classic(limit=2, load=2)
    first, second = desk.ask(at_once=1), desk.ask(at_once=1)
    desk.machine["load_average"] = 1.5
    desk.read(100)
    assert running(first, second) == [True, False] and not first.pinned
    desk.read(60)
    assert second.pinned
    desk.machine["load_average"] = 2
    desk.read(0)
    third = desk.ask()
    desk.read(100)
    assert third.pinned


def test_running_jobs_are_measured_each_second_and_count_as_one_cpu():
    desk = classic(limit=0, load=0)
    job = desk.run()
    assert (desk.policy.demand(job), desk.policy.next_sample(desk.now)) == (1, desk.now + 1)
    assert desk.policy.is_stale(desk.now) and desk.policy.memory_use() == (0, 0)
    desk.apply(job, Event.HOLD)
    desk.end(desk.run())
    assert (desk.policy.demand(job), desk.policy.next_sample(desk.now)) == (0, None)
    assert desk.reason(desk.ask()) == "the limit is 0"
