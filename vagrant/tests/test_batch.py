"""Batch jobs across a logout and a reboot."""

import json

import pytest
from guest import CONFIG, PROGRAMS, WAIT_S, until

ADVICE = "loginctl enable-linger"
MANAGER_STOPS_S = 10  # after a user's last logout
ONE_AT_A_TIME = b"[[rule]]\nprogram = 'sh'\nat_once = 1\n"


@pytest.fixture
def linger(guest):
    """Returns a function that lets user1 linger."""
    yield lambda: guest.run("loginctl enable-linger user1")
    guest.run("loginctl disable-linger user1")


def submit_two(login) -> str:
    """Submit a job that runs until `go` exists and one that waits, and return what was printed."""
    guest = login.guest
    login.run("mkdir -p .config/governor")
    for config in (CONFIG, f"{login.home}/.config/governor/config.toml"):
        guest.write(config, ONE_AT_A_TIME)
    guest.attempt("governor ctl reload")  # root's daemon, if there is one
    printed = login.run(f"governor submit sh {PROGRAMS}/await-go", 2 * WAIT_S)
    login.run("governor submit sh -c 'echo second >>ran'")
    until(lambda: guest.succeeds(f"test -e {login.home}/started"), "the first job to start")
    return printed


def log_out(login) -> None:
    """Log out, and wait until systemd would have stopped the user's manager."""
    login.type("exit")
    until(lambda: login.ssh.poll() is not None, "the logout")
    login.guest.run(f"sleep {MANAGER_STOPS_S + 5}")


def outcomes(login) -> dict[str, str]:
    jobs = login.governor("history")["jobs"]
    return {job["id"]: job["outcome"] for job in jobs if isinstance(job["id"], str)}


def assert_both_run_unattended(login) -> None:
    assert login.ran() == []
    login.guest.run(f"touch {login.home}/go")
    until(lambda: login.ran() == ["held", "second"], "both jobs to run")
    later = login.guest.log_in()
    later.run("governor wait")
    assert outcomes(later) == {"b1": "finished", "b2": "finished"}


@pytest.mark.parametrize("daemon", ["root's", "the user's"])
def test_jobs_survive_a_logout(guest, daemon):
    if daemon == "the user's":
        guest.run("systemctl stop governor")
    login = guest.log_in()
    assert submit_two(login) == "b1"
    log_out(login)
    assert_both_run_unattended(login)


def test_where_a_logout_kills_submit_says_how_to_prevent_it(guest, kill_at_logout, linger):
    login = guest.log_in()
    assert ADVICE in submit_two(login)
    linger()
    log_out(login)
    assert_both_run_unattended(login)


def test_a_logout_that_kills_loses_no_job(guest, kill_at_logout):
    login = guest.log_in()
    submit_two(login)
    log_out(login)
    until(lambda: not guest.succeeds(f"pgrep --uid {login.uid}"), "the user's processes to end")
    assert login.ran() == []

    later = guest.log_in()
    later.run("governor wait b2")
    assert outcomes(later) == {"b1": "interrupted", "b2": "finished"}


def test_jobs_from_a_desktop_terminal_survive_its_closing(guest):
    login = guest.log_in()
    guest.log_in()  # keeps the user's manager running
    login.enter_app_scope("terminal")
    assert ADVICE in submit_two(login)
    guest.run(f"echo 1 >{login.scope}/cgroup.kill")
    assert_both_run_unattended(login)


def assert_only_a_retry_runs_the_first_again(login) -> None:
    login.run("governor wait b2")
    assert outcomes(login) == {"b1": "interrupted", "b2": "finished"}
    assert login.ran() == ["second"]
    login.run("touch go; governor retry --failed && governor wait")
    assert login.ran() == ["second", "held"]


def test_after_a_reboot_the_queue_of_a_user_who_lingers_resumes_by_itself(guest, linger):
    linger()
    login = guest.log_in()
    login.run("governor-run true before-the-reboot")
    assert submit_two(login) == "b1"
    guest.reboot()

    until(lambda: login.ran() == ["second"], "the waiting job to run", 3 * WAIT_S)
    jobs = json.loads(guest.run("governor history --json"))["jobs"]
    assert any("before-the-reboot" in job["argv"] for job in jobs)
    assert_only_a_retry_runs_the_first_again(guest.log_in())


def test_after_a_crash_the_queue_resumes_when_its_user_is_back(guest):
    login = guest.log_in()
    submit_two(login)
    guest.reboot("reboot --force --force")
    assert login.ran() == []
    assert_only_a_retry_runs_the_first_again(guest.log_in())
