"""`governor shell` for a user who has no root daemon to join."""

import pytest
from guest import COMPILE, until


@pytest.fixture(autouse=True)
def no_root_daemon(guest):
    guest.run("systemctl stop governor")


def enter_shell(login) -> None:
    login.type("governor shell -L 0 -- env PS1= bash --norc")
    assert login.run("echo $GOVERNOR_SPOOL")
    assert login.governor("ctl status")["uid"] == login.uid


def queue_a_compile(login) -> dict:
    login.start(COMPILE)
    (job,) = until(lambda: login.governor("queue"), "the compile to be queued")
    assert job["state"] == "queued"
    return job


def assert_compiles_once_there_is_room(login) -> None:
    assert login.attempt("test -e 1.o")[0] == 1
    login.run("governor ctl set -L 1; wait; test -e 1.o")


def test_it_gets_cgroups_from_the_users_own_manager(guest):
    login = guest.log_in()
    enter_shell(login)
    job = queue_a_compile(login)

    assert job["cgroup"].startswith(f"{login.slice}/user@{login.uid}.service/")
    until(lambda: guest.is_frozen(job["pid"]), "the compile to be frozen")
    assert_compiles_once_there_is_room(login)
    assert login.governor("ctl status")["freezer"] == "cgroup"


def test_it_uses_signals_where_the_user_has_no_manager(guest):
    guest.run("systemctl mask --runtime user@$(id -u user1).service")
    login = guest.log_in("user1")
    assert not guest.succeeds(f"systemctl is-active user@{login.uid}.service")
    enter_shell(login)
    job = queue_a_compile(login)

    assert job["cgroup"] is None
    assert login.governor("ctl status")["freezer"] == "signal"
    assert_compiles_once_there_is_room(login)


def test_a_dropped_connection_leaves_no_job_and_no_daemon(guest):
    login = guest.log_in()
    enter_shell(login)
    login.type(COMPILE)
    (folder,) = until(guest.job_cgroups, "the compile to become a job")
    until(lambda: guest.count(f"{folder}/cgroup.events", "frozen"), "it to be frozen")

    login.hang_up()
    until(lambda: not guest.succeeds(f"pgrep --uid {login.uid}"), "the user's processes to end")
    assert guest.job_cgroups() == []
