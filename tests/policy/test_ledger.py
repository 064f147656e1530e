"""The accounts are kept step by step, so they must not drift, whatever happens to the jobs."""

import random

import pytest
from pytest import approx

from governor.core.job import Event, State
from tests.policy.rules.desk import Desk
from tests.policy.simulator import GIB, MIB

FIELDS = {
    "uid": [1, 2],
    "terminal": [1, 2, 3],
    "is_batch": [False, False, True],
    "stated_cpus": [None, None, 0.25, 2],
    "asked_memory": [None, None, GIB, 3 * GIB],
    "at_once": [None, None, 2],
    "weight": [1, 0.25, 3],
    "freeze_after": [600, 0],
    "cpu_pool": [None, None, ("0", 1)],
    "pools": [(), ("slice",)],
}


def act(desk, chance):
    job = chance.choice([None, *desk.usage])
    step = chance.choice(["arrive", "inner", "end", "hold", "work", "read"]) if job else "arrive"
    fields = {name: chance.choice(values) for name, values in FIELDS.items()}
    if step == "arrive":
        desk.ask(**fields)
    elif step == "inner" and job.state is State.RUNNING:
        desk.ask(**fields | {"inside": job, "is_batch": False})
    elif step == "end":
        desk.end(job)
    elif step == "hold":
        release = Event.RELEASE if job.has_run else Event.REQUEUE
        desk.apply(job, release if job.state is State.HELD else Event.HOLD)
        desk.decide()
    elif step == "work":
        desk.usage[job].update(
            runnable=chance.choice([0, 1, 3]), memory=chance.randint(1, 999) * MIB
        )
    else:
        desk.read(chance.choice([0.02, 0.5, 12]))


@pytest.mark.parametrize("seed", range(30))
def test_each_account_is_the_sum_of_its_jobs_and_ends_empty(seed):
    chance = random.Random(seed)
    desk = Desk(chance.choice([1, 4]), strict=seed % 2, room=4 * GIB)
    desk.pools["slice"] = 2 * GIB
    policy = desk.policy
    for _ in range(200):
        act(desk, chance)
        assert sum(policy.cpus.governed.by_pool.values()) == approx(
            sum(map(policy.demand, desk.usage)), abs=1e-4
        )
        for job, keeper in policy.loans.keepers.items():
            assert keeper.inner_cpus == approx(sum(map(policy.demand, job.inner)), abs=1e-6)
        for pool in policy.memory.pools.values():
            assert pool.claimed == approx(sum(each.growth for each in pool.claims.values()), abs=1)
        waiting = {job for job in desk.usage if job.state in (State.QUEUED, State.FROZEN)}
        assert sorted(job.pid for job in policy.order()) == sorted(job.pid for job in waiting)
        assert all(map(desk.reason, waiting))
    desk.end(*desk.usage)
    assert (policy.load(), policy.memory_use()) == (0, (0, 0))
    assert not (policy.shares.accounts or policy.extras.jobs or policy.loans.keepers)
