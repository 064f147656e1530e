import random

import pytest

from governor.core.gpu import AUTO, FRESH_S, WHOLE, Ask, Gpu, Reading
from governor.core.job import Event, State
from governor.policy.adaptive import MAX_JOBS_PASSED
from tests.policy.rules.desk import ASLEEP, Desk, running
from tests.policy.simulator import GIB


class Lab(Desk):
    """A desk with GPUs of 16 GiB. It gives a job its GPUs as the registry does."""

    def __init__(self, count, **options):
        self.cards = [Gpu(n, f"GPU-{n}", "", 16 * GIB, 16 * GIB) for n in range(count)]
        self.is_driver_hung = False
        super().__init__(**options)

    def want(self, count=1, memory=WHOLE, visible=None, inside=None, **fields):
        self.now += 0.01
        lenders = (inside.pid, *inside.gpu_ask.lenders) if inside else ()
        ask = Ask(count, memory * GIB if memory > 0 else memory, visible, lenders=lenders)
        job = self.add(gpu_ask=ask, shim_image=1, inside=inside, **fields)
        self.usage[job].update(ASLEEP)
        self.decide()
        return job

    def decide(self):
        if not self.is_driver_hung:
            self.policy.queue.gpus.see(Reading(self.cards, at=self.now))
        super().decide()

    def apply(self, job, event):
        if event is Event.ADMIT and job.lacks_gpus:
            job.gpus = self.policy.queue.gpus.take(job)
            assert job.gpus
        super().apply(job, event)


def indices(*jobs):
    return [job.gpus and job.gpus.indices for job in jobs]


def test_shares_fill_one_gpu_and_leave_the_other_whole():
    lab = Lab(2)
    jobs = lab.want(memory=6), lab.want(memory=6), lab.want(), lab.want(memory=6)
    assert indices(*jobs) == [(0,), (0,), (1,), None]
    assert lab.reason(jobs[3]) == "needs 6.0 GiB on 1 GPU, 4.0 GiB free"


def test_a_share_of_a_cards_full_size_starts_though_the_driver_keeps_some():
    lab = Lab(1)
    lab.cards[0].free, lab.cards[0].unlisted = 14 * GIB, 3 * GIB // 2
    assert running(lab.want(memory=16)) == [True]


def test_an_estimate_that_no_gpu_has_is_tried_on_an_idle_one():
    lab = Lab(1)
    lab.estimates.gpus["big"] = [16 * GIB]
    assert running(lab.want(memory=AUTO, command="big"), lab.want(memory=1)) == [True, False]


def test_an_estimate_waits_for_a_gpu_that_its_peak_fits_on():
    lab = Lab(2)
    lab.cards[1].total = lab.cards[1].free = 80 * GIB
    lab.estimates.gpus["big"] = [40 * GIB]
    first, big = lab.want(), lab.want(memory=AUTO, command="big")
    assert "needs 44.0 GiB on 1 GPU" in lab.reason(big)
    lab.end(first)
    assert indices(big) == [(1,)]


def test_a_gpu_may_be_put_in_mig_mode_while_a_job_has_a_share():
    lab = Lab(2)
    lab.want(memory=1)
    lab.cards[0] = Gpu(0, "GPU-0", "", 0, 0, unusable="is in MIG mode")
    assert indices(lab.want()) == [(1,)]


def test_a_gpu_in_exclusive_mode_is_not_shared():
    lab = Lab(1)
    lab.cards[0].is_exclusive = True
    assert running(lab.want(memory=1), lab.want(memory=1)) == [True, False]


def test_a_job_that_outgrows_its_share_leaves_less():
    lab = Lab(1)
    first = lab.want(memory=2)
    lab.cards[0].used, lab.cards[0].free = {first.pid: 12 * GIB}, 4 * GIB
    assert running(lab.want(memory=5), lab.want(memory=4)) == [False, True]


def test_no_gpu_is_given_on_an_old_reading():
    lab = Lab(1)
    first, second = lab.want(), lab.want()
    lab.is_driver_hung = True
    lab.read(FRESH_S + 1)
    lab.end(first)
    assert "driver" in lab.reason(second)


def test_the_user_with_the_fewest_gpus_is_next_and_equals_take_turns():
    lab = Lab(2)
    ann = [lab.want(uid=1) for _ in range(5)]
    bob = [lab.want(uid=2) for _ in range(3)]
    lab.end(ann[0])
    assert running(ann[2], bob[0]) == [False, True]
    lab.end(bob[0])
    assert running(ann[2], bob[1]) == [False, True]
    cat = lab.want(uid=3)
    lab.end(ann[1])
    assert running(ann[2], cat) == [False, True]


def test_an_admins_move_comes_before_fair_shares():
    lab = Lab(1)
    first, bobs, second = lab.want(), lab.want(uid=2), lab.want()
    lab.move(second, 0)
    lab.end(first)
    assert running(bobs, second) == [False, True]


@pytest.mark.parametrize("is_blind", [False, True], ids=["", "in a container"])
@pytest.mark.parametrize(("count", "memory"), [(2, WHOLE), (1, 8)], ids=["several", "unshared"])
def test_a_big_job_is_passed_only_until_the_jobs_before_it_have_ended(count, memory, is_blind):
    lab = Lab(count)
    old = lab.want(memory=memory)
    big, passer = lab.want(count), lab.want(memory=memory)
    lab.cards[passer.gpus.indices[0]].has_strangers = is_blind
    lab.end(old)
    late = lab.want(memory=memory)
    assert "kept" in lab.reason(late)
    lab.cards[passer.gpus.indices[0]].has_strangers = False
    lab.end(passer)
    assert running(big, late) == [True, False]


