import pytest

from governor.memory import estimates
from governor.memory.estimates import Estimates, Run, command_key
from tests.policy.simulator import make_job


def job(command, peak=0, **more):
    fields = {"pid": 1, "start": 0, "uid": 0, "build": 1, "seniority": (0, 1), "since": 0}
    return make_job(**fields, argv=["cc"], command=command, peak_memory=peak, **more)


def test_a_command_is_its_user_directory_and_arguments_but_not_gccs_temporary_files():
    keys = [
        command_key(1, "/a", [b"cc1", b"a.c", b"/tmp/ccAb12Cd.s"]),
        command_key(2, "/a", [b"cc1", b"a.c", b"/tmp/ccAb12Cd.s"]),
        command_key(1, "/b", [b"cc1", b"a.c", b"/tmp/ccAb12Cd.s"]),
        command_key(1, "/a", [b"cc1", b"b.c", b"/tmp/ccAb12Cd.s"]),
    ]
    assert len(set(keys)) == 4
    assert command_key(1, "/a", [b"cc1", b"a.c", b"/tmp/ccZy98Xw.s"]) == keys[0]


def test_memory_rises_at_once_and_old_runs_fade():
    known, expected = Estimates(), []
    for peak in (100, 900, 100, 100):
        known.learn_run(job("a", peak), seconds=1)
        expected.append(known.of(job("a")).memory)
    assert expected == [100, 900, 500, 300]
    assert known.typical_memory(job("new")) == 100


@pytest.mark.parametrize(
    "ending", [{"exit_status": 1}, {"exit_status": -9}, {"removed": True}, {"released": True}, {}]
)
def test_a_run_that_was_cut_short_can_only_raise_an_estimate(ending):
    known = Estimates()
    known.learn_run(job("a", 403 << 20, cpu=9.0, exit_status=0), seconds=9)
    for _ in range(3):
        known.learn_run(job("a", 1 << 20, **ending), seconds=0)
    assert known.of(job("a")).memory == known.typical_memory(job("new")) == 403 << 20
    known.learn_run(job("a", 500 << 20, **ending), seconds=0)
    assert known.of(job("a")).memory == 500 << 20


def test_a_first_run_that_fails_at_once_is_not_an_estimate():
    known = Estimates()
    known.learn_run(job("a", 1 << 20, exit_status=1), seconds=0)
    known.learn_run(job("b", 300 << 20, exit_status=1), seconds=9)
    assert list(known.commands) == ["b"] and known.is_big("b")


def test_a_runaway_teaches_nothing():
    known, leak = Estimates(), job("a", 300 << 20, cause="It grew.")
    known.learn_run(leak, seconds=9)
    assert not known.commands and not known.programs


def test_a_command_that_a_person_has_used_is_not_known_as_big():
    known = Estimates()
    for in_use in (False, True):
        known.learn_run(job("a", 300 << 20, in_use=in_use), seconds=9)
        assert known.is_big("a") is not in_use


def test_the_store_keeps_only_the_commands_that_ran_last(monkeypatch):
    monkeypatch.setattr(estimates, "COMMANDS_KEPT", 3)
    known = Estimates()
    for command in "abcad":
        known.learn_run(job(command), seconds=1)
    assert list(known.commands) == ["c", "a", "d"]


def test_it_keeps_only_the_programs_that_ran_last_and_their_last_twenty_sizes(monkeypatch):
    monkeypatch.setattr(estimates, "PROGRAMS_KEPT", 2)
    known = Estimates()
    for size, name in enumerate("ab" + "a" * 20 + "c"):
        run = job("", size)
        run.argv = [name]
        known.learn_run(run, seconds=1)
    assert known.programs == {(0, "a"): list(range(2, 22)), (0, "c"): [22]}
    assert not known.commands


def test_times_move_half_way():
    known = Estimates()
    known.merge("a", Run(1, 1.0, 0.5))
    known.merge("a", Run(1, 1.5, 0.0))
    assert known.commands["a"] == Run(1, 1.25, 0.25)
