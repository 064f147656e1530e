import statistics
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor.core.job import State, Terms
from governor.core.settings import Limits
from tests.policy.simulator import GIB, Build, Simulation, Work, check_storm, works

SOON = Terms(freeze_after=5)


def strict(load):
    return Limits(load, 4 * 3600, 1.0, strict=True)


def freezes(*builds):
    return sum(work.freezes for build in builds for work in build.works)


@pytest.mark.parametrize(
    ("seed", "cpus"), [*((seed, 2) for seed in range(10)), (0, 8), (1, 8), (0, 32), (4, 64)]
)
def test_a_storm_leaves_no_core_idle_and_no_job_behind(seed, cpus):
    assert check_storm(seed, cpus)["first start"] < 10


# Starting


@pytest.mark.parametrize("cpus", [1, 2, 16])
def test_a_strict_limit_holds_a_burst_and_an_exit_starts_the_next_job(cpus):
    build = Build(works(4 * cpus, 0.5))
    run = Simulation(cpus, [build], limits=strict(cpus)).run()
    assert (run.most_started, run.idle) == (cpus, 0)
    assert build.ended == pytest.approx(2.0)
    assert [work.began for work in build.works] == sorted(work.began for work in build.works)


def test_many_terminals_start_at_most_twice_the_limit():
    assert Simulation(2, [Build(works(4, 0.5)) for _ in range(8)]).run().most_started == 4


@pytest.mark.parametrize("others", [0, 1, 50])
@pytest.mark.parametrize(("pool", "most"), [(None, 5), (("0,1", 2), 3)])
def test_long_jobs_that_come_one_by_one_stay_at_most_one_above_the_limit(others, pool, most):
    build = Build(works(8, 100), jobs=1, cpu_pool=pool)
    run = Simulation(4, [build], others=lambda now: others)
    for turn in range(1, 8):
        run.schedule(build, 2 * turn)
    assert run.run(until=20).most_started == most


def test_long_jobs_from_one_terminal_run_in_order_and_at_most_one_above_the_limit():
    build = Build(works(10, 4))
    run = Simulation(2, [build]).run()
    assert (run.most_started, freezes(build)) == (3, 0)
    assert [work.began for work in build.works] == sorted(work.began for work in build.works)
    assert statistics.mean(work.ended for work in build.works) < 1.1 * 12


def test_a_brief_job_does_not_wait_behind_the_long_ones_of_its_build():
    build = Build([Work(11), Work(11), Work(0.1)])
    Simulation(2, [build]).run()
    assert build.works[2].ended < 0.5


@pytest.mark.parametrize("others", [1, 50])
@pytest.mark.parametrize("cpus", [2, 8])
def test_other_work_does_not_take_a_brief_jobs_place(cpus, others):
    build = Build([*works(cpus, 30), brief := Work(0.1)], jobs=1)
    run = Simulation(cpus, [build], others=lambda now: others)
    for turn in range(1, cpus + 1):
        run.schedule(build, 2 * turn)
    run.run()
    assert brief.began - brief.arrived < 1.2


def test_a_job_known_to_be_long_leaves_the_extra_place_to_a_brief_one():
    def build():
        return Build([*(Work(11, command=name) for name in "abcd"), Work(0.1)])

    again = build()
    Simulation(2, [build()]).run().add(again).run()
    assert again.works[4].began == again.works[4].arrived


@pytest.mark.parametrize("long", [{}, {"width": 8}, {"preemptible": False}], ids=str)
def test_a_new_build_goes_on_beside_long_jobs(long):
    old, new = Build(works(4, 1000, program="sim", **long)), Build(works(8, 0.1), at=60)
    Simulation(2, [old, new]).run(until=80)
    assert new.ended < 75 and not freezes(old)


def test_a_user_with_nothing_running_always_gets_a_job():
    others = [Build(works(4, 1000), uid=uid) for uid in range(2, 12)]
    new = Work(1)
    Simulation(2, [*others, Build([new], at=5)]).run(until=6)
    assert new.began == new.arrived


@pytest.mark.parametrize("builds", [2, 8])
def test_a_serial_build_does_not_wait_at_each_call(builds):
    configure = Build(works(50, 0.025), jobs=1, at=1, gap=0.025)
    Simulation(2, [*(Build(works(99, 2), jobs=8) for _ in range(builds)), configure]).run(until=30)
    waits = [work.began - work.arrived for work in configure.works]
    assert max(waits) < 0.2 and statistics.median(waits) == 0