def test_no_gpu_stands_idle_for_a_job_that_waits_for_a_stranger():
    lab = Lab(2)
    lab.cards[0].has_strangers = True
    assert running(lab.want(2), lab.want()) == [False, True]


def test_a_gpu_that_is_kept_is_still_lent_to_a_job_inside_its_holder():
    lab = Lab(2)
    old, big, outer = lab.want(), lab.want(2), lab.want()
    lab.end(old)
    inner = lab.want(visible="1", inside=outer)
    assert indices(big, inner) == [None, (1,)]


def test_any_number_of_waiting_gpu_jobs_hold_up_no_other():
    lab = Lab(1, limit=2, strict=True)
    for _ in range(MAX_JOBS_PASSED + 9):
        lab.add(gpu_ask=Ask(), shim_image=1)
    assert lab.starts()


def test_a_job_keeps_neither_a_place_nor_a_gpu_while_it_waits_for_the_other():
    lab = Lab(1)
    holder, ruled = lab.want(), lab.want(at_once=1)
    placed = lab.ask(at_once=1)
    other = lab.want()
    lab.end(holder)
    assert running(ruled, placed, other) == [False, True, True]
    lab.end(other)
    assert "a rule allows" in lab.reason(ruled)
    lab.end(placed)
    assert running(ruled) == [True]


def test_the_longest_wait_skips_the_cpus_but_not_the_gpus_and_holds_up_no_other():
    lab = Lab(1, limit=0, max_time=5)
    jobs = lab.want(), lab.want(), lab.ask()
    lab.read(2, times=6)
    assert running(*jobs) == [True, False, True]


@pytest.mark.parametrize("is_inner", [False, True], ids=["", "nor a job inside it"])
def test_a_gpu_job_is_never_frozen_for_a_turn(is_inner):
    lab = Lab(1, limit=1, strict=True)
    job = lab.want(freeze_after=0)
    if is_inner:
        job = lab.run(inside=job, freeze_after=0)
    lab.usage[job]["runnable"] = 1
    other = lab.ask(uid=2, terminal=2, freeze_after=0)
    lab.read(1, times=30)
    assert running(job, other) == [True, False] and State.FROZEN not in job.spent


def test_a_gpu_job_that_was_frozen_for_memory_does_not_then_wait_for_a_turn():
    lab = Lab(1, limit=1, strict=True)
    job = lab.want(freeze_after=0)
    lab.apply(job, Event.PREEMPT)
    lab.run(uid=2, terminal=2)
    lab.read(times=3)
    assert running(job) == [True]


@pytest.mark.parametrize("seed", range(25))
def test_whatever_happens_no_gpu_is_overbooked_and_every_job_gets_its_turn(seed):
    chance = random.Random(seed)
    lab = Lab(3, limit=chance.choice([2, 100]), max_time=chance.choice([1, 9999]))
    for _ in range(120):
        job, step = chance.choice([None, *lab.usage]), chance.random()
        common = {"uid": chance.randint(1, 3), "at_once": chance.choice([None, None, 2])}
        if not job or step < 0.35:
            visible = chance.choice([None, None, "0,1", "2,1"])
            lab.want(chance.choice([1, 1, 2]), chance.choice([WHOLE, 3, 9]), visible, **common)
        elif step < 0.4:
            lab.ask(**common)
        elif step < 0.75:
            lab.end(job)
        elif step < 0.85:
            release = Event.RELEASE if job.has_run else Event.REQUEUE
            lab.apply(job, release if job.state is State.HELD else Event.HOLD)
        else:
            lab.read(chance.choice([0.1, 2]))
        holders = [job for job in lab.usage if job.gpu_ask and job.has_run]
        for card in lab.cards:
            shares = [
                job.gpus.share or card.total for job in holders if card.uuid in job.gpus.uuids
            ]
            assert sum(shares) <= card.total
        for job in holders:
            allowed = {gpu.index for gpu in Reading(lab.cards).allowed(job.gpu_ask)}
            assert len(allowed & set(job.gpus.indices)) == job.gpu_ask.count
        assert all(lab.reason(job) for job in lab.usage if job.state is State.QUEUED)
    lab.end(*(job for job in lab.usage if job.state is State.HELD))
    while lab.usage:
        lab.read(times=2)
        started = [job for job in lab.usage if job.has_run]
        assert started
        lab.end(*started)
    gpus = lab.policy.queue.gpus
    assert not (gpus.holders or gpus.offers or gpus.fitting or any(gpus.waiting.values()))


@pytest.mark.parametrize("seed", range(10))
def test_a_job_that_wants_every_gpu_gets_them_through_an_endless_stream_of_others(seed):
    chance = random.Random(seed)
    lab, big = Lab(4), None
    for step in range(150):
        while sum(not job.has_run for job in lab.usage) < 6:
            lab.want(memory=chance.choice([WHOLE, 7]), uid=chance.randint(1, 3))
        if step == 10:
            big = lab.want(4, uid=chance.randint(1, 4))
        if big and big.has_run:
            return
        lab.end(chance.choice([job for job in lab.usage if job.has_run]))
    pytest.fail(lab.reason(big))
