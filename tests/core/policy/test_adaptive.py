import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor.core.job import State, Terms
from governor.core.policy.adaptive import SHUT_OUT_S
from governor.core.policy.demand import Demand
from governor.core.policy.model import Usage
from governor.core.settings import Limits
from tests.core.policy.simulator import GIB, STEP_S, Build, Simulation, Work, check_storm


def works(count, cpu, **options):
    return [Work(cpu, **options) for _ in range(count)]


@pytest.mark.parametrize(
    ("seed", "cpus"), [*((seed, 2) for seed in range(10)), (0, 8), (1, 8), (0, 32), (4, 256)]
)
def test_a_storm_leaves_no_core_idle_and_no_job_behind(seed, cpus):
    assert check_storm(seed, cpus)


@pytest.mark.parametrize("cpus", [1, 2, 16])
def test_a_burst_is_held_to_the_limit_and_an_exit_starts_the_next_job(cpus):
    build = Build(works(4 * cpus, 0.5))
    run = Simulation(cpus, [build]).run()
    assert (run.most_started, run.idle, run.overload) == (cpus, 0, 0)
    assert build.ended == pytest.approx(2.0)
    assert [work.began for work in build.works] == sorted(work.began for work in build.works)


def test_one_builds_long_jobs_are_not_swapped_for_each_other():
    assert Simulation(2, [Build(works(8, 20), jobs=4)]).run().most_started == 2


def test_a_sleeping_job_frees_its_share():
    busy = Work(1)
    Simulation(1, [Build([Work(0.1, sleep=100)]), Build([busy])]).run(until=2)
    assert busy.began <= 3 * STEP_S


@pytest.mark.parametrize("cpus", [2, 64])
def test_users_share_equally_and_then_their_builds(cpus):
    lone = Build(works(40 * cpus, 1), jobs=2 * cpus, uid=1)
    three = [
        Build(works(3 * cpus, 50), uid=2),
        *(Build(works(40 * cpus, 0.5), jobs=cpus, uid=2) for _ in range(2)),
    ]
    run = Simulation(cpus, [*three, lone]).run(until=60)
    assert run.served[lone] / (60 * cpus) == pytest.approx(1 / 2, abs=0.06)
    for build in three:
        assert run.served[build] / (60 * cpus) == pytest.approx(1 / 6, abs=0.06)


def test_a_weight_of_three_gets_three_times_the_share():
    light, heavy = (Build(works(900, 0.5), jobs=8, uid=w, terms=Terms(weight=w)) for w in (1, 3))
    run = Simulation(4, [light, heavy]).run(until=60)
    assert run.served[heavy] / run.served[light] == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize("long", [{}, {"width": 8}, {"preemptible": False}], ids=str)
@pytest.mark.parametrize("builds", [1, 12])
def test_a_new_job_starts_within_ten_seconds_of_any_long_ones(builds, long):
    new = Work(1)
    old = [
        Build(works(2, 1000, **long)) for _ in range(builds if long.get("preemptible", True) else 1)
    ]
    Simulation(2, [*old, Build([new], at=60)]).run(until=80)
    assert new.began - new.arrived <= 10


def test_a_late_job_of_the_same_build_gets_a_turn():
    build = Build([Work(0.1), Work(1000), Work(1000), Work(1)], jobs=3, gap=5)
    Simulation(2, [build]).run(until=30)
    assert build.works[3].began - build.works[3].arrived <= 10


def test_a_lone_wide_job_is_never_pulsed():
    wide = Work(100, width=16)
    Simulation(2, [Build([wide])], others=lambda now: 3 * (now > 5)).run()
    assert wide.freezes == 0


def test_sustained_other_work_freezes_all_but_one_job_and_a_blip_none():
    def others(now):
        return 4 if 10 < now < 12 or now % 1 < 0.15 else 0

    build = Build(works(4, 100))
    run = Simulation(4, [build], others=others).run(until=10)
    assert sum(work.freezes for work in build.works) == 0
    assert len(run.run(until=11).running()) == 1
    assert len(run.run(until=12.4).running()) == 4
    assert sum(work.freezes for work in build.works) == 3


def test_started_jobs_resume_before_new_ones_start():
    started, new = Build(works(2, 3)), Build([Work(1)], at=1)
    run = Simulation(2, [started, new], others=lambda now: 0.3 < now < 1.5).run(until=1.7)
    assert sum(work.freezes for work in started.works) == 1
    assert {build for _, _, build in run.running()} == {started}