def test_a_sleeping_job_frees_its_share():
    busy = Work(1)
    Simulation(1, [Build([Work(0.1, sleep=100), busy])], limits=strict(1)).run(until=2)
    assert busy.began <= 0.15


@pytest.mark.parametrize(("jobs", "extras"), [(8, 1), (99, 0)])
def test_other_work_takes_at_most_half_of_the_limit(jobs, extras):
    run = Simulation(8, [Build(works(99, 1), jobs=jobs)], others=lambda now: 50).run(until=10)
    assert len(run.running()) == 4 + extras


def test_under_a_strict_limit_all_other_work_counts_but_one_job_runs():
    build = Build(works(3, 1))
    run = Simulation(2, [build], others=lambda now: 8, limits=strict(2)).run()
    assert (build.works[0].began, run.most_started) == (0, 1)


def test_at_a_limit_of_zero_only_the_longest_wait_starts_a_job_one_a_check():
    build = Build(works(3, 100))
    Simulation(2, [build], limits=Limits(0, 100, 5, strict=True)).run(until=120)
    assert [work.began for work in build.works] == pytest.approx([100, 105, 110], abs=0.3)
    assert not freezes(build)


def test_jobs_pinned_to_a_few_cpus_do_not_leave_the_rest_idle():
    pinned = Build(works(500, 1, width=8), cpu_pool=("0,1", 2))
    free = Build(works(900, 1), jobs=64)
    run = Simulation(16, [pinned, free]).run(until=20)
    assert run.served[free] > 0.97 * 14 * 20
    assert run.served[pinned] > 0.97 * 2 * 20
    assert sum(build is pinned for _, _, build in run.running()) <= 3


def test_a_job_waits_for_the_cpus_that_it_states_and_is_not_passed_for_ever():
    small, wide = Build(works(900, 1), jobs=16), Work(12, width=4, stated={"stated_cpus": 4})
    run = Simulation(4, [small, Build([wide], at=0.5)], limits=strict(4)).run(until=30)
    assert 1 < wide.began < 13
    assert not any(work.began <= wide.began + 1 < work.ended for work in small.works)
    assert run.idle < 4


# Shares and turns


@pytest.mark.parametrize("cpus", [6, 24])
def test_users_share_equally_and_then_their_terminals(cpus):
    lone = Build(works(40 * cpus, 1), jobs=2 * cpus, uid=1)
    three = [Build(works(20 * cpus, 0.5 * n), jobs=cpus, uid=2) for n in (1, 2, 5)]
    run = Simulation(cpus, [*three, lone], limits=strict(cpus)).run(until=30)
    assert run.served[lone] / (30 * cpus) == pytest.approx(1 / 2, abs=0.06)
    for build in three:
        assert run.served[build] / (30 * cpus) == pytest.approx(1 / 6, abs=0.06)


def test_more_terminals_than_cpus_get_equal_time_however_long_their_jobs():
    builds = [Build(works(400, cpu), jobs=4) for cpu in (0.25, 0.5, 1, 2, 3)]
    run = Simulation(2, builds, limits=strict(2)).run(until=100)
    assert [run.served[build] for build in builds] == pytest.approx([40] * 5, rel=0.1)


def test_a_weight_of_three_gets_three_times_the_share():
    light, heavy = (Build(works(900, 0.5), jobs=8, uid=w, terms=Terms(weight=w)) for w in (1, 3))
    run = Simulation(4, [light, heavy]).run(until=60)
    assert run.served[heavy] / run.served[light] == pytest.approx(3, rel=0.15)


def test_before_freeze_after_no_overload_freezes_a_job():
    builds = [Build(works(2, 100, width=4), uid=uid) for uid in (1, 1, 2, 3)]
    Simulation(2, builds, others=lambda now: 8).run(until=120)
    assert not freezes(*builds)


def test_after_freeze_after_a_lasting_overload_comes_down_to_the_limit_and_a_blip_does_not():
    build = Build(works(4, 100), terms=SOON)
    run = Simulation(4, [build], others=lambda now: 4 * (20 < now < 30 or now % 5 < 2))
    run.run(until=20)
    assert not freezes(build)
    assert len(run.run(until=29).running()) == 2
    assert len(run.run(until=33).running()) == 4


def test_after_freeze_after_terminals_take_turns():
    builds = [Build(works(4, 1000), terms=SOON) for _ in range(5)]
    run = Simulation(2, builds).run(until=300)
    assert [run.served[build] for build in builds] == pytest.approx([120] * 5, rel=0.15)


