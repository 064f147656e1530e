"""A shared server: each user's budget, and who has used what."""

import shutil
import signal

import psutil
import pytest

from tests.batch.conftest import GATE, Queue
from tests.machine import BURN, is_alive, until

BUDGET = '[[budget]]\nper = "user"\nmemory = "200M"\ncpus = 2\ntime_limit = "1h"'
HOLD = "import time; x = b'x' * {} * 2**20; open('held.{}', 'w'); time.sleep(99)"
GROW = "import time\nx = []\nfor _ in range(60): x.append(b'x' * 5 * 2**20); time.sleep(0.03)"


@pytest.fixture
def ann(plain, users):
    return Queue(plain, users[0])


@pytest.fixture
def bob(plain, users):
    return Queue(plain, users[1])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--memory 1G", "1.0 GiB, and your budget allows 200 MiB"),
        ("--cpus 3", "3 CPUs, and your budget allows 2 CPUs"),
    ],
)
def test_a_job_that_can_never_fit_is_refused_at_once(plain, ann, flags, cause):
    plain.start_daemon(config=BUDGET)
    assert cause in ann.refusal("submit", *flags.split(), "true")
    assert cause in ann.refusal("run", *flags.split(), "true", status=125)
    ann("wait", ann.submit("true", "--cpus", 2, "--memory", "200M", "--time-limit", "1h"))
    assert cause in ann.refusal("retry", "b1", *flags.split())
    assert "200 MiB, 2 CPUs, 1h00m" in ann("status")


def test_a_budget_of_cpus_covers_all_a_users_workspaces_and_no_other_user(plain, ann, bob, users):
    plain.start_daemon(config=f"{BUDGET}\nuser = {users[0]}")
    first = plain.burner(uid=users[0])
    ann.submit(BURN, "--array", "1-2")
    ann.pid("b1", "running")
    until(lambda: ann.listed()["b2"]["reason"] == "its user has a budget of 2 CPUs")
    third = plain.submit(BURN, uid=users[0])
    bob.submit(BURN, "--array", "1-3")
    until(lambda: len(plain.in_state("running")) == 5)
    assert plain.state(third) == "queued"
    plain.kill(first)
    until(lambda: len(plain.in_state("running")) == 5)
    assert all(each["kind"] != "user" and not each["outer"] for each in plain.json("ps"))


@pytest.mark.parametrize("is_protected", [False, True])
def test_what_passes_a_users_budget_of_memory_is_ended(plain, ann, bob, users, is_protected):
    plain.start_daemon(config=BUDGET)
    python = plain.prefix / "bin/python"
    holders = [
        plain.start("governor", "run", python, "-c", HOLD.format(size, uid), uid=uid)
        for size, uid in zip((60, 150), users, strict=False)
    ]
    until(lambda: len(list(plain.work.glob("held.*"))) == 2)
    (plain.work / "grow").write_text(GROW)
    ann.submit(f"{GATE}; exec {python} grow")
    if is_protected:
        ann("protect", ann.pid("b1", "running"))
    ann.open_gate()
    assert "out of memory" in ann.refusal("wait", "b1", status=None)
    assert "its user's budget of 200 MiB" in ann("log", "b1") + ann("explain", "b1")
    assert all(is_alive(each.pid) for each in holders)


def test_no_batch_job_runs_for_longer_than_the_budget_allows(plain, ann):
    plain.start_daemon(limit=0)
    ann.submit(GATE, "--time-limit", "30d")
    plain.config.write_text('[[budget]]\nper = "user"\ntime_limit = 1')
    plain.ask("reload")
    assert "720h00m of running" in ann.refusal("submit", "--time-limit", "30d", "true")
    assert "your budget allows" in ann.refusal("ctl", "set", "b1", "--time-limit", "2")
    ann.submit(GATE)
    plain.ask("set", limit=1000)
    for id_ in ("b1", "b2"):
        assert "its limit was 1.0s" in ann.refusal("wait", id_, status=124)


def test_a_budget_that_is_raised_in_time_saves_a_running_job(plain, ann):
    plain.start_daemon(config='[[budget]]\nper = "user"\ntime_limit = 4')
    ann.submit(GATE)
    until(lambda: ann.listed()["b1"]["ran"] > 1)
    plain.config.write_text(BUDGET)
    plain.ask("reload")
    until(lambda: ann.listed()["b1"]["ran"] > 5)
    ann.open_gate()
    ann("wait")


def test_usage_has_every_users_totals_and_only_your_own_programs(plain, ann, bob, users):
    plain.start_daemon()
    python = plain.prefix / "bin/python"
    work = "import time; x = b'x' * 2**27\nwhile time.process_time() < 1: pass"
    ann("run", python, "-c", work)
    bob("submit", "--array", "1-300", "true")
    bob("wait")

    def totals(asker):
        return {each["uid"]: each for each in asker.json("usage")["users"]}

    until(lambda: totals(ann).get(users[1], {}).get("jobs") == 300)
    hers = totals(bob)[users[0]]
    assert hers["jobs"] == 1 and 3600 * hers["cpu_hours"] == pytest.approx(1, rel=0.3)
    assert 3600 * hers["memory_gib_hours"] > 0.7 / 8 and totals(bob)[users[1]]["waited_hours"]
    assert [each["program"] for each in bob.json("usage")["programs"]] == ["true"]
    assert {each["program"] for each in plain.json("usage")["programs"]} == {"true", "python"}
    assert "python" in ann("usage", "--since", "1h") and "python" not in bob("usage")


def test_usage_counts_a_running_job_once_across_restarts_and_needs_no_daemon(plain):
    plain.start_daemon()
    job = plain.burner()

    def seconds():
        return 3600 * sum(each["cpu_hours"] for each in plain.json("usage")["users"])

    until(lambda: seconds() > 1)
    plain.kill_daemon(signal.SIGTERM)
    plain.start_daemon()
    until(lambda: seconds() > 2)
    used = sum(psutil.Process(job.pid).cpu_times()[:2])
    plain.kill(job)
    plain.governor("ctl", "stop")
    shutil.rmtree(plain.spool)  # as a reboot does
    assert used - 1 < seconds() < used + 0.5
