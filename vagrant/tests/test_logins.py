import re

import pytest
from guest import PROGRAMS, USERS, WAIT_S, until

COMPILES = 12


def objects(login) -> int:
    return len(login.guest.run(f"find {login.home} -maxdepth 1 -name '*.o'").split())


def test_two_users_share_equally_however_wide_their_builds(guest):
    wide, narrow = map(guest.log_in, USERS)
    wide.start(f"make -f {PROGRAMS}/compile.mk -j12 COUNT=200")
    until(lambda: objects(wide), "the wide build to get going")
    narrow.start(f"make -f {PROGRAMS}/compile.mk -j3 COUNT=200")
    until(lambda: objects(narrow), "the narrow build to get going")

    def both_wait() -> bool:  # between two compiles, the narrow build may have none in the queue
        return {job["user"] for job in guest.queue() if job["state"] == "queued"} == set(USERS)

    until(both_wait, "both builds to have a job queued")
    before = objects(wide), objects(narrow)
    until(lambda: objects(narrow) >= before[1] + COMPILES, "the narrow build", 3 * WAIT_S)
    # First come, first served would give the wide build four compiles for each of the other's.
    assert objects(wide) - before[0] == pytest.approx(COMPILES, abs=COMPILES / 3)


def assert_gets_a_cgroup_in_its_slice(login) -> None:
    path = login.run("governor-run cat /proc/self/cgroup").rpartition("0::")[2]
    assert f"/sys/fs/cgroup{path}".startswith(f"{login.slice}/governor-jobs-")


def test_a_job_stays_under_its_users_memory_limit(guest):
    login = guest.log_in()
    login.confine("MemoryMax=200M")
    assert_gets_a_cgroup_in_its_slice(login)

    login.run(f"governor-run python3 {PROGRAMS}/work.py 50 0")
    status, _ = login.attempt(f"governor-run python3 {PROGRAMS}/work.py 400 0")
    assert status == 128 + 9
    assert guest.count(f"{login.slice}/memory.events", "oom_kill") >= 1


def test_a_job_stays_under_its_users_cpu_quota(guest):
    login = guest.log_in()
    login.confine("CPUQuota=25%")
    assert_gets_a_cgroup_in_its_slice(login)

    throttled = guest.count(f"{login.slice}/cpu.stat", "nr_throttled")
    output = login.run(f"governor-run python3 {PROGRAMS}/work.py 0 1")
    assert float(re.search(r"share=(\S+)", output)[1]) < 0.3
    assert guest.count(f"{login.slice}/cpu.stat", "nr_throttled") > throttled


def assert_session_is_gone(login) -> None:
    until(lambda: not login.guest.succeeds(f"test -e {login.scope}"), "the session's cgroup to go")
    assert login.guest.job_cgroups() == []
    assert login.guest.queue() == []
    until(lambda: not login.guest.trees(), "the tree to go")


@pytest.mark.parametrize("ending", ["connection drops", "admin ends it"])
def test_a_session_that_ends_leaves_nothing_frozen(guest, backlog, ending):
    login = backlog.login
    # At its prompt bash may take a hang-up for `exit`, and pass it on to no job.
    login.type("governor-run true")
    until(lambda: len(guest.queue()) > len(backlog.pids), "a job in the foreground")
    if ending == "connection drops":
        login.hang_up()
    else:
        guest.run(f"loginctl terminate-session {login.session}")
    until(lambda: not any(map(guest.is_alive, backlog.pids)), "the jobs to end")
    assert_session_is_gone(login)
    assert not {"a", "b", "c"} & set(login.ran())


def test_background_jobs_outlive_an_exit_as_they_would_ungoverned(guest, backlog):
    backlog.login.type("exit")
    until(lambda: backlog.login.ssh.poll() is not None, "the logout")
    backlog.assert_intact()

    guest.run(f"governor ctl set -L 2; governor ctl thaw {backlog.held}")
    backlog.assert_each_runs_once()
    assert_session_is_gone(backlog.login)