def test_builds_do_not_keep_a_frozen_long_job_waiting():
    long = Build([Work(1000, program="sim")], terms=SOON)
    run = Simulation(2, [long, *(Build(works(999, 1), jobs=8) for _ in range(4))]).run(until=200)
    assert run.served[long] > 0.7 * 2 * 200 / 5


@pytest.mark.parametrize("spared", [{"listens": True}, {"preemptible": False}, {"sleep": 999}])
def test_some_jobs_never_take_turns(spared):
    build = Build(works(2, 1000, **spared), terms=SOON)
    Simulation(2, [build, Build(works(9, 1000))], others=lambda now: 4).run(until=60)
    assert not freezes(build)


def test_a_lone_wide_job_is_never_pulsed():
    wide = Build([Work(100, width=16)], terms=SOON)
    Simulation(2, [wide], others=lambda now: 3 * (now > 5)).run()
    assert not freezes(wide)


@pytest.mark.parametrize("weight", [0.01, 0.25, 1, 3, 100])
def test_an_overload_leaves_each_user_one_job_at_any_weight(weight):
    terms = Terms(freeze_after=5, weight=weight)
    builds = [Build(works(2, 1000, width=4), uid=uid, terms=terms) for uid in (1, 2)]
    run = Simulation(4, builds).run(until=4)
    while run.now < 20:
        run.step()
        assert {build.uid for _, _, build in run.running()} == {1, 2}
    assert len(run.running()) == 2


# Batch jobs


def test_batch_jobs_that_wait_before_they_compute_do_not_all_start():
    sweep = Build(works(40, 1, sleep=4), batch=True)
    assert Simulation(2, [sweep]).run().most_started == 2


def test_such_jobs_leave_another_user_their_share():
    sweep, other = Build(works(40, 5, sleep=4), batch=True), Build(works(99, 1), jobs=2, uid=2)
    served = Simulation(2, [sweep, other]).run(until=30).served
    assert served[other] > max(served[sweep], 0.85 * 30)


def test_batch_jobs_that_stay_asleep_give_up_their_cpus_after_half_a_minute():
    sweep = Build(works(6, 0.01, sleep=999), batch=True)
    Simulation(2, [sweep]).run(until=70)
    assert [work.began for work in sweep.works] == pytest.approx([0, 0, 30, 30, 60, 60], abs=1)


def test_batch_jobs_run_together_once_earlier_ones_have_needed_little():
    sweep = Build(works(40, 0.025, sleep=5), batch=True)
    Simulation(2, [sweep]).run()
    assert sweep.ended < 12


@pytest.mark.parametrize(
    ("stated", "most"),
    [({"stated_cpus": 2}, 1), ({"stated_cpus": 0.25}, 7), ({"asked_memory": 15 * GIB}, 1)],
    ids=str,
)
def test_a_batch_jobs_stated_needs_hold_while_it_sleeps(stated, most):
    sweep = Build(works(most + 2, 0.1, sleep=40, stated=stated), batch=True)
    assert Simulation(2, [sweep], 23 * GIB).run(until=45).most_started == most


@pytest.mark.parametrize("stated", [{"stated_cpus": 2}, {"asked_memory": 15 * GIB}], ids=str)
def test_other_jobs_stated_needs_do_not_since_they_may_be_waiting_for_each_other(stated):
    build = Build(works(3, 0.1, sleep=40, stated=stated))
    assert Simulation(2, [build], 23 * GIB).run(until=20).most_started == 3


# Pressure

KINDS_OF_PRESSURE = [("io_pressure", "I/O"), ("memory_pressure", "memory")]


@pytest.mark.parametrize(("kind", "name"), KINDS_OF_PRESSURE)
def test_jobs_that_stall_under_pressure_go_on_one_at_a_time(kind, name):
    run = Simulation(4, [Build(works(12, 1, stalls=True))])
    setattr(run, kind, 0.8)
    run.run(until=2.5)
    first = run.policy.order()[0]
    assert run.policy.reason(first, run.now) == f"{name} pressure is 80%"
    while run.jobs:
        assert len(run.running()) == 1
        run.step()


@pytest.mark.parametrize("kind", dict(KINDS_OF_PRESSURE))
def test_pressure_that_no_job_feels_leaves_no_core_idle(kind):
    run = Simulation(4, [Build(works(12, 1))])
    setattr(run, kind, 0.8)
    assert run.run().idle == 0