def test_other_work_cannot_shut_jobs_out():
    build = Build(works(3, 1))
    run = Simulation(2, [build], others=lambda now: 8).run()
    assert build.works[0].began == pytest.approx(SHUT_OUT_S, abs=1)
    assert run.most_started == 1
    assert build.ended < SHUT_OUT_S + 15


def test_at_a_limit_of_zero_only_the_longest_wait_starts_a_job_one_a_check():
    build = Build(works(3, 100))
    Simulation(2, [build], limits=Limits(0, 100, 5)).run(until=120)
    assert [work.began for work in build.works] == pytest.approx([100, 105, 110], abs=0.1)
    assert sum(work.freezes for work in build.works) == 0


def test_a_serial_build_does_not_wait_at_each_call():
    configure = Build(works(50, 0.025), jobs=1, at=1, gap=0.025)
    Simulation(2, [Build(works(99, 2), jobs=8), Build(works(99, 2), jobs=8), configure]).run(
        until=20
    )
    assert all(work.began == work.arrived for work in configure.works[1:])


def test_many_serial_builds_do_not_shut_out_a_parallel_one():
    parallel = Build(works(999, 1), jobs=8, uid=2)
    serial = [Build(works(999, 0.1), jobs=1) for _ in range(8)]
    run = Simulation(4, [*serial, parallel]).run(until=20)
    assert run.served[parallel] > 0.4 * 4 * 20
    assert run.overload < 0.1 * 4 * 20


@pytest.mark.parametrize(("memory", "size"), [(0.6, 0.4), (3, 1.6), (8, 1.5), (16, 3)])
def test_a_program_not_yet_seen_stays_within_memory(memory, size):
    run = Simulation(8, [Build(works(16, 2, memory=int(size * GIB)))], memory=memory * GIB).run()
    assert run.peak_memory <= memory * GIB


def test_once_a_program_is_known_to_be_small_the_cores_are_used():
    run = Simulation(8, [Build(works(8, 60))], memory=GIB).run(until=40)
    assert len(run.running()) == 8


def test_jobs_that_outgrow_their_programs_past_are_kept_within_memory():
    build = Build(works(8, 0.5) + works(4, 4, memory=2 * GIB), jobs=4)
    assert Simulation(4, [build], memory=6 * GIB).run().peak_memory <= 6 * GIB


@pytest.mark.parametrize(("cpus", "memory", "size"), [(8, 2, 0.9), (4, 1, 0.5)])
def test_small_runs_of_a_program_do_not_lead_its_big_ones_out_of_memory(cpus, memory, size):
    probes = Build(works(3, 0.1), jobs=1)
    big = Build(works(cpus, 4, memory=int(size * GIB)), at=2)
    assert Simulation(cpus, [probes, big], memory=memory * GIB).run().peak_memory <= memory * GIB


def test_a_job_bigger_than_the_machine_gets_its_turn_alone():
    small = Build(works(400, 0.5), jobs=8)
    huge = Build([Work(1, program="ld")], at=1, terms=Terms(memory=100 * GIB))
    Simulation(4, [small, huge], memory=8 * GIB).run()
    [work] = huge.works
    assert work.ended < small.ended
    assert not any(other.began <= work.began < other.ended for other in small.works)


KINDS_OF_PRESSURE = [("io_pressure", "I/O"), ("memory_pressure", "memory")]


@pytest.mark.parametrize(("kind", "name"), KINDS_OF_PRESSURE)
def test_jobs_that_stall_under_pressure_go_on_one_at_a_time(kind, name):
    build = Build(works(12, 1, stalls=True))
    run = Simulation(4, [build])
    setattr(run, kind, 0.8)
    run.run(until=2.5)
    assert run.policy.reason(run.policy.order()[0], run.now) == f"{name} pressure is 80%"
    while run.jobs:
        assert len(run.running()) == 1
        run.step()
    assert max(work.freezes for work in build.works) <= 1


@pytest.mark.parametrize("kind", dict(KINDS_OF_PRESSURE))
def test_pressure_that_no_job_feels_leaves_no_core_idle(kind):
    run = Simulation(4, [Build(works(12, 1))])
    setattr(run, kind, 0.8)
    assert run.run().idle == 0


@pytest.mark.parametrize("kind", dict(KINDS_OF_PRESSURE))
def test_a_user_who_stalls_at_their_own_limit_holds_back_nobody_else(kind):
    confined = Build(works(9, 100, stalls=True), pools=("slice",))
    other = Build(works(900, 0.5), jobs=8, uid=2)
    run = Simulation(4, [confined, other])
    run.free_in_pools = {"slice": 10 * GIB}
    setattr(run, kind, 0.8)
    run.run(until=30)
    assert run.idle < 0.01 * 4 * 30
    assert run.served[other] > 0.45 * 4 * 30


