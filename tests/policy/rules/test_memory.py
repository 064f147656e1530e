import pytest
from pytest import approx

from governor.core.job import Event, Origin
from tests.policy.rules.desk import ASLEEP, Desk, running
from tests.policy.simulator import GIB, MIB


def holding(mebibytes, **usage):
    return {"runnable": 1, "memory": int(mebibytes * MIB), **usage}


def reserved(desk):
    return approx(desk.policy.memory_use()[1] / MIB, abs=1)


def room_of(mebibytes, **options):
    """A desk whose program `cc` is typically tiny, so that no guess is added to its claims."""
    desk = Desk(room=mebibytes * MIB, **options)
    desk.estimates.programs[1, "cc"] = [1]
    return desk


def settled(desk, mebibytes, **fields):
    job = desk.run(holding(mebibytes), **fields)
    desk.read(1), desk.read(3)
    return job


# Claims


@pytest.mark.parametrize(
    ("room", "fields", "claim"),
    [
        (9000, {"asked_memory": 300 * MIB, "command": "known"}, 300),
        (9000, {"command": "known"}, 550),
        (9000, {"program": "typical"}, 1100),
        (1000, {"program": "typical"}, 800),
        (9000, {}, 1024),
        (1000, {}, 200),
        (1000, {"asked_memory": 9 * GIB}, 1000),
    ],
    ids=str,
)
def test_a_new_job_reserves_what_it_is_expected_to_need(room, fields, claim):
    desk = Desk(room=room * MIB)
    desk.know("known", 500 * MIB)
    desk.estimates.programs[1, "typical"] = [1, 1000 * MIB, 2000 * MIB]
    job = desk.run(**fields)
    assert reserved(desk) == claim
    desk.apply(job, Event.HOLD)
    assert reserved(desk) == 0


@pytest.mark.parametrize(
    ("room", "seconds", "fields", "claim"),
    [
        (9000, 10, {}, 300),
        (9000, 100, {}, 30),
        (9000, 0.1, {}, 380),
        (9000, 0.1, {"origin": Origin.HEAVY}, 0),
        (9000, 10, {"asked_memory": 99 * MIB}, 300),
        (9000, 100, {"asked_memory": 150 * MIB}, 50),
        (9000, 100, {"program": "unseen"}, 924),
        (400, 10, {}, 220),
        (120, 100, {}, 10),
    ],
    ids=str,
)
def test_a_growing_job_reserves_a_multiple_of_its_size_if_it_could_soon_take_that(
    room, seconds, fields, claim
):
    desk = room_of(room)
    desk.run(holding(100), **fields)
    desk.read(seconds)
    assert (desk.policy.memory_use()[0], reserved(desk)) == (100 * MIB, claim)


def test_only_the_biggest_few_reserve_that_much():
    desk = room_of(9000)
    desk.run(holding(10), asked_memory=10 * MIB)
    for size in (50, 100, 100, 100, 100):
        desk.run(holding(size))
    desk.read(10)
    assert reserved(desk) == 4 * 300 + 5


@pytest.mark.parametrize(
    ("grew_for", "usage", "seconds", "is_settled"),
    [
        (1, holding(104), 2.9, False),
        (1, holding(104), 3, True),
        (1, holding(106), 3, False),
        (1, holding(100, **ASLEEP), 0.4, False),
        (1, holding(100, **ASLEEP), 0.5, True),
        (0.125, holding(100, **ASLEEP), 0.25, False),
        (1, holding(100, in_io=True, **ASLEEP), 1, False),
    ],
)
def test_a_job_that_has_stopped_growing_reserves_nothing(grew_for, usage, seconds, is_settled):
    desk = room_of(9000)
    job = desk.run(holding(100))
    desk.read(grew_for)
    desk.usage[job] = usage
    desk.read(seconds)
    assert (reserved(desk) == 0) is is_settled
    desk.read(0.001)
    assert len(desk.estimates.programs[1, "cc"]) == 1 + is_settled


@pytest.mark.parametrize(
    ("fields", "claim"),
    [
        ({"command": "slow"}, 120),
        ({"command": "quick"}, 0),
        ({"command": "small"}, 0),
        ({"asked_memory": 200 * MIB}, 100),
    ],
    ids=str,
)
def test_unless_it_has_yet_to_reach_a_known_peak(fields, claim):
    desk = room_of(9000)
    desk.know("slow", 200 * MIB, 2.1), desk.know("quick", 200 * MIB, 1.9)
    desk.know("small", 109 * MIB, 99)
    settled(desk, 100, **fields)
    assert reserved(desk) == claim


