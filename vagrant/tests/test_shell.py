"""`governor shell` for a user who has no root daemon to join."""

import pytest
from guest import COMPILE, PROGRAMS, until

pytestmark = pytest.mark.usefixtures("no_root_daemon")


def queue_a_compile(login, observer) -> dict:
    """In the foreground, since that is where signals can stop a compiler safely."""
    login.type(COMPILE)

    def named_jobs() -> list[dict]:  # in an emulated machine, even make can be heavy
        return [job for job in observer.governor("queue") if not job["heavy"]]

    jobs = until(named_jobs, "the compile to be queued")
    assert [(job["program"], job["state"]) for job in jobs] == [("c++", "queued")], jobs
    return jobs[0]


def assert_compiles_once_there_is_room(login, observer) -> None:
    assert observer.attempt("test -e 1.o")[0] == 1
    observer.run("governor ctl set -L 1")
    login.run("test -e 1.o")


def test_in_a_desktop_terminal_jobs_get_cgroups_inside_its_scope(guest):
    login = guest.log_in()
    login.enter_app_scope("terminal")
    login.enter_governed_shell(limit=0)
    observer = guest.log_in()
    job = queue_a_compile(login, observer)

    assert job["cgroup"].startswith(f"{login.scope}/governor-")
    until(lambda: guest.is_frozen(job["pid"]), "the compile to be frozen")
    assert_compiles_once_there_is_room(login, observer)
    assert login.governor("ctl status")["freezer"] == "cgroup"


@pytest.mark.parametrize("has_manager", [True, False], ids=["user manager", "no user manager"])
def test_in_an_ssh_login_jobs_stay_in_its_scope_and_get_signals(guest, has_manager):
    if not has_manager:
        guest.run("systemctl mask --runtime user@$(id -u user1).service")
    login = guest.log_in("user1")
    assert guest.succeeds(f"systemctl is-active user@{login.uid}.service") == has_manager
    login.enter_governed_shell(limit=0)
    observer = guest.log_in()
    job = queue_a_compile(login, observer)

    assert job["cgroup"] is None
    assert guest.cgroup(job["pid"]) == login.scope
    assert observer.governor("ctl status")["freezer"] == "signal"
    assert_compiles_once_there_is_room(login, observer)


def test_nohup_outlives_the_logout_and_the_users_manager(guest):
    login = guest.log_in()
    login.enter_governed_shell(limit=2)
    plain = login.start("nohup sleep 777")
    job = login.start("nohup governor-run sleep 777")
    until(lambda: guest.run("pgrep --count --exact sleep || true") == "2", "both to start")

    login.type("exit")
    until(lambda: "waited in all" in login.screen(), "the governed shell to end")
    login.type("exit")
    until(lambda: login.ssh.poll() is not None, "the logout")
    # logind would do this 10 s after the login's scope became empty.
    guest.run(f"systemctl stop user@{login.uid}.service")

    for pid in (plain, job):
        assert guest.succeeds(f"grep -q '^State:.S' /proc/{pid}/status")
        assert guest.cgroup(pid) == login.scope


def test_a_job_stays_under_the_limit_of_its_login(guest):
    login = guest.log_in()
    guest.run(f"systemctl set-property --runtime session-{login.session}.scope MemoryMax=300M")
    login.enter_governed_shell(limit=2)

    login.run(f"governor-run python3 {PROGRAMS}/work.py 50 0")
    status, _ = login.attempt(f"governor-run python3 {PROGRAMS}/work.py 500 0")
    assert status == 128 + 9
    assert guest.count(f"{login.scope}/memory.events", "oom_kill") >= 1
    until(lambda: len(login.governor("history")["jobs"]) == 2, "both to be recorded as jobs")


@pytest.mark.parametrize("freezer", ["cgroup", "signal"])
def test_a_dropped_connection_leaves_no_job_and_no_daemon(guest, freezer):
    login, observer = guest.log_in(), guest.log_in()
    if freezer == "cgroup":
        login.enter_app_scope("terminal")
    login.enter_governed_shell(limit=0)
    login.type(COMPILE)
    (job,) = until(lambda: observer.governor("queue"), "the compile to be queued")
    if freezer == "cgroup":
        until(lambda: guest.is_frozen(job["pid"]), "it to be frozen")

    login.hang_up()
    observer.hang_up()
    until(lambda: not guest.succeeds(f"pgrep --uid {login.uid}"), "the user's processes to end")
    assert guest.job_cgroups() == []