def calls_per_decision(waiting, builds):
    run = Simulation(4, [Build(works(waiting // builds, 0.1), uid=n % 3) for n in range(builds)])
    run.run(until=0.5)
    run.observe = lambda: None  # the simulator's own bookkeeping grows with the queue
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += "simulator" not in frame.f_code.co_filename

    sys.setprofile(count)
    run.run(until=1)
    sys.setprofile(None)
    return calls


@pytest.mark.parametrize("spread", [1, 25], ids=["a build each", "big builds"])
def test_the_cost_of_a_decision_is_flat_in_the_length_of_the_queue(spread):
    assert calls_per_decision(5000, 5000 // spread) < 1.3 * calls_per_decision(100, 100 // spread)


any_work = st.builds(
    Work,
    cpu=st.sampled_from([0.05, 0.5, 5]),
    sleep=st.sampled_from([0, 0, 1]),
    width=st.sampled_from([1, 1, 3]),
    memory=st.sampled_from([GIB // 100, GIB, 9 * GIB]),
    program=st.sampled_from(["cc", "ld"]),
    preemptible=st.booleans(),
)
any_build = st.builds(
    Build,
    works=st.lists(any_work, min_size=1, max_size=5),
    jobs=st.sampled_from([1, 4]),
    uid=st.integers(1, 2),
    at=st.floats(0, 3),
    terms=st.sampled_from([Terms(), Terms(at_once=1), Terms(weight=3)]),
)


@settings(max_examples=40)
@given(st.lists(any_build, min_size=1, max_size=4), st.sampled_from([0.5, 1, 3]), st.integers(0, 3))
def test_any_work_ends_with_every_waiting_job_listed_and_explained(builds, limit, others):
    run = Simulation(2, builds, 4 * GIB, lambda now: others, limits=Limits(limit, 4 * 3600, 1))
    while run.jobs or run.arrivals:
        run.run(until=run.now + 0.5)
        order = run.policy.order()
        assert sorted(job.pid for job in order) == sorted(
            j.pid for j in run.jobs if j.state is not State.RUNNING
        )
        assert all(run.policy.reason(job, run.now) for job in order)
        assert sum(job.launched for job in run.jobs if job.terms.at_once) <= 1
    assert run.policy.load(run.now + 1) == pytest.approx(others)
    assert not (run.policy.demands or run.policy.memory.started or run.policy.shares.rates)


def test_jobs_known_to_begin_with_a_sleep_start_ahead_so_that_no_core_waits_for_them():
    builds = [Build(works(30, 0.3, sleep=0.7), jobs=8) for _ in range(4)]
    run = Simulation(2, builds, memory=8 * GIB).run()
    assert run.now < 1.05 * (0.7 + 120 * 0.3 / 2)
    assert run.most_started <= 12


def test_with_more_builds_than_cpus_they_take_turns_build_by_build():
    builds = [Build([Work(0.25), *works(40, 0.5)][n % 2 :], jobs=8) for n in range(6)]
    run = Simulation(2, builds)
    together = [
        len({build for _, _, build in run.run(until=n / 10).running()}) == 1 for n in range(1, 400)
    ]
    assert sum(together) > 0.6 * len(together)
    assert max(run.served.values()) - min(run.served.values()) < 4


def test_a_scripts_first_call_does_not_wait_behind_parallel_builds():
    script = Build(works(5, 0.025), jobs=1, at=1)
    Simulation(2, [Build(works(9, 20), jobs=8), script]).run(until=5)
    assert script.ended < 1.5


def test_on_a_small_machine_a_small_long_job_does_not_keep_out_a_new_program():
    new = Work(1, program="other")
    Simulation(2, [Build([Work(1000, memory=2**20)]), Build([new], at=200)], memory=GIB / 2).run(
        until=210
    )
    assert (new.began, new.freezes) == (new.arrived, 0)


def test_a_job_that_only_polls_does_not_keep_a_big_one_waiting_for_ever():
    class Poller(Work):
        @property
        def threads(self):
            return int(self.slept % 2 < STEP_S)

    big = Build([Work(1, program="ld")], at=1, terms=Terms(memory=2 * GIB))
    Simulation(2, [Build([Poller(1000)]), big], memory=GIB).run(until=70)
    assert big.ended < 70


def test_a_reading_between_two_of_a_jobs_processes_does_not_free_its_share():
    demand = Demand()
    demand.resume(0, charge=1)
    for now, runnable in ((0.06, 1), (0.12, 0)):
        demand.observe(Usage(runnable, cpu=now), now)
    assert demand.cpus == 1