@pytest.mark.parametrize("kind", dict(KINDS_OF_PRESSURE))
def test_a_user_who_stalls_at_their_own_limit_holds_back_nobody_else(kind):
    confined = Build(works(2, 100, stalls=True), pools=("slice",))
    other = Build(works(900, 0.5), jobs=8, uid=2)
    run = Simulation(4, [confined, other])
    run.free_in_pools = {"slice": 10 * GIB}
    setattr(run, kind, 0.8)
    run.run(until=30)
    assert run.idle < 0.01 * 4 * 30
    assert run.served[other] > 0.45 * 4 * 30


# Cost, and any work at all

POLICY_MODULES = ("governor.policy", "governor.memory", "governor.gpus", "sortedcontainers")


def calls_in(action):
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += frame.f_globals["__name__"].startswith(POLICY_MODULES)

    sys.setprofile(count)
    action()
    sys.setprofile(None)
    return calls


def calls_for_short_jobs(*builds, warm_up):
    run = Simulation(4, builds).run(until=warm_up)
    run.add(Build(works(100, 0.1), jobs=8))
    return calls_in(lambda: run.run(until=warm_up + 0.5))


@pytest.mark.parametrize("size", [1, 2], ids=["a terminal each", "big builds"])
def test_the_cost_of_a_decision_is_flat_in_the_length_of_the_queue(size):
    def cost(waiting):
        builds = [Build(works(size, 0.1), uid=n % 3) for n in range(waiting // size)]
        return calls_for_short_jobs(*builds, warm_up=0.2)

    assert cost(3000) < 1.3 * cost(200 * size)


def test_the_cost_of_a_job_is_flat_in_the_number_that_sleep():
    def cost(sleepers):
        return calls_for_short_jobs(Build(works(sleepers, 1, sleep=999)), warm_up=14)

    assert cost(400) < 1.2 * cost(20)


@pytest.mark.parametrize("terminals", [1, 16])
def test_the_cost_of_a_job_is_flat_in_the_number_of_cpus(terminals):
    def cost(cpus):
        each = cpus // terminals
        builds = [
            Build([Work(0.5 + n % 20 / 20) for n in range(6 * each)], jobs=2 * each)
            for _ in range(terminals)
        ]
        run = Simulation(cpus, builds).run(until=1)
        return calls_in(lambda: run.run(until=2)) / cpus

    assert cost(128) < 1.1 * cost(16)


def test_explaining_the_queue_does_not_cost_waiting_times_running_jobs():
    def cost(cpus):
        run = Simulation(cpus, [Build(works(1000 + cpus, 9))]).run(until=0.1)
        return calls_in(lambda: [run.policy.reason(job, run.now) for job in run.policy.order()])

    assert cost(64) < 1.5 * cost(2)


any_work = st.builds(
    Work,
    cpu=st.sampled_from([0.05, 0.5, 5]),
    sleep=st.sampled_from([0, 0, 1]),
    width=st.sampled_from([1, 1, 3]),
    memory=st.sampled_from([GIB // 100, GIB, 9 * GIB]),
    program=st.sampled_from(["cc", "ld"]),
    command=st.sampled_from("abcdef"),
    preemptible=st.booleans(),
    stated=st.sampled_from([{}, {}, {"asked_memory": 9 * GIB}, {"stated_cpus": 8}]),
)
any_build = st.builds(
    Build,
    works=st.lists(any_work, min_size=1, max_size=5),
    jobs=st.sampled_from([1, 4]),
    uid=st.integers(1, 2),
    at=st.floats(0, 3),
    terms=st.sampled_from([Terms(), Terms(at_once=1), Terms(weight=3), Terms(freeze_after=0)]),
    cpu_pool=st.sampled_from([None, None, ("0", 1)]),
    batch=st.booleans(),
)
any_limits = st.builds(
    Limits, st.sampled_from([0.5, 1, 3]), st.just(4 * 3600), st.just(1), st.booleans()
)


@settings(max_examples=40)
@given(st.lists(any_build, min_size=1, max_size=4), any_limits, st.integers(0, 3))
def test_any_work_ends_with_every_waiting_job_listed_and_explained(builds, limits, others):
    run = Simulation(2, builds, 4 * GIB, lambda now: others, limits)
    policy = run.policy
    while run.jobs or run.arrivals:
        run.run(until=run.now + 0.5)
        order = policy.order()
        waiting = [job for job in run.jobs if job.state is not State.RUNNING]
        assert sorted(job.pid for job in order) == sorted(job.pid for job in waiting)
        assert all(policy.reason(job, run.now) for job in order)
        assert sum(job.launched for job in run.jobs if job.terms.at_once) <= 1
    assert not (
        policy.running
        or policy.cpus.governed.by_pool
        or policy.memory.started
        or policy.shares.accounts
    )