def test_a_run_is_learnt_when_it_ends():
    desk = room_of(9000)
    desk.end(settled(desk, 100, command="a"))
    assert desk.estimates.commands == {"a": (100 * MIB, 4, 4, 100 * MIB)}


# Starting


def test_a_job_waits_until_it_fits_in_each_of_its_pools_and_an_exit_makes_room_at_once():
    desk = room_of(9000)
    desk.pools["slice"] = 1000 * MIB
    big, _ = settled(desk, 600, pools=("slice",)), settled(desk, 100, pools=("slice", "unread"))
    job = desk.ask(asked_memory=900 * MIB, pools=("slice",))
    assert desk.reason(job) == "needs 900 MiB of memory, 300 MiB free"
    assert desk.starts(asked_memory=900 * MIB)
    desk.end(big)
    assert running(job) == [True] and desk.policy.memory_use()[0] == 100 * MIB


@pytest.mark.parametrize(
    ("free", "size", "pools", "starts"),
    [(-17, 32, (), True), (-19, 32, (), False), (0, 33, (), False), (0, 1, ("slice",), False)],
)
def test_a_tiny_job_may_use_half_of_the_machines_reserve(free, size, pools, starts):
    desk = room_of(500 + free, reserve=100 * MIB)
    desk.pools["slice"] = 500 * MIB
    settled(desk, 500, pools=pools)
    assert desk.starts(asked_memory=size * MIB, pools=pools) is starts


def test_a_job_that_has_outgrown_tiny_may_not():
    desk = room_of(540, reserve=100 * MIB)
    settled(desk, 500)
    job = desk.run(holding(40))
    desk.read(1)
    assert running(job) == [False]


def test_an_unknown_job_is_tried_if_nothing_else_is_growing():
    desk = Desk(room=1000 * MIB)
    settled(desk, 900, program="other")
    desk.run(asked_memory=9 * MIB)
    first, second = desk.ask(), desk.ask()
    assert running(first, second) == [True, False]
    assert desk.reason(second) == "needs 200 MiB of memory (a guess), 0 MiB free"


@pytest.mark.parametrize(
    ("usage", "is_worth_waiting_for"),
    [
        ({"speed": 0.26}, True),
        ({"speed": 0.24}, False),
        ({"speed": 0.14}, True),
        ({"runnable": 0, "speed": 0.14}, False),
        ({"runnable": 0, "in_io": True}, True),
    ],
    ids=["works", "polls", "is starved", "idles", "waits for a disk"],
)
def test_a_job_waits_only_for_jobs_that_have_made_progress_lately(usage, is_worth_waiting_for):
    desk = room_of(1000)
    desk.run(usage)
    job = desk.ask(asked_memory=GIB)
    desk.read(0.5, times=15)
    assert running(job) == [False]
    desk.read(0.5)
    assert running(job) == [not is_worth_waiting_for]


def test_a_burst_of_work_is_not_progress():
    desk = room_of(1000)
    job = desk.run(ASLEEP)
    desk.read(9)
    for desk.usage[job] in ({"runnable": 1}, *[ASLEEP] * 9):
        desk.read(0.1)
    assert desk.starts(asked_memory=GIB)


def test_a_job_that_works_again_is_waited_for_again():
    desk = room_of(1000)
    job = desk.run(ASLEEP)
    desk.read(9)
    desk.usage[job] = {"runnable": 1}
    desk.read(1)
    assert not desk.starts(asked_memory=GIB)


def test_a_job_does_not_wait_for_jobs_in_other_pools_or_around_it():
    desk = room_of(9000)
    desk.pools["slice"] = 100 * MIB
    desk.read()
    outer = desk.run(asked_memory=8000 * MIB)
    between = desk.run(inside=outer, asked_memory=1)
    assert desk.starts(asked_memory=200 * MIB, pools=("slice",))
    assert desk.starts(asked_memory=99 * GIB, inside=between)
    desk.run(asked_memory=1)
    assert desk.starts(asked_memory=8 * GIB, inside=between)
    outer.outer = between.pid  # its own outer job has ended, and that pid has been reused
    assert not desk.starts(asked_memory=9 * GIB, inside=between)


