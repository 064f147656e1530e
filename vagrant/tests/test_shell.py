"""`governor shell` for a user who has no root daemon to join."""

import pytest
from guest import COMPILE, PROGRAMS, not_heavy, until

pytestmark = pytest.mark.usefixtures("no_root_daemon")


def queue_a_compile(login, observer) -> dict:
    """In the foreground, since that is where signals can stop a compiler safely."""
    login.type(COMPILE)
    jobs = until(lambda: not_heavy(observer.governor("queue")), "the compile to be queued")
    assert [(job["program"], job["state"]) for job in jobs] == [("c++", "queued")], jobs
    return jobs[0]


def assert_compiles_once_there_is_room(login, observer) -> None:
    assert observer.attempt("test -e 1.o")[0] == 1
    observer.run("governor ctl set -L 1")
    login.run("test -e 1.o")


@pytest.mark.parametrize("place", ["desktop terminal", "ssh login"])
def test_jobs_get_cgroups_in_the_tree_also_under_systemd_oomd(guest, oomd, place):
    login = guest.log_in()
    if place == "desktop terminal":
        login.enter_app_scope("terminal")
    login.enter_governed_shell(limit=0)
    observer = guest.log_in()
    job = queue_a_compile(login, observer)

    assert job["cgroup"].startswith(f"{login.tree}/governor-jobs-")
    until(lambda: guest.is_frozen(job["pid"]), "the compile to be frozen")
    assert_compiles_once_there_is_room(login, observer)
    status = login.governor("status")
    assert (status["freezer"], status["priority"]) == ("cgroup", "cgroup")
    assert any("rank equal" in note for note in status["notes"]) == (place == "ssh login")
    assert guest.cgroup(int(login.run("echo $$"))) == login.scope


def test_from_a_plain_ssh_login_run_and_submit_use_the_tree(guest):
    guest.log_in().enter_governed_shell()
    login = guest.log_in()
    assert guest.is_in_a_tree(login.start_job("sleep 999"))
    script = "until grep /governor-jobs- /proc/$$/cgroup; do sleep 0.2; done"  # once it has lasted
    login.run(f"governor submit sh -c '{script}'; governor wait")
    assert "/governor-jobs-" in login.run("governor log b1")


@pytest.mark.parametrize("cause", ["no user manager", "KillUserProcesses"])
def test_where_a_login_keeps_its_jobs_they_get_signals_and_status_says_why(guest, request, cause):
    if cause == "no user manager":
        guest.run("systemctl mask --runtime user@$(id -u user1).service")
    else:
        request.getfixturevalue("kill_at_logout")
    login = guest.log_in("user1")
    login.enter_governed_shell(limit=0)
    observer = guest.log_in()
    job = queue_a_compile(login, observer)

    assert job["cgroup"] is None
    assert guest.cgroup(job["pid"]) == login.scope
    assert_compiles_once_there_is_room(login, observer)
    status = login.governor("status")
    assert (status["freezer"], status["priority"]) == ("signal", "nice")
    said = cause if cause == "KillUserProcesses" else "systemd cannot be asked"
    assert any(said in note for note in status["notes"])


def test_a_job_stays_under_the_limit_of_its_login(guest):
    login = guest.log_in()
    guest.run(f"systemctl set-property --runtime session-{login.session}.scope MemoryMax=300M")
    login.enter_governed_shell(limit=2)

    login.run(f"governor-run python3 {PROGRAMS}/work.py 50 0")
    status, _ = login.attempt(f"governor-run python3 {PROGRAMS}/work.py 500 0")
    assert status == 128 + 9
    assert guest.count(f"{login.scope}/memory.events", "oom_kill") >= 1
    until(lambda: len(login.governor("history")["jobs"]) == 2, "both to be recorded as jobs")


@pytest.mark.parametrize("place", ["desktop terminal", "ssh login"])
def test_a_dropped_connection_leaves_no_job_and_no_daemon(guest, place):
    login, observer = guest.log_in(), guest.log_in()
    if place == "desktop terminal":
        login.enter_app_scope("terminal")
    login.enter_governed_shell(limit=0)
    job = queue_a_compile(login, observer)
    until(lambda: guest.is_frozen(job["pid"]), "it to be frozen")

    login.hang_up()
    observer.hang_up()
    until(lambda: not guest.succeeds(f"pgrep --uid {login.uid}"), "the user's processes to end")
    assert guest.job_cgroups() == []
