"""GPUs on a shared server, and what real drivers do."""

import grp
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.batch.conftest import Queue
from tests.gpus.conftest import GIB, STAY
from tests.machine import BURN, until

SEEN = 'echo "[${CUDA_VISIBLE_DEVICES-unset}]"'


def test_a_user_keeps_to_their_budget_of_gpus(lab, plain, users):
    lab.install(4)
    plain.start_daemon(config='[[budget]]\nper = "user"\ngpus = 2')
    ann = Queue(plain, users[0])
    assert "3 GPUs, and your budget allows 2" in ann.refusal("submit", "--gpus", 3, "true")
    assert "your budget allows 2" in ann.refusal("run", "--gpus", 3, "true", status=125)
    whole, share = (lab.holder(flags, uid=users[0]) for flags in ("--gpus 1", "--gpu-memory 10G"))
    ann.submit(STAY, "--gpus", 1)
    until(lambda: ann.listed()["b1"]["reason"] == "its user has a budget of 2 GPUs")
    assert lab.given(lab.holder("--gpu-memory 2G", uid=users[0])) == lab.given(share)
    lab.holder("--gpus 2", uid=users[1])
    lab.end(whole)
    ann.pid("b1", "running")


def test_a_wait_for_a_job_that_the_budget_keeps_out_is_refused(lab, plain):
    lab.install(2)
    plain.start_daemon(config='[[budget]]\nper = "user"\ngpus = 1')
    inner = "env -u CUDA_VISIBLE_DEVICES governor submit --follow --gpus 1 true"
    assert plain.finish(lab.start("--gpus 1", inner)) == [125]


def test_gpus_can_be_hidden_from_jobs_that_ask_for_none(lab, plain, queue):
    plain.start_daemon(config="hide_gpus = true")

    def seen(*words):
        return plain.governor(*words, "sh", "-c", SEEN).stdout.strip()

    assert seen("run") == seen("submit", "--follow") == "[]"
    assert seen("run", "--gpus", 1) == seen("submit", "--follow", "--gpus", 1) == "[0]"
    for outer, inner in ((["--gpus", 1], "run"), ([], "submit --follow --gpus 1")):
        script = f"governor {inner} sh -c '{SEEN}'; :"
        assert plain.governor("run", *outer, "sh", "-c", script).stdout == "[0]\n"


def test_usage_and_the_metrics_have_gpu_time(lab, plain):
    path = plain.directory / "governor.prom"
    lab.install(2)
    plain.start_daemon(config=f'metrics_file = "{path}"')
    lab.holder("--gpus 2")

    def metric(name):
        families = text_string_to_metric_families(path.read_text() if path.exists() else "")
        return sum(s.value for f in families for s in f.samples if s.name == f"governor_{name}")

    until(lambda: metric("user_gpu_seconds_total") > 2 and metric("user_memory_bytes"))
    [job], [user] = plain.json("queue"), plain.json("usage")["users"]
    assert 1.9 * job["ran"] < 3600 * user["gpu_hours"] < 2.1 * plain.json("queue")[0]["ran"]


def test_memory_that_windows_holds_keeps_no_job_from_an_idle_gpu(lab, plain):
    lab.change(0, total=8 * GIB, unlisted=int(2.9 * GIB), busy=3)
    plain.start_daemon()
    assert lab.given(lab.start("--gpus 1")) == "0"


def test_status_wakes_no_gpu_unless_a_job_has_one_or_it_is_asked_to(lab, plain):
    plain.start_daemon()
    plain.governor("run", "true")
    woken = lab.file.with_suffix(".woken")
    assert "gpus" not in plain.json("status") and not woken.exists()
    assert plain.json("status", "--gpus")["gpus"] and woken.exists()


def test_beside_a_gpu_in_mig_mode_a_job_is_told_a_uuid(lab, plain):
    lab.install(2)
    lab.change(0, mig=1)
    plain.start_daemon()
    assert lab.given(lab.start("--gpus 1")) == lab.cards[1].uuid


def test_auto_learns_managed_memory_too(lab, plain):
    plain.start_daemon()
    job = lab.holder("--gpu-memory auto")
    lab.change(0, compute={job.pid: GIB}, unlisted=lab.cards[0].unlisted + 4 * GIB)
    until(lambda: plain.jobs()[job.pid]["gpu"]["peak_memory"])
    assert plain.jobs()[job.pid]["gpu"]["peak_memory"] == 5 * GIB


def test_the_peaks_of_an_earlier_release_are_kept(lab, plain):
    plain.start_daemon()
    job = lab.holder("--gpu-memory auto")
    command = json.loads(next(plain.spool.glob(f"jobs/{job.pid}*")).read_text())["job"]["command"]
    lab.end(job)
    plain.governor("ctl", "stop")
    (old := plain.state_directory / "gpu-peaks").write_text(json.dumps({command: [5 * GIB]}))
    for _ in range(2):
        plain.start_daemon()
        job = lab.holder("--gpu-memory auto")
        assert plain.jobs()[job.pid]["gpu"]["memory"] == 5.5 * GIB
        lab.end(job)
        plain.governor("ctl", "stop")
        assert not old.exists()


@pytest.mark.parametrize(
    ("budget", "needs"), [("cpus = 2", "--cpus 2"), ('memory = "200M"', "--memory 150M")]
)
def test_a_job_that_its_budget_holds_back_keeps_no_gpu_from_others(
    lab, plain, users, budget, needs
):
    plain.start_daemon(config=f'[[budget]]\nper = "user"\n{budget}')
    ann = Queue(plain, users[0])
    ann.submit(BURN, *needs.split())
    ann.pid("b1", "running")
    ann.submit("true", "--gpus", 1, *needs.split())
    until(lambda: "budget" in ann.listed()["b2"]["reason"])
    lab.end(lab.holder(uid=users[1]))
    ann("rm", "b1")
    ann("wait", "b2")


def test_a_session_that_lacks_a_group_does_not_lift_its_budget(lab, plain, users):
    lab.install(2)
    plain.start_daemon(config='[[budget]]\nper = "user"\ngroup = "games"\ngpus = 1')
    member = {"uid": users[0], "groups": [grp.getgrnam("games").gr_gid]}
    lab.holder(**member)
    lab.waits(lab.start("--gpus 1", uid=users[0]), "budget of 1 GPU")
