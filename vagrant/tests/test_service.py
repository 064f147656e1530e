import json

import pytest
from guest import GRACE_S, WAIT_S, until

WATCHDOG_S = 20


@pytest.mark.parametrize("verb", ["restart governor", "daemon-reload", "daemon-reexec"])
def test_the_queue_survives(guest, backlog, verb):
    daemon = guest.service("MainPID")
    guest.run(f"systemctl {verb}")
    assert (guest.service("MainPID") != daemon) == verb.startswith("restart")
    backlog.assert_intact()

    guest.run("governor ctl thaw --all")
    backlog.assert_each_runs_once()


@pytest.mark.parametrize("first", ["true", "systemctl restart governor"], ids=["settled", "new"])
def test_stopping_the_service_strands_nothing(guest, backlog, first):
    # The old guardian has to wait for the restart, which is slow on an emulated CPU.
    guest.configure(limit=0, grace=GRACE_S if first == "true" else WAIT_S / 4)
    guest.run(f"{first}; systemctl stop governor")
    backlog.assert_each_runs_once()
    assert guest.service("ActiveState") == "inactive"


@pytest.mark.parametrize(
    "blow",
    ["KILL governor", "KILL governor 'governor-guardian-*'", "STOP governor"],
    ids=["killed", "killed with its guardian", "hung"],
)
def test_a_failed_service_comes_back_with_its_queue(guest, backlog, blow):
    guest.run(f"systemctl kill --signal {blow}")
    until(lambda: guest.service("NRestarts") == "1", "systemd to restart it", WATCHDOG_S + WAIT_S)
    until(lambda: guest.service("ActiveState") == "active", "the new daemon")
    backlog.assert_intact()

    guest.run("governor ctl thaw --all")
    backlog.assert_each_runs_once()


def test_a_killed_service_that_stays_down_strands_nothing(guest, backlog, no_restart):
    guest.configure(limit=0, grace=GRACE_S)
    guest.run("systemctl kill --signal KILL governor")
    backlog.assert_each_runs_once()
    assert guest.service("ActiveState") == "failed"


def test_ctl_stop_lets_every_job_go_and_systemd_leaves_it_stopped(guest, backlog):
    guest.run("governor ctl stop")
    backlog.assert_each_runs_once()
    until(lambda: guest.service("ActiveState") == "inactive", "the service to end")
    assert guest.service("NRestarts") == "0"


def test_usage_outlasts_the_service(guest):
    def jobs():
        return sum(each["jobs"] for each in json.loads(guest.run("governor usage --json"))["users"])

    before = jobs()
    guest.run("governor run true")
    until(lambda: jobs() > before, "the job to be counted")
    guest.run("systemctl restart governor")
    assert jobs() > before


def test_users_managers_start_after_systemd_has_executed_itself_again(guest):
    """On a serial console, pid 1 then has a TERM, and so does each service until its exec."""
    guest.run("systemctl daemon-reexec")
    for _ in range(10):  # the daemon looks for new processes whenever a program starts
        guest.run(
            "systemctl start user@1002.service & while kill -0 $! 2>/dev/null; do sleep 0.02; done;"
            " wait $! && systemctl stop user@1002.service"
        )
    jobs = json.loads(guest.run("governor history --json"))["jobs"]
    assert "systemd" not in {job["program"] for job in jobs}
