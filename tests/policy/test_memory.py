import random

import pytest

from governor.core.job import Terms
from tests.policy.simulator import GIB, MIB, Build, Simulation, Work, works


def python(cpu=0.02, **options):
    return Work(cpu, program="python3", **options)


def after_a_big_run():
    """4 GiB of room, with CPUs to spare, where one run of 3 GiB has ended."""
    return Simulation(100, [Build([python(2, memory=3 * GIB)])], 4 * GIB / 0.95).run()


def waited(work):
    return work.began - work.arrived


def overlap(first, second):
    return first.began < second.ended and second.began < first.ended


# No needless wait


def test_tiny_jobs_run_together_after_a_big_run_of_their_program():
    tiny = Build([python(linger=1) for _ in range(16)])
    after_a_big_run().add(tiny).run()
    assert max(map(waited, tiny.works)) < 0.7  # until the first is seen to stay tiny


def test_a_tiny_server_does_not_hold_up_its_client():
    run, client = after_a_big_run(), python()
    run.add(Build([python(linger=100)]), Build([client], at=run.now + 0.7)).run(until=10)
    assert waited(client) == 0


@pytest.mark.parametrize("program", ["python3", "true"])
def test_a_job_that_holds_memory_and_polls_does_not_hold_up_a_tiny_one(program):
    run, tiny = after_a_big_run(), Work(0.02, program=program)
    holder = python(1, memory=int(2.2 * GIB), linger=100, polls=True)
    run.add(Build([holder]), Build([tiny], at=run.now + 2)).run(until=10)
    assert waited(tiny) == 0


@pytest.mark.parametrize("memory", [8, 16])
def test_one_huge_compile_leaves_the_cores_to_the_small_ones(memory):
    small = works(800, 1, memory=100 * MIB)
    build = Build([*small[:50], Work(20, memory=6 * GIB), *small[50:]], jobs=16)
    run = Simulation(8, [build], memory * GIB).run()
    assert run.peak_memory <= memory * GIB
    assert run.served[build] / run.now > 7.5


def test_once_a_program_is_known_to_be_small_the_cores_are_used():
    run = Simulation(8, [Build(works(8, 60))], memory=GIB).run(until=40)
    assert len(run.running()) == 8


def test_a_job_that_waits_for_memory_does_not_hold_up_those_that_fit():
    holder = Build([Work(1000, memory=3 * GIB)], terms=Terms(memory=3 * GIB))
    big = Work(1, stated={"asked_memory": 3 * GIB})
    small = Build([big, *works(900, 0.5)], jobs=8, at=1)
    run = Simulation(4, [holder, small], 4 * GIB).run(until=100)
    assert not big.began >= 0
    assert run.served[small] > 0.95 * 3 * 99


def test_small_jobs_do_not_pass_a_big_one_for_ever():
    big = Work(1, stated={"asked_memory": 3 * GIB})
    small = Build(works(400, 1.3, memory=GIB // 2), jobs=8, terms=Terms(memory=GIB // 2))
    Simulation(4, [small, Build([big], at=1)], 4 * GIB).run(until=30)
    assert waited(big) < 13


def test_a_job_bigger_than_the_machine_runs_alone():
    huge = Work(1, stated={"asked_memory": 100 * GIB})
    small = Build(works(400, 0.5), jobs=8)
    Simulation(4, [small, Build([huge], at=1)], memory=8 * GIB).run()
    assert huge.ended < small.ended
    assert not any(overlap(huge, other) for other in small.works)


@pytest.mark.parametrize("polls", [False, True])
def test_when_nothing_makes_progress_something_starts_within_ten_seconds(polls):
    holder = Work(1, memory=3 * GIB, linger=1000, polls=polls)
    big = Work(1, stated={"asked_memory": 3 * GIB})
    Simulation(2, [Build([holder]), Build([big], at=1)], 4 * GIB).run(until=30)
    assert 1 < waited(big) < 10


# Staying within memory


@pytest.mark.parametrize(("memory", "size"), [(0.6, 0.35), (3, 1.6), (8, 1.5), (16, 3)])
def test_a_program_not_yet_seen_stays_within_memory(memory, size):
    run = Simulation(8, [Build(works(16, 2, memory=int(size * GIB)))], memory=memory * GIB).run()
    assert run.peak_memory <= memory * GIB


@pytest.mark.parametrize("sleep", [0.05, 0.2, 0.4])
def test_jobs_that_begin_with_a_short_sleep_keep_their_programs_size(sleep):
    run = Simulation(100, [Build([python(1, memory=GIB)])], 2.5 * GIB / 0.95).run()
    run.add(Build([python(1, memory=GIB, sleep=sleep) for _ in range(6)])).run()
    assert run.peak_memory <= 2.5 * GIB


def test_jobs_that_outgrow_their_programs_past_are_kept_within_memory():
    build = Build(works(8, 0.5) + works(4, 4, memory=2 * GIB), jobs=4)
    assert Simulation(4, [build], memory=6 * GIB).run().peak_memory <= 6 * GIB


@pytest.mark.parametrize(("cpus", "memory", "size"), [(8, 2, 0.9), (4, 1, 0.5)])
def test_small_runs_of_a_program_do_not_lead_its_big_ones_out_of_memory(cpus, memory, size):
    probes = Build(works(3, 0.1), jobs=1)
    big = Build(works(cpus, 4, memory=int(size * GIB)), at=2)
    assert Simulation(cpus, [probes, big], memory=memory * GIB).run().peak_memory <= memory * GIB


def test_commands_that_outgrow_their_own_past_are_kept_within_memory():
    def build(memory):
        return Build([Work(2, memory=memory, command=name) for name in "abcd"])

    run = Simulation(4, [build(20 * MIB)], 2 * GIB).run().add(build(GIB)).run()
    assert run.peak_memory <= 2 * GIB


def test_a_job_that_grows_beside_a_busy_one_is_frozen_before_memory_runs_out():
    settled = Work(40, memory=2 * GIB)
    late = Work(4, memory=3 * GIB)
    run = Simulation(2, [Build([settled]), Build([late], at=25)], 4 * GIB).run()
    assert run.peak_memory <= 4 * GIB
    assert (settled.freezes, late.ended > settled.ended) == (0, True)


@pytest.mark.parametrize("seed", range(4))
def test_the_second_build_knows_its_big_files_and_does_not_start_them_together(seed):
    def project():
        chance = random.Random(seed)
        builds = []
        for terminal in range(4):
            names = (f"{terminal}-{n}" for n in range(12))
            files = [Work(chance.uniform(0.4, 1), memory=90 * MIB, command=name) for name in names]
            big = Work(3, memory=1000 * MIB, command=f"big-{terminal}")
            files.insert(chance.randrange(4), big)
            builds.append(Build(files, jobs=8))
        return builds

    run = Simulation(2, project(), 1500 * MIB).run()
    began, second = run.now, project()
    run.add(*second).run()
    everything = [work for build in second for work in build.works]
    big = [work for work in everything if work.memory > GIB / 2]
    assert run.peak_memory <= 1500 * MIB
    assert not any(overlap(a, b) for a in big for b in big if a is not b)
    assert not any(work.freezes for work in everything)
    assert run.now - began < 1.1 * sum(work.cpu for work in everything) / 2
