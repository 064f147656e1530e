"""Waiting for a batch job from inside a job that has GPUs."""

import pytest

from tests.batch.conftest import GATE
from tests.machine import lines, until

FOLLOW = "env -u CUDA_VISIBLE_DEVICES governor submit --follow"  # on any GPU


@pytest.mark.parametrize(
    ("outer", "script"),
    [
        ("--gpus=1", "governor submit --gpus 1 true; governor wait"),
        ("--gpu-memory=4G", "governor log --follow $(governor submit --gpu-memory 13G true)"),
        ("--gpus=1", f"{FOLLOW} --after $(governor submit --gpu-memory auto true) true"),
    ],
)
def test_a_wait_for_the_gpu_of_the_job_around_it_is_refused(lab, queue, outer, script):
    queue.machine.start_daemon()
    queue("wait", job := queue.submit(f"{script}; exit $?", outer), status=125)
    assert "would never end" in queue("log", job)
    queue("wait", "b2")


@pytest.mark.parametrize("inner", ["governor run", "governor submit --follow"])
def test_so_is_a_wait_for_a_job_that_itself_waits_for_that_gpu(lab, plain, queue, inner):
    plain.start_daemon()
    script = f"governor wait $(governor submit sh -c '{inner} --gpus 1 true; exit $?'); exit $?"
    assert plain.finish(lab.start("--gpus 1", script)) == [125]
    queue("wait", "b1")


def test_submit_follow_leaves_no_job_behind_when_it_is_refused(lab, plain, queue):
    plain.start_daemon()
    assert plain.finish(lab.start("--gpus 1", f"{FOLLOW} --gpus 1 true; exit $?")) == [125]
    assert queue.outcomes()["b1"] == "removed"


def test_a_wait_for_a_gpu_that_will_come_free_goes_on(lab, plain, queue):
    lab.install(2)
    plain.start_daemon()
    other = lab.holder()
    outer = lab.start("--gpus 1", f"{FOLLOW} --gpus 1 true; exit $?")
    until(lambda: queue.listed().get("b1", {}).get("waited", 0) > 3)
    lab.end(other)
    assert plain.finish(outer) == [0]


def test_of_two_jobs_that_wait_for_each_others_gpus_one_is_refused(lab, plain):
    lab.install(2)
    plain.start_daemon()
    script = f"echo in >> log; {GATE}; {FOLLOW} --gpus 1 true; exit $?"
    jobs = [lab.start("--gpus 1", script) for _ in range(2)]
    until(lambda: len(lines(plain.log)) == 2)
    (plain.work / "go").touch()
    assert sorted(plain.finish(*jobs)) == [0, 125]