@pytest.mark.parametrize(
    ("old", "wanted", "waited", "is_kept"),
    [(100, 800, 10, True), (100, 800, 9.9, False), (300, 800, 10, False), (0, 2000, 10, True)],
)
def test_memory_is_kept_for_a_big_job_once_only_jobs_that_passed_it_are_in_its_way(
    old, wanted, waited, is_kept
):
    desk = room_of(1000)
    if old:
        desk.run(asked_memory=old * MIB)
    first, big = desk.run(asked_memory=300 * MIB), desk.ask(asked_memory=wanted * MIB)
    desk.read(1, times=9)
    passer = desk.run(holding(100), asked_memory=300 * MIB)
    desk.end(first)
    desk.read(waited - 9)
    assert desk.starts(asked_memory=100 * MIB) is not is_kept
    desk.end(passer)
    assert running(big) == [old < 300]


def test_memory_is_kept_for_one_job_at_a_time():
    desk = room_of(1000)
    desk.run(asked_memory=100 * MIB)
    first = desk.run(asked_memory=300 * MIB)
    big = [desk.ask(asked_memory=800 * MIB) for _ in range(2)]
    desk.read(1, times=9)
    passer = desk.run(asked_memory=300 * MIB)
    desk.end(first)
    desk.read(1)
    desk.end(passer)
    assert running(*big) == [True, False]


# Freezing


def test_the_biggest_growing_job_goes_on_and_the_others_wait_for_it():
    desk = room_of(1000)
    small, big, tiny = (desk.run(holding(size)) for size in (100, 200, 1))
    desk.read(5)
    assert running(small, big, tiny) == [False, True, True]
    desk.policy.set_limits(Desk(1).policy.limits)
    assert desk.reason(small) == "needs 302 MiB of memory (a guess), 96 MiB free"
    desk.end(big)
    assert running(small) == [True]


def test_that_also_holds_for_jobs_that_grow_slowly_and_use_no_cpu():
    desk = room_of(1200)
    sizes = {desk.run(holding(size, **ASLEEP)): size for size in (2, 1)}
    for _ in range(200):
        for job in desk.policy.running:
            sizes[job] += 4
            desk.usage[job] = holding(sizes[job], **ASLEEP)
        desk.read(0.1)
    assert max(sizes.values()) > 800 and min(sizes.values()) < 240


def test_a_job_that_is_frozen_stays_so_when_smaller_ones_have_been_served():
    desk = room_of(1000)
    jobs = [desk.run(holding(size)) for size in (200, 100, 1, 1, 1, 1)]
    desk.read(5)
    desk.decide()
    assert running(*jobs) == [True, False, True, True, True, True]


def test_while_a_job_is_frozen_only_jobs_of_known_or_negligible_size_start():
    desk = room_of(1000)
    desk.estimates.programs[1, "ld"] = [20 * MIB]
    desk.run(holding(100)), desk.run(holding(200))
    for _ in range(2):
        desk.read(1)
        assert desk.starts(asked_memory=20 * MIB) and desk.starts()
        assert not desk.starts(program="ld")


@pytest.mark.parametrize(
    ("other", "free", "fields", "goes_on"),
    [
        (500, 11, {}, True),
        (500, 9, {}, False),
        (500, 9, {"preemptible": False}, True),
        (1, 9, {}, True),
        (2, 9, {}, False),
    ],
    ids=str,
)
def test_the_only_growing_job_is_frozen_just_before_memory_runs_out(other, free, fields, goes_on):
    desk = room_of(other + 100 + free)
    settled(desk, other)
    job = desk.run(holding(100), **fields)
    desk.read(1)
    assert running(job) == [goes_on]


def test_memory_is_not_kept_for_a_job_the_moment_that_it_is_frozen():
    desk = room_of(1000)
    old = desk.run(holding(90))
    desk.read(1, times=20)
    desk.run(holding(200))
    desk.usage[old] = holding(100)
    desk.read(1)
    assert running(old) == [False] and desk.starts(asked_memory=50 * MIB)


def test_a_job_that_has_stopped_growing_or_has_yet_to_be_seen_is_not_frozen():
    desk = room_of(1000)
    jobs = settled(desk, 100, asked_memory=900 * MIB), desk.run(asked_memory=900 * MIB)
    desk.read()
    assert all(running(*jobs))


# Work that may have a deadline


def beside_a_leak(leak=600, **fields):
    desk = room_of(1000)
    desk.estimates.programs[1, "app"] = [1]
    desk.run(holding(leak), **{"program": "app"} | fields)
    desk.read(1)
    return desk


