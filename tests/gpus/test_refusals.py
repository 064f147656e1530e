"""What is refused at once, and what a failing driver does."""

import pytest

from governor.gpus import gpu_driver
from tests.conftest import need
from tests.machine import children, is_alive, until

IMPATIENT = "from governor import __main__; from governor.gpus import gpu_driver;"
IMPATIENT += "from governor.gpus import watch as gpu_watch; gpu_watch.RETRY_S = 0.1;"
IMPATIENT += "gpu_driver.HANG_S = 3; __main__.main()"


def test_what_could_never_start_is_refused_by_run_and_by_submit(lab, queue):
    lab.install(2)
    lab.change(1, mig=1)
    machine = queue.machine
    assert "this machine has 2" in queue.refusal("submit", "--gpus=3", "true")
    machine.start_daemon(limit=0)
    for flag, visible, cause in [
        ("--gpus=3", None, "needs 3 GPUs, and this machine has 2"),
        ("--gpus=2", None, "MIG is not supported"),
        ("--gpus=1", "", "CUDA_VISIBLE_DEVICES allows 0"),
        ("--gpus=1", "MIG-1a2b", "MIG is not supported"),
        ("--gpu-memory=17G", None, "with 17.0 GiB, and those that it may use have 16.0 GiB"),
    ]:
        env = {"CUDA_VISIBLE_DEVICES": visible}
        assert cause in machine.refusal("run", flag, "true", status=125, env=env)
        assert cause in queue.refusal("submit", flag, "true", env=env)
    assert set(queue.outcomes().values()) == {"refused"} and not queue.listed()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--gpus=0.5", "--gpu-memory"), ("--gpus=all", "number of GPUs"), ("--gpu-memory=8", "unit")],
)
def test_a_wrong_value_is_explained(plain, flag, cause):
    assert cause in plain.refusal("run", flag, "true", status=125)
    assert cause in plain.refusal("submit", flag, "true", status=2)


def test_a_job_inside_another_gets_no_more_than_that_one_has(lab, plain):
    def nested(outer, inner):
        return "run", outer, "sh", "-c", f"{inner} printenv CUDA_VISIBLE_DEVICES; exit $?"

    lab.install(2)
    plain.start_daemon()
    lab.holder("--gpu-memory 4G")
    for outer, inner in [
        ("--gpu-memory=4G", "governor run --gpus=1"),
        ("--gpu-memory=4G", "governor run --gpu-memory=13G"),
        ("--gpus=1", "exec governor run --gpus=2"),
        ("--cpus=1", "exec governor run --gpus=1"),
    ]:
        assert "the job around this one" in plain.refusal(*nested(outer, inner), status=125)
    for outer, inner, given in [
        ("--gpu-memory=4G", "governor run --gpu-memory=auto", "0\n"),
        ("--gpu-memory=4G", "exec governor run --gpu-memory=4G", "0\n"),
        ("--cpus=1", "governor run --gpus=1", "1\n"),
    ]:
        assert plain.governor(*nested(outer, inner)).stdout == given


def test_without_a_daemon_run_does_not_start(lab, plain):
    assert "no daemon" in plain.refusal("run", "--gpus=1", "touch", "log", status=125)
    plain.start_daemon()
    plain.refusal("run", "--gpu-memory=1G", "touch", "log", status=125, env={"LOAD": "off"})
    assert not plain.log.exists()


def test_a_machine_with_no_driver_refuses_and_otherwise_shows_and_loads_nothing(queue):
    need(not gpu_driver.is_installed(), "needs a machine without NVIDIA's driver")
    machine = queue.machine
    assert "no NVIDIA driver" in queue.refusal("submit", "--gpus=1", "true")
    machine.start_daemon()
    queue("wait", queue.submit("true"))
    machine.burner()
    for command in ("status", "queue", "history"):
        assert "gpu" not in (queue(command) + queue(command, "--json")).lower()
    assert not helpers(machine) and not list(machine.directory.glob("**/gpu*"))
    assert "no NVIDIA driver" in machine.refusal("run", "--gpus=1", "true", status=125)


def helpers(machine):
    return children(machine.daemon.pid, lambda each: "governor.gpus.nvml" in each.cmdline)


def test_a_driver_that_hangs_holds_up_only_gpu_jobs_and_loses_none(lab, plain):
    plain.start_daemon(command=("python", "-c", IMPATIENT))
    first = lab.holder()
    second = lab.waits(lab.start("--gpus 1"))
    lab.write("hang")
    assert plain.finish(plain.marker("no GPU")) == [0]
    lab.waits(second, "does not answer")
    lab.end(first)
    assert "does not answer" in plain.refusal("run", "--gpus=1", "true", status=125)
    assert "does not answer" in plain.governor("status").stdout
    assert not lab.has_started(second)
    lab.write()
    assert lab.given(second) == "0"
    lab.write("hang")
    [helper] = helpers(plain)
    plain.ask("stop")
    assert plain.finish(plain.daemon) == [0]
    until(lambda: not is_alive(helper.pid))
