"""Which GPUs a job gets, and when."""

import pytest

from governor.linux import proc
from tests.conftest import need, need_programs
from tests.gpus.conftest import GIB, SHOW, STAY
from tests.machine import lines, until

STRANGER = 1  # a pid that is no job's


@pytest.fixture
def hosts_pids():
    need(proc.is_in_first_pid_namespace(), "needs the machine's first pid namespace")


def test_jobs_take_turns_at_whole_gpus_and_hold_up_no_other_job(lab, machine):
    lab.install(3)
    machine.start_daemon()
    two, one = lab.holder("--gpus 2"), lab.holder()
    assert (lab.given(two), lab.given(one)) == ("0,1", "2")
    third = lab.waits(lab.start("--gpus 1"), "needs 1 GPU, 0 free")
    assert machine.finish(machine.marker("no GPU")) == [0]
    lab.end(one)
    assert lab.given(third) == "2"


def test_a_job_gets_indices_among_the_callers_and_one_that_asks_for_none_keeps_its_own(lab, plain):
    def variables(visible, *flags):
        script = 'echo "$CUDA_VISIBLE_DEVICES ${CUDA_DEVICE_ORDER-unset}"'
        env = {"CUDA_VISIBLE_DEVICES": visible}
        return plain.governor("run", *flags, "sh", "-c", script, env=env).stdout.strip()

    lab.install(4)
    plain.start_daemon()
    assert variables(f"3, {lab.cards[1].uuid[:12]}", "--gpus=2") == "1,3 PCI_BUS_ID"
    assert variables("GPU-x") == "GPU-x unset"


def test_shares_are_reserved_from_the_start_and_not_counted_twice(lab, plain, hosts_pids):
    plain.start_daemon()
    first, second = lab.holder("--gpu-memory 8G"), lab.holder("--gpu-memory 4G")
    third = lab.waits(lab.start("--gpu-memory 5G"), "needs 5.0 GiB on 1 GPU, 3.8 GiB free")
    lab.change(0, compute={first.pid: 7 * GIB})
    until(lambda: plain.jobs()[first.pid]["gpu"]["peak_memory"] == 7 * GIB)
    lab.waits(third, "3.8 GiB free")
    lab.end(second)
    assert lab.given(third) == "0"


@pytest.mark.parametrize(
    "busy",
    [
        {"compute": {STRANGER: GIB}},
        {"compute": {STRANGER: None}},
        {"unlisted": 5 * GIB, "busy": 90},
        {"unlisted": 9 * GIB},
    ],
    ids=[
        "a stranger",
        "no figure, as under WSL",
        "not listed, as in some containers",
        "not listed, and idle",
    ],
)
def test_other_work_takes_a_whole_gpu_but_leaves_a_share_and_a_display_does_neither(
    lab, plain, busy
):
    lab.change(0, graphics={2: GIB}, **busy)
    plain.start_daemon()
    whole = lab.waits(lab.start("--gpus 1"), "other work uses 1")
    lab.end(lab.holder("--gpu-memory 2G"))
    lab.change(0, compute={}, unlisted=0)
    assert lab.given(whole) == "0"


def test_in_a_container_a_pid_from_the_driver_is_not_taken_for_a_job(lab, plain, users):
    need_programs("unshare")
    script = f"""
        governor daemon --freezer signal -L 99 &
        until governor status > /dev/null 2>&1; do sleep 0.05; done
        governor run --gpu-memory 6G sh -c 'echo $$ > log; {STAY}'
    """
    plain.start("unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", script)
    lab.change(0, compute={int(until(lambda: lines(plain.log))[0]): 6 * GIB})
    [gpu] = until(lambda: (gpus := lab.status())[0]["other_work"] and gpus)
    assert gpu["memory_reserved"] == 6 * GIB


def test_a_job_lends_its_gpus_to_the_jobs_inside_it(lab, plain):
    lab.install(3)
    plain.start_daemon()
    lab.holder()
    inner = "governor run --gpus 1 sh -c 'echo $CUDA_VISIBLE_DEVICES >> log; exec sleep 999'"
    lab.start("--gpus 2", f"{inner} & {inner} & {inner} & wait")
    until(lambda: len(lines(plain.log)) == 2 and plain.in_state("queued"))
    assert sorted(lines(plain.log)) == ["1", "2"]


def test_auto_is_a_whole_gpu_until_the_group_has_a_peak_which_outlasts_the_daemon(
    lab, queue, hosts_pids
):
    machine = queue.machine
    machine.start_daemon()
    flags = "--name", "sweep", "--gpu-memory", "auto"
    first, second = queue.submit(f"{STAY} # 1", *flags), queue.submit(f"{STAY} # 2", *flags)
    pid = queue.pid(first, "running")
    queue.pid(second, "queued")
    lab.change(0, compute={pid: 5 * GIB})
    until(lambda: queue.listed()[first]["gpu"]["peak_memory"])
    lab.change(0, compute={})
    (machine.work / f"end.{pid}").touch()
    lab.given(queue.pid(second, "running"))
    assert queue.listed()[second]["gpu"]["memory"] == 5.5 * GIB
    queue("wait", first)
    assert queue.ended()[first]["gpu"]["peak_memory"] == 5 * GIB
    assert "0: 5.0 GiB" in queue("history")
    machine.kill_daemon(15)
    machine.start_daemon()
    queue.pid(queue.submit(f"{STAY} # 3", *flags), "running")


def test_batch_jobs_that_wait_for_a_gpu_let_others_of_the_same_program_pass(lab, queue):
    lab.install(2)
    queue.machine.start_daemon()
    lab.holder()
    queue.submit(SHOW, "--gpus=2", "--array=1-9")
    queue.submit(SHOW, "--gpus=1", "--array=1-9", env={"CUDA_VISIBLE_DEVICES": "0"})
    queue("wait", queue.submit("true"), queue.submit("true", "--gpus=1"))
    assert len(queue.ended()) == 2


def test_a_batch_job_needs_no_daemon_beforehand_and_retry_changes_its_gpus(lab, queue):
    lab.install(2)
    queue("wait", job := queue.submit("echo $CUDA_VISIBLE_DEVICES", "--gpus=1"))
    assert queue("log", job) == "0\n"
    assert "this machine has 2" in queue.refusal("retry", job, "--gpus=3")
    queue("retry", job, "--gpus=2")
    queue("wait", job)
    assert queue("log", job) == "0,1\n"
