"""With all queues full, users get their weighted shares, whatever the sizes of their jobs."""

import random
from collections import Counter

import pytest

from governor.core.job import State, Terms
from governor.core.settings import Limits
from governor.core.workspace import Budget, Kind, Workspace
from tests.policy.rules.test_gpus import Lab
from tests.policy.simulator import Build, Simulation, Work

# The machine's CPUs or GPUs, and each user's weight, and the size and seconds of their jobs.
SCENES = [
    (4, [(1, 4, 9), (1, 1, 1)]),
    (4, [(1, 4, 1), (1, 1, 3)]),
    (4, [(0.1, 4, 3), (1, 1, 1)]),
    (2, [(3, 1, 1), (1, 1, 1)]),
    (2, [(1, 1, 6), (1, 1, 0.5), (1, 1, 2)]),
    (8, [(1, 2, 5), (2, 1, 1), (1, 3, 2)]),
]


def assert_fair(served, users):
    total, weights = sum(served), [weight for weight, _, _ in users]
    ratios = [
        got / (total * weight / sum(weights)) for got, weight in zip(served, weights, strict=True)
    ]
    assert max(ratios) < 1.3 and min(ratios) > 1 / 1.3, ratios


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("cpus", "users"), SCENES)
def test_cpus(cpus, users, strict):
    chance = random.Random(0)

    def build(uid, weight, size, seconds):
        stated = {"stated_cpus": size} if size > 1 else {}
        lengths = (seconds * chance.uniform(0.9, 1.1) for _ in range(3000))
        works = [Work(size * each, width=size, stated=stated) for each in lengths]
        return Build(works, jobs=cpus + 4, uid=uid, terms=Terms(weight=weight), batch=True)

    builds = [build(uid, *user) for uid, user in enumerate(users)]
    machine = Simulation(cpus, builds, limits=Limits(cpus, 9999, 1.0, strict))
    machine.run(until=200)
    assert_fair([machine.served[each] for each in builds], users)
    assert sum(machine.served.values()) > 0.8 * cpus * 200


def play(count, users, seconds, scale=1, budgets={}):  # noqa: B006
    """Return the GPU time that each user gets, and the most and fewest GPUs that they held."""
    lab, chance = Lab(count), random.Random(0)
    lengths, served, held = {}, Counter(), {uid: [] for uid in range(len(users))}
    for _ in range(int(seconds / 0.25)):
        for uid, (weight, size, length) in enumerate(users):
            while sum(job.uid == uid and not job.has_run for job in lengths) < max(count, 4):
                job = lab.want(size, uid=uid, weight=weight, workspaces=budgets.get(uid, ()))
                lengths[job] = scale * length * chance.uniform(0.9, 1.1)
        lab.read(0.25 * scale)
        running = [job for job in lengths if job.state is State.RUNNING]
        for uid, each in held.items():
            each.append(sum(job.gpu_ask.count for job in running if job.uid == uid))
            served[uid] += 0.25 * each[-1]
        for job in (job for job in running if lab.now - job.since >= lengths[job]):
            del lengths[job]
            lab.end(job)
    return [served[uid] for uid in held], held


@pytest.mark.parametrize("scale", [1, 600], ids=["seconds", "hours"])
@pytest.mark.parametrize(("count", "users"), SCENES)
def test_gpus(count, users, scale):
    served, _ = play(count, users, 200, scale)
    assert_fair(served, users)
    assert sum(served) > 0.8 * count * 200


def test_users_with_small_jobs_keep_their_halves_and_do_not_take_the_machine_in_turn():
    _, held = play(8, [(1, 1, 10), (1, 1, 10)], 80, scale=600)
    assert {count for each in held.values() for count in each[60:]} == {4}


def test_a_user_whom_a_budget_holds_back_leaves_no_gpu_idle():
    user = Workspace(id="u0", uid=0, kind=Kind.USER, budget=Budget(gpus=1))
    _, held = play(4, [(1, 1, 2), (1, 1, 2)], 20, budgets={0: (user,)})
    assert set(held[0]) == {1} and set(held[1]) == {3}


def test_a_users_small_jobs_do_not_starve_their_big_one_within_a_budget():
    lab, user = Lab(4), (Workspace(id="u1", uid=1, kind=Kind.USER, budget=Budget(gpus=2)),)
    small = [lab.want(workspaces=user) for _ in range(2)]
    big = lab.want(2, workspaces=user)
    for _ in range(4):
        small.append(lab.want(workspaces=user))
        lab.end(*[job for job in small if job in lab.policy.running][:1])
    assert big.has_run


def test_the_queue_lists_gpu_jobs_in_the_order_in_which_they_start():
    lab = Lab(1)
    running = lab.want(uid=1)
    for uid in (1, 1, 1, 2, 2, 3):
        lab.want(uid=uid)
    lab.read(1)
    listed, started = lab.policy.order(), []
    for _ in listed:
        lab.end(running)
        [running] = lab.policy.running
        started.append(running)
        lab.read(1)
    assert started == listed and [job.uid for job in started[:2]] == [2, 3]
