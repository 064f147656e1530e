"""Both freezers pass the same tests."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from governor.jobs.job_cgroups import pids_in
from tests.conftest import need_cgroups
from tests.machine import BURN, is_frozen, lines, makes_progress, until


def test_a_hold_stops_a_job_with_all_its_children_and_a_thaw_resumes_them(machine):
    machine.start_daemon()
    child = machine.script("child", f"echo $$ >> log; {BURN}")
    job = machine.submit(f"{child} & sh -c 'setsid {child} & wait' & wait")
    until(lambda: len(lines(machine.log)) == 2)
    family = [job.pid, *(p.pid for p in psutil.Process(job.pid).children(recursive=True))]
    machine.governor("ctl", "freeze", job.pid)
    assert machine.state(job) == "held"
    assert all(map(is_frozen, family))
    machine.governor("ctl", "thaw", job.pid)
    assert all(makes_progress(int(pid)) for pid in lines(machine.log))
    assert not any(map(is_frozen, family))


def test_a_job_that_keeps_forking_is_caught_whole(machine):
    machine.start_daemon()
    job = machine.submit("for n in 1 2 3; do while :; do sleep 0.05 & /bin/true; done & done; wait")
    for _ in range(10):
        until(lambda: len(psutil.Process(job.pid).children(recursive=True)) > 4)
        machine.ask("freeze", job)
        # A parent in vfork sleeps until its frozen child execs.
        awake = (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)
        family = psutil.Process(job.pid).children(recursive=True)
        assert all(is_frozen(p.pid) for p in family if p.status() in awake)
        machine.ask("thaw", job)


def test_the_freezer_is_chosen_for_each_job(plain):
    need_cgroups()
    plain.start_daemon()
    shallow = plain.cgroup / "shallow"
    shallow.mkdir()
    (shallow / "cgroup.max.depth").write_text("0")
    with_cgroup, without = plain.burner(), plain.burner(cgroups=[shallow])
    assert [bool(plain.jobs()[job.pid]["cgroup"]) for job in (with_cgroup, without)] == [
        True,
        False,
    ]
    plain.ask("freeze", everything=True)
    assert is_frozen(with_cgroup.pid) and is_frozen(without.pid)


def test_a_cgroup_is_not_writable_by_others_whatever_the_umask(plain):
    need_cgroups()
    plain.start_daemon(limit=0)
    job = plain.submit("true", umask=0)
    directory = Path(plain.jobs()[job.pid]["cgroup"])
    assert not any(
        path.stat().st_mode & 0o022
        for path in (directory, directory / "cgroup.freeze", directory / "cgroup.procs")
    )


def test_a_job_that_moves_to_another_cgroup_is_still_held_and_removed(plain):
    need_cgroups()
    plain.start_daemon()
    (plain.cgroup / "elsewhere").mkdir()
    job = plain.burner(f"echo 0 > {plain.cgroup}/elsewhere/cgroup.procs")
    plain.ask("freeze", job)
    assert is_frozen(job.pid)
    plain.ask("rm", job)
    assert until(plain.is_clean)


def test_an_exempt_program_stays_part_of_the_job_that_runs_it(machine):
    machine.start_daemon(config="[[rule]]\nprogram = 'bash'\nexempt = true")
    job = machine.submit(f"governor run bash -c 'echo $$ > log; {BURN}'; :")
    child = int(until(lambda: lines(machine.log))[0])
    machine.ask("freeze", job)
    assert is_frozen(child)


def test_cgroups_nested_beyond_pythons_recursion_limit_are_read(tmp_path):
    directories = [tmp_path / ("a/" * depth) for depth in range(1, 1200)]
    if os.stat(tmp_path).st_nlink != 2:
        pytest.skip("this file system does not count a directory's links as cgroupfs does")
    for directory in directories:
        directory.mkdir()
    (directories[-1] / "cgroup.procs").write_text("7\n")
    try:
        assert pids_in(str(tmp_path)) == [7]
    finally:
        subprocess.run(["rm", "-rf", directories[0]], check=True)
