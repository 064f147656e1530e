"""A job that has moved out of its login lives as long as it would have there, and no longer."""

import pytest
from guest import GRACE_S, until

MANAGER_STOPS_S = 10  # after a user's last login has become empty


@pytest.fixture
def log_in(guest, daemon):
    """Returns a function that opens a governed login."""

    def log_in():
        login = guest.log_in()
        if daemon == "user's":
            login.run("mkdir -p .config/governor")
            login.run(f"echo 'grace = {GRACE_S}' >.config/governor/config.toml")
            login.enter_governed_shell(limit=8)
        return login

    if daemon == "root's":
        guest.configure(limit=8, grace=GRACE_S)
    return log_in


def assert_outlives_the_logout(login, pid: int) -> None:
    guest = login.guest
    login.run("touch /dev/shm/kept $XDG_RUNTIME_DIR/kept")
    login.log_out()
    guest.run(f"sleep {MANAGER_STOPS_S + 5}")
    assert guest.succeeds(f"grep -q '^State:.S' /proc/{pid}/status")
    guest.run(f"rm /dev/shm/kept /run/user/{login.uid}/kept")

    guest.run(f"kill {pid}")
    until(lambda: not guest.succeeds(f"test -e {login.scope}"), "the login to end")
    until(lambda: not guest.succeeds(f"pgrep --uid {login.uid}"), "the user's processes to end")
    assert guest.trees() == []


def test_a_job_under_nohup_outlives_the_logout(guest, log_in):
    login = log_in()
    job = login.start_job("sleep 777", prefix="nohup")
    assert guest.cgroup(job) != login.scope
    assert_outlives_the_logout(login, job)


def test_it_does_so_after_the_daemon_has_stopped(guest, log_in):
    login = log_in()
    job = login.start_job("sleep 777", prefix="nohup")
    assert guest.cgroup(job) != login.scope
    own = login.governor("status")["uid"] == login.uid
    (login if own else guest).run("governor ctl stop")
    until(lambda: not guest.is_in_a_tree(job), "the job to leave the tree")
    assert_outlives_the_logout(login, job)


def test_terminate_session_ends_that_logins_jobs_even_detached_ones(guest, log_in):
    login, other = log_in(), log_in()
    login.run("governor-run setsid --fork sh -c 'echo $$ >left; exec sleep 777' >/dev/null 2>&1")
    left = int(until(lambda: guest.run(f"cat {login.home}/left || true"), "the detached process"))
    job, spared = login.start_job("sleep 777", prefix="nohup"), other.start_job("sleep 777")
    assert guest.cgroup(job) != login.scope

    guest.run(f"loginctl terminate-session {login.session}")
    until(lambda: not (guest.is_alive(job) or guest.is_alive(left)), "the login's jobs to end")
    assert guest.is_alive(spared)


def test_where_a_logout_kills_it_kills_the_jobs_too(guest, kill_at_logout, log_in):
    login = log_in()
    guest.log_in()  # keeps the user's manager running
    job = login.start_job("sleep 777", prefix="nohup")
    assert guest.cgroup(job).startswith(login.scope)
    login.log_out()
    until(lambda: not guest.is_alive(job), "the job to end")


def test_pkill_python_does_not_end_the_jobs(guest, log_in):
    login = log_in()
    job = login.start_job("sleep 777", prefix="nohup")
    anchor = guest.run(
        f"grep -xFf {login.scope}/cgroup.procs <(pgrep --full 'governor.jobs.ancho[r]')"
    )
    guest.run(f"kill {anchor}; sleep 3")
    assert guest.is_alive(job) and guest.is_alive(int(anchor))


def test_a_job_outlives_the_logout_after_its_anchor_was_killed(guest, log_in):
    login = log_in()
    job = login.start_job("sleep 777", prefix="nohup")
    in_login = f"grep -xFf {login.scope}/cgroup.procs"
    until(lambda: guest.succeeds(f"pgrep --full 'read lin[e] <&2' | {in_login}"), "the understudy")
    find = f"pgrep --full 'governor.jobs.ancho[r]' | {in_login}"
    killed = set(guest.run(find).split())
    guest.run(f"kill -KILL {' '.join(killed)}")
    until(lambda: set(guest.run(f"{find} || true").split()) - killed, "a new anchor")
    assert_outlives_the_logout(login, job)


def test_beside_a_desktop_a_job_stays_in_its_ssh_login(guest):
    session = "-E XDG_SESSION_TYPE=wayland -E XDG_SESSION_CLASS=user"
    guest.run(f"systemd-run --collect -p User=user1 -p PAMName=login {session} sleep 999")
    until(lambda: guest.run("loginctl show-user --value -p Display user1 || true"), "the desktop")
    login = guest.log_in()
    assert guest.cgroup(login.start_job("sleep 777")).startswith(f"{login.scope}/governor-")
    assert any("polkit" in note for note in login.governor("status")["notes"])


@pytest.mark.parametrize("limit", ["MemoryMax=300M", "CPUQuota=50%", "TasksMax=200"])
def test_a_job_stays_in_a_terminal_that_has_a_limit(guest, limit):
    login = guest.log_in()
    login.enter_app_scope("terminal", limit)
    assert guest.cgroup(login.start_job("sleep 777")).startswith(f"{login.scope}/governor-")
    assert any("has a limit of its own" in note for note in login.governor("status")["notes"])
