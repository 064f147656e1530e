"""What owners may do with their own jobs under root's daemon."""

import os
import signal

import pytest

from tests.batch.conftest import GATE, Queue
from tests.machine import ROOMY, is_alive, is_frozen, lines, makes_progress, until

ONE_AT_A_TIME = "[[rule]]\nat_once = 1"


@pytest.fixture
def own(plain, users):
    return Queue(plain, users[0])


def test_an_owner_reorders_holds_and_removes_waiting_batch_jobs(plain, own):
    plain.start_daemon(limit=0, config=ONE_AT_A_TIME)
    own.submit_lines(*(f"echo b{n} >> log" for n in range(1, 9)))
    own.pid("b4", "queued")
    own("ctl", "move", "b8", 1)
    own("ctl", "move", "b1", 99)
    assert own.json("ctl", "freeze", "b2", "b7") == {"jobs": 2}
    assert own.json("rm", "b3") == {"jobs": 1}
    plain.ask("set", limit=ROOMY)
    own("wait", "b1")
    assert lines(plain.log) == ["b8", "b4", "b5", "b6", "b1"]
    assert {job["state"] for job in own.listed().values()} == {"held"}
    assert own.json("ctl", "thaw", "--all") == {"jobs": 2}
    own("wait")
    assert lines(plain.log)[5:] == ["b2", "b7"]
    assert own.outcomes()["b3"] == "removed"


def test_an_owner_holds_releases_and_removes_a_running_batch_job(machine, own):
    machine.start_daemon()
    own.submit("trap 'echo cleaned; exit 3' TERM; : > began; while :; do :; done")
    until((machine.work / "began").exists)
    pid = own.pid("b1", "running")
    own("ctl", "freeze", "b1")
    assert is_frozen(pid) and "held by its owner" in own.listed()["b1"]["reason"]
    own("ctl", "thaw", "b1")
    assert makes_progress(pid)
    own("ctl", "freeze", "--all")
    own("rm", "b1")
    assert not is_alive(pid)
    assert (own.outcomes(), own("log", "b1")) == ({"b1": "removed"}, "cleaned\n")


def test_an_owner_cannot_undo_an_admins_hold(plain, own):
    plain.start_daemon(limit=0)
    own.submit_lines("echo held >> log", "echo free >> log")
    pid = own.pid("b1", "queued")
    plain.ask("freeze", pid)
    own("ctl", "freeze", "b1")
    own("ctl", "move", "b2", 1)
    for selection in ("b1", pid, "--all"):
        assert "an admin holds" in own.refusal("ctl", "thaw", selection)
    plain.ask("set", limit=ROOMY)
    own("wait", "b2")
    assert lines(plain.log) == ["free"]
    plain.ask("thaw", pid)
    own("wait")


@pytest.mark.parametrize("state", ["queued", "running"])
def test_an_admin_removes_a_users_batch_job_for_good(plain, own, state):
    plain.start_daemon(limit=0 if state == "queued" else ROOMY)
    own.submit(GATE)
    plain.ask("rm", own.pid("b1", state))
    assert "removed" in own.refusal("wait", "b1", status=125)


def test_a_released_job_waits_for_a_cpu_like_any_other(plain, users):
    owner, other, _ = users
    plain.start_daemon(limit=1)
    job = plain.burner(uid=owner)
    plain.governor("ctl", "freeze", job.pid, uid=owner)
    second = plain.burner(uid=other)
    until(lambda: plain.state(second) == "running" and makes_progress(second.pid))
    plain.governor("ctl", "thaw", job.pid, uid=owner)
    assert plain.state(job) == "frozen" and is_frozen(job.pid)
    second.kill()
    assert makes_progress(job.pid)


@pytest.mark.parametrize("policy", ["adaptive", "classic"])
def test_an_owners_move_changes_no_other_users_turn(plain, users, policy):
    owner, other, _ = users
    plain.start_daemon("--policy", policy, limit=0)
    a, x, b, y, c = (plain.submit("true", uid=uid).pid for uid in (owner, other) * 2 + (owner,))
    assert plain.in_state("queued") == [a, x, b, y, c]
    plain.governor("ctl", "move", c, 1, uid=owner)
    assert plain.in_state("queued") == [c, x, a, y, b]
    plain.governor("ctl", "move", x, 2, uid=other)
    plain.kill_daemon()
    plain.start_daemon("--policy", policy, limit=0)
    assert plain.in_state("queued") == [c, y, a, x, b]


