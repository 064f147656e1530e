"""Workspaces' weights and budgets of CPUs, on simulated machines."""

import random

import pytest

from governor.core.workspace import Budget, Kind, Workspace
from tests.policy.simulator import Build, Simulation, Work

SECONDS = 60


def build(seed, cpus, uid=1, program="cc", **settings):
    dice = random.Random(seed)
    works = [Work(dice.uniform(0.2, 2), program=program) for _ in range(2 * SECONDS * cpus)]
    workspace = Workspace(id=f"w{seed}", uid=uid, kind=Kind.SHELL, **settings)
    return Build(works, jobs=2 * cpus + 2, uid=uid, workspace=workspace)


def shares(cpus, builds):
    run = Simulation(cpus, builds).run(until=SECONDS)
    return [run.served[each] / SECONDS / cpus for each in builds]


@pytest.mark.parametrize("cpus", [2, 4, 7, 16])
@pytest.mark.parametrize("weight", [1, 2, 4])
def test_a_favoured_build_gets_its_weight_beside_three_others(cpus, weight):
    got = shares(cpus, [build(0, cpus, weight=weight), *(build(n, cpus) for n in (1, 2, 3))])
    assert got[0] == pytest.approx(weight / (weight + 3), abs=0.05)
    assert max(got[1:]) - min(got[1:]) < 0.05 and sum(got) > 0.97


def test_a_weight_takes_nothing_from_another_user():
    builds = [build(0, 8, weight=50), build(1, 8), build(2, 8, uid=2)]
    assert shares(8, builds)[2] == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(("cpus", "most"), [(2, 1), (8, 1), (8, 3), (16, 4)])
def test_a_budget_is_kept_to_and_used_and_leaves_the_rest_to_others(cpus, most):
    [alone] = shares(cpus, [build(0, cpus, budget=Budget(cpus=most))])
    assert alone * cpus == pytest.approx(most, rel=0.03)
    capped, free = shares(cpus, [build(0, cpus, budget=Budget(cpus=most)), build(1, cpus)])
    assert capped * cpus < 1.03 * most and capped + free > 0.97
