"""Every way in which a job starts out of turn, tried on one that waits for a GPU."""

import os
import signal
import subprocess

import pytest

from tests.batch.conftest import GATE
from tests.gpus.conftest import GIB
from tests.machine import is_frozen, until


@pytest.mark.parametrize(
    "config",
    ["max_time = 0", 'max_time = 0\npolicy = "classic"', '[[rule]]\nprogram = "sh"\nexempt = true'],
    ids=["max_time", "classic", "exempt"],
)
def test_no_setting_starts_a_job_without_its_gpu(lab, plain, config):
    plain.start_daemon("-T", "0.05", limit=0, config=config)
    first = lab.holder()
    second = lab.waits(lab.start("--gpus 1"))
    plain.ask("reload")
    assert plain.finish(plain.marker("later")) == [0]
    lab.waits(second)
    lab.end(first)
    assert lab.given(second) == "0"


def test_a_dry_run_still_gives_a_gpu_to_one_job_at_a_time(lab, plain):
    plain.start_daemon("--dry-run")
    first = lab.holder()
    second = lab.waits(lab.start("--gpus 1"))
    lab.end(first)
    assert lab.given(second) == "0"


def test_thaw_starts_a_job_only_on_a_free_gpu_and_a_held_job_keeps_its_own(lab, machine):
    machine.start_daemon(limit=0)
    first = lab.waits(lab.start("--gpus 1"), "the limit is 0")
    second = lab.waits(lab.start("--gpus 1"), "GPU")
    machine.ask("thaw", first)
    lab.given(first)
    machine.ask("freeze", first, second)
    assert is_frozen(first.pid)
    assert "has a free GPU" in machine.refusal("ctl", "thaw", second.pid)
    lab.waits(second)
    machine.ask("rm", second)
    assert machine.finish(second) == [125] and not lab.has_started(second)


def test_a_restart_keeps_the_gpus_given_and_the_queue(lab, machine):
    machine.start_daemon()
    first = lab.holder()
    second = lab.waits(lab.start("--gpus 1"))
    machine.kill_daemon()
    machine.start_daemon()
    lab.waits(second)
    lab.end(first)
    assert lab.given(second) == "0"


@pytest.mark.parametrize("ending", ["stop", "crash"])
def test_a_waiting_job_that_is_let_go_gives_up_and_a_running_one_keeps_its_gpu(lab, plain, ending):
    plain.start_daemon("--grace", "0")
    first = lab.holder()
    second = lab.waits(lab.start("--gpus 1", stderr=subprocess.PIPE, text=True))
    plain.ask("stop") if ending == "stop" else plain.kill_daemon()
    assert plain.finish(second) == [125] and "no daemon" in second.stderr.read()
    until(plain.is_clean)
    plain.start_daemon()
    third = lab.waits(lab.start("--gpus 1"))
    assert first.pid not in plain.jobs() and not lab.has_started(second)
    lab.end(first)
    assert lab.given(third) == "0"


def test_a_batch_job_that_is_let_go_waits_for_the_next_daemon(lab, queue):
    machine = queue.machine
    machine.start_daemon()
    first = lab.holder()
    queue.pid(job := queue.submit("echo $CUDA_VISIBLE_DEVICES", "--gpus=1"), "queued")
    machine.ask("stop")
    until(lambda: queue.listed()[job]["pid"] is None)
    machine.start_daemon()
    until(lambda: "needs 1 GPU" in queue.listed()[job]["reason"])
    lab.end(first)
    queue("wait", job)
    assert queue("log", job) == "0\n"


def test_a_batch_job_does_not_borrow_from_the_job_that_started_its_runner(lab, queue):
    queue.machine.start_daemon()
    lab.start("--gpus 1", f"governor submit --follow sh -c '{GATE}'; true")
    queue.pid("b1", "running")
    queue.submit("governor run --gpus 1 true; true")
    until(lambda: any("needs 1 GPU" in job["reason"] for job in queue.listed().values()))
    queue.pid(job := queue.submit("true", "--gpus=1"), "queued")
    until(lambda: "needs 1 GPU" in queue.listed()[job]["reason"])


def test_no_gpu_is_given_while_that_cannot_be_recorded(lab, plain):
    plain.start_daemon()
    (plain.spool / "gpus").mkdir()
    job = lab.start("--gpus 1")
    until(lambda: "jobs get no GPUs" in plain.errors())
    assert not lab.has_started(job)
    (plain.spool / "gpus").rmdir()
    assert lab.given(job) == "0"


def test_a_job_whose_record_cannot_be_written_still_waits(lab, plain, users):
    own = own_daemon(plain, users[0])
    first = lab.holder(**own)
    (plain.spool / "jobs").chmod(0o500)
    second = lab.waits(lab.start("--gpus 1", **own))
    assert "cannot write" in plain.errors() and not is_frozen(second.pid)
    lab.end(first)
    assert lab.given(second) == "0"


def own_daemon(machine, uid):
    """Start a user's own daemon, which is from now on the one that the test asks."""
    (home := machine.work / f"home-{uid}").mkdir()
    os.chown(home, uid, uid)
    machine.spool = home / "spool"
    options = {"uid": uid, "env": {"HOME": str(home), "GOVERNOR_SPOOL": str(machine.spool)}}
    machine.start_daemon(**options)
    return options


def test_two_users_own_daemons_respect_what_the_other_has_given_before_it_is_used(
    lab, plain, users
):
    lab.install(2)
    ann, bob = own_daemon(plain, users[0]), own_daemon(plain, users[1])
    whole, share = lab.holder(**ann), lab.holder("--gpu-memory 10G", **ann)
    assert lab.given(lab.holder("--gpu-memory 5G", **bob)) == lab.given(share)
    job = lab.waits(lab.start("--gpu-memory 5G", **bob), "other work uses 2")
    assert lab.status()[1]["memory_reserved"] == 15 * GIB
    whole.send_signal(signal.SIGKILL)
    assert lab.given(job) == lab.given(whole)


def test_two_daemons_that_see_a_gpu_come_free_together_do_not_both_give_it(lab, plain, users):
    lab.change(0, compute={1: GIB})
    jobs = []
    for uid in users:
        jobs.append(lab.waits(lab.start("--gpus 1", **own_daemon(plain, uid))))
    lab.change(0, compute={})
    while jobs:
        [job] = until(lambda: list(filter(lab.has_started, jobs)))
        lab.end(job)
        jobs.remove(job)