def test_a_users_batch_jobs_share_as_one_terminal(plain, own, users):
    plain.start_daemon(limit=0)
    own.submit_lines(*["true"] * 3)
    batch = [own.pid(id_, "queued") for id_ in ("b1", "b2", "b3")]
    typed, others = (plain.submit("true", uid=uid).pid for uid in users[:2])
    assert plain.in_state("queued") == [batch[0], others, typed, *batch[1:]]


def test_a_job_that_its_owner_removes_is_no_failure_to_the_admin(plain, own):
    plain.start_daemon()
    own.submit(f": > began; {GATE}")
    until((plain.work / "began").exists)
    own("rm", "b1")
    assert [job["outcome"] for job in until(lambda: plain.ask("history"))] == ["removed"]


def test_an_admin_sees_holds_and_removes_a_whole_backlog(plain, own, users):
    metrics = plain.directory / "governor.prom"
    plain.start_daemon(limit=0, config=f'metrics_file = "{metrics}"')
    own.submit_lines(*["echo ran >> log"] * 300)
    other = Queue(plain, users[1])
    other.submit_lines(*["true"] * 10)
    until(lambda: len(plain.jobs()) == 8 and plain.ask("status")["jobs"]["queued"] == 310)
    for command in ("status", "queue"):
        assert f"{users[0]} has 296 more batch jobs" in plain.governor(command).stdout
    sample = f'governor_user_jobs{{state="queued",user="{users[0]}"}} 300.0'
    until(lambda: metrics.exists() and sample in metrics.read_text())

    assert plain.json("ctl", "freeze", "--user", users[0]) == {"jobs": 300}
    plain.kill_daemon()
    plain.start_daemon()
    other("wait")
    until(lambda: plain.ask("status")["jobs"]["held"] == 300)
    assert (
        "an admin holds" in plain.governor("ctl", "thaw", "--all", status=1, **own.options).stderr
    )
    until(lambda: "an admin holds" in own.listed()["b300"]["reason"])
    assert plain.json("rm", "--user", users[0]) == {"jobs": 300}
    until(lambda: list(own.outcomes().values()).count("removed") == 300)
    assert lines(plain.log) == []
    own("wait", own.submit("true"))


def test_a_rule_caps_each_users_jobs(plain, own, users):
    plain.start_daemon(config=f"{ONE_AT_A_TIME}\nper_user = true")
    for queue in (own, Queue(plain, users[1])):
        queue.submit_lines(GATE, GATE)
        queue.pid("b1", "running")
        queue.pid("b2", "queued")
        assert queue.listed()["b2"]["reason"] == "a rule allows 1 such jobs at once for each user"


def test_an_admin_releases_a_backlog(plain, own, users):
    plain.start_daemon(limit=0)
    own.submit_lines(*["true"] * 10)
    until(lambda: len(plain.jobs()) == 4 and plain.ask("status")["jobs"]["queued"] == 10)
    assert plain.json("ctl", "freeze", "--all") == {"jobs": 10}
    plain.ask("set", limit=ROOMY)
    assert plain.json("ctl", "thaw", "--user", users[0]) == {"jobs": 10}
    own("wait")


@pytest.mark.parametrize("ended", ["runner", "daemon"])
def test_an_admins_hold_on_a_waiting_job_outlasts_a_restart(plain, own, ended):
    plain.start_daemon(limit=0)
    own.submit_lines("echo held >> log", "echo free >> log")
    plain.ask("freeze", id_ := own.pid("b1", "queued"))
    plain.ask("set", limit=ROOMY)
    own("wait", "b2")
    if ended == "runner":
        os.kill(own.runner(), signal.SIGKILL)
    else:
        plain.kill_daemon(signal.SIGTERM)
        plain.start_daemon()
    own("wait", own.submit("true"))
    assert own.pid("b1", "held") == id_ and lines(plain.log) == ["free"]
    plain.ask("thaw", id_)
    own("wait")