@pytest.mark.parametrize(
    ("leak", "fields", "size", "goes_on"),
    [
        ({}, {"program": "app"}, 250, True),
        ({}, {"program": "app"}, 310, False),
        ({"program": "cc"}, {"program": "app"}, 250, True),
        ({}, {}, 250, True),
        ({"program": "cc"}, {}, 250, False),
        ({"is_batch": True}, {"is_batch": True}, 250, False),
        ({"is_batch": True}, {}, 250, True),
        ({}, {"program": "app", "asked_memory": 390 * MIB}, 380, True),
        ({"pipeline": 7}, {"program": "app", "pipeline": 7}, 380, True),
        ({"pipeline": 7, "program": "cc"}, {"pipeline": 7}, 300, True),
    ],
    ids=str,
)
def test_smaller_work_may_use_part_of_the_pool_whatever_the_biggest_claims(
    leak, fields, size, goes_on
):
    desk = beside_a_leak(**leak)
    job = desk.run(holding(size), **fields)
    desk.read(1)
    assert running(job) == [goes_on]


def test_that_part_is_for_all_of_them_together():
    desk = beside_a_leak()
    jobs = [desk.run(holding(110), program="app") for _ in range(3)]
    desk.read(1)
    assert running(*jobs) == [False] * 3


def test_a_tiny_job_is_not_frozen_with_them_since_one_may_be_waiting_for_it():
    desk = beside_a_leak()
    server = desk.run(holding(395), program="server")
    client = desk.run(holding(2), program="client")
    desk.read(2)
    assert running(server, client) == [False, True]


def test_runs_of_a_command_take_turns_if_they_are_thawed_together_once_its_size_is_known():
    desk = room_of(1000)
    desk.know("suite", 500 * MIB)
    jobs = [desk.run(holding(size), program="app", command="suite") for size in (200, 150, 100)]
    desk.read(1)
    assert running(*jobs) == [True, False, False]


def test_such_a_job_is_thawed_once_it_has_room_to_grow_or_nothing_to_wait_for():
    desk = beside_a_leak()
    job = desk.run(holding(390), program="app")
    desk.read(1), desk.read(3), desk.read(1)
    assert running(job) == [False] and reserved(desk) == 0
    desk.usage[next(iter(desk.usage))] = holding(600, **ASLEEP)
    desk.read(1, times=10)
    assert running(job) == [True]


def test_a_frozen_job_is_not_thawed_into_the_last_memory_for_having_grown_slowly():
    desk = room_of(1000)
    desk.estimates.programs[1, "app"] = [1]
    settled(desk, 850)
    job = desk.run(holding(60), program="app")
    desk.read(1)
    desk.apply(job, Event.PREEMPT)
    desk.read()
    assert running(job) == [False]


def test_a_job_that_gives_back_its_memory_as_it_ends_is_not_frozen_for_a_newcomer():
    desk = room_of(1000)
    desk.know("suite", 600 * MIB)
    ending = desk.run(holding(600), command="suite")
    desk.read()
    desk.usage[ending] = holding(2)
    desk.run(holding(20), command="suite")
    desk.read()
    assert running(ending) == [True]


def test_a_frozen_job_does_not_wait_for_a_server_which_may_be_waiting_for_it():
    desk = room_of(1000)
    settled(desk, 900, origin=Origin.SERVER)
    client = desk.run(holding(60), program="client")
    desk.read(1)
    desk.apply(client, Event.PREEMPT)
    desk.read()
    assert running(client) == [True]


def test_a_slow_leak_keeps_nothing_from_a_job_that_fits():
    desk = room_of(1000)
    desk.estimates.programs[1, "app"] = [1]
    desk.run(holding(500), program="app")
    desk.read(250)
    job = desk.run(holding(400), program="app")
    desk.read(1)
    assert running(job) == [True]


def test_jobs_that_fit_start_beside_a_leak():
    desk = beside_a_leak()
    assert desk.starts(asked_memory=390 * MIB) and desk.starts(program="unseen")
    assert not desk.starts(asked_memory=410 * MIB)


@pytest.mark.parametrize(("usage", "waits"), [({}, 30), (ASLEEP, 8)], ids=["works", "idles"])
def test_a_command_that_was_big_waits_for_memory_but_not_long_and_not_for_a_cpu(usage, waits):
    desk = room_of(1000, limit=0)
    desk.know("big", 600 * MIB)
    first = desk.ask(origin=Origin.BIG, command="big", program="app")
    desk.usage[first] = holding(600, **usage)
    second = desk.ask(origin=Origin.BIG, command="big", program="app")
    desk.read(0.5, times=2 * waits - 1)
    assert running(first, second) == [True, False]
    desk.read(0.5)
    assert running(second) == [True] and not second.pinned


def test_only_a_batch_job_or_a_stated_need_waits_for_a_job_that_is_out_of_room():
    desk = room_of(1000)
    desk.know("big", 600 * MIB)
    leak = settled(desk, 1000)
    leak.out_of_room = True
    desk.apply(leak, Event.PREEMPT)
    desk.read()
    assert running(leak) == [False] and desk.starts(command="big")
    assert desk.starts(asked_memory=MIB)
    assert not (desk.starts(asked_memory=GIB) or desk.starts(command="big", is_batch=True))


# Batch jobs


def keeping(mebibytes, room=1000, **fields):
    desk = room_of(room)
    job = desk.run(
        holding(50, **ASLEEP), **{"is_batch": True} | fields, asked_memory=mebibytes * MIB
    )
    desk.read(9, times=2)
    return desk, job


def test_a_batch_job_keeps_its_stated_memory_until_it_ends():
    desk, job = keeping(600)
    desk.know("big", 500 * MIB)
    assert desk.starts(asked_memory=400 * MIB) and desk.starts(asked_memory=GIB, inside=job)
    assert not (desk.starts(asked_memory=401 * MIB) or desk.starts(command="big"))
    desk.apply(job, Event.HOLD)
    assert not desk.starts(command="big")
    desk.read()
    assert not desk.starts(command="big")
    desk.end(job)
    assert desk.starts(asked_memory=GIB)


def test_a_job_that_would_not_fit_anyway_waits_for_it_only_if_it_has_stated_that():
    desk, _ = keeping(600)
    desk.know("huge", GIB)
    assert desk.starts(command="huge") and not desk.starts(asked_memory=GIB)
    assert keeping(600, is_batch=False)[0].starts(asked_memory=GIB)


def test_two_batch_jobs_never_wait_for_each_others_stated_memory():
    desk, first = keeping(600)
    second = desk.run(ASLEEP, is_batch=True, asked_memory=600 * MIB)
    desk.read(9)
    assert desk.starts(asked_memory=GIB, inside=first)
    desk.apply(first, Event.PREEMPT), desk.apply(second, Event.PREEMPT)
    desk.read(9, times=2)
    assert all(running(first, second))


# Pressure


def stalled(seconds=0.2, **machine):
    desk = Desk(**machine)
    job = desk.run({"runnable": 0, "in_io": True})
    desk.read(seconds)
    return desk, job


@pytest.mark.parametrize(
    ("kind", "name", "level"), [("memory_pressure", "memory", 0.1), ("io_pressure", "I/O", 0.3)]
)
def test_pressure_counts_while_a_job_stalls_and_for_five_seconds_after(kind, name, level):
    assert stalled(**{kind: level})[0].starts()
    assert stalled(0.15, **{kind: 0.9})[0].starts()
    desk, job = stalled(**{kind: level + 0.01})
    second, third = desk.ask(), desk.ask()
    assert desk.reason(second) == f"{name} pressure is {level + 0.01:.0%}"
    desk.end(job)
    desk.read(4.9)
    assert running(second, third) == [True, False]
    desk.read(0.2)
    assert running(third) == [True]


def test_a_stall_adds_up_over_readings_and_fades():
    desk, job = stalled(0.1, io_pressure=0.9)
    desk.read(0.1)
    assert not desk.starts()
    desk.usage[job] = {"runnable": 1}
    desk.read(1, times=6)
    assert desk.starts()


def test_io_pressure_holds_back_only_that_users_jobs_of_that_program():
    desk, job = stalled(io_pressure=0.9)
    assert running(desk.ask(program="ld"), desk.ask(uid=2), desk.ask(uid=2)) == [True] * 3
    desk.end(job)
    assert desk.starts()


@pytest.mark.parametrize(("pool", "holds_back_all"), [("tight", False), ("loose", True)])
def test_memory_pressure_holds_back_the_stalled_jobs_tightest_pool(pool, holds_back_all):
    desk = Desk(memory_pressure=0.9)
    desk.pools = {"tight": 500 * GIB, "loose": 2000 * GIB}
    job, _ = desk.run({"in_io": True}, pools=(pool, "unread")), desk.run()
    desk.read(1)
    assert not desk.starts(pools=(pool,))
    desk.end(job)
    assert desk.starts(pools=(pool,)) is not holds_back_all
