"""Jobs yield the CPU to their user's other work, because their tree is made an idle group."""

import re

import pytest
from guest import GRACE_S, PROGRAMS, until

IDLE = "idle"
NORMAL_WEIGHT = "100"
NEARLY_ALL = 0.85  # equals get 0.5
LIMIT = 8  # so that no job waits for a CPU
# Here `nice` alone would give the foreground most of the CPU, and hide a weight that fails.
NO_NICE = "mkdir -p .config/governor; echo 'nice = 0' >.config/governor/config.toml"


def tree_of(guest, job: int) -> str:
    scope = guest.cgroup(job).rpartition("/")[0]
    above = scope.rpartition("/")[0]
    return above if above.endswith("/governor.slice") else scope


def await_weight(guest, tree: str, expected: str) -> None:
    def weight() -> str:
        is_idle = f"grep -qx 1 {tree}/cpu.idle && echo {IDLE}"
        return guest.run(f"{is_idle} || cat {tree}/cpu.weight || echo {NORMAL_WEIGHT}")  # if gone

    until(lambda: weight() == expected, f"a weight of {expected} on {tree}")


def fill_the_cpus(login) -> tuple[list[int], str]:
    """Return two busy jobs and their tree, once that has been lowered."""
    jobs = [login.start_job(f"sh {PROGRAMS}/spin") for _ in range(2)]
    await_weight(login.guest, tree := tree_of(login.guest, jobs[0]), IDLE)
    return jobs, tree


def share(foreground, jobs: list[int]) -> float:
    output = foreground.run(f"LOAD=off python3 {PROGRAMS}/burst.py {' '.join(map(str, jobs))}")
    return float(re.search(r"share=(\S+)", output)[1])


@pytest.mark.parametrize("place", ["desktop terminal", "ssh login"])
def test_under_roots_daemon_jobs_yield_to_their_own_terminal(guest, place):
    guest.configure(limit=LIMIT, nice=0)
    login = guest.log_in()
    if place == "desktop terminal":
        login.enter_app_scope("terminal")
    jobs, tree = fill_the_cpus(login)

    assert share(login, jobs) > NEARLY_ALL
    assert login.governor("status")["priority"] == "cgroup"
    guest.run(f"kill {' '.join(map(str, jobs))}")
    await_weight(guest, tree, NORMAL_WEIGHT)


def test_without_root_jobs_yield_to_the_desktop_and_to_their_own_terminal(guest, no_root_daemon):
    build, editor = guest.log_in(), guest.log_in()
    build.enter_app_scope("terminal", slice="app-org.gnome.Terminal.slice")
    editor.enter_app_scope("editor")
    build.run(NO_NICE)
    build.enter_governed_shell(LIMIT)
    build.start_editor()
    jobs, tree = fill_the_cpus(build)

    assert share(editor, jobs) > NEARLY_ALL
    assert share(build, jobs) > NEARLY_ALL
    editor.run("systemctl --user daemon-reload")
    await_weight(guest, tree, IDLE)


def test_a_server_yields_while_it_computes(guest, no_root_daemon):
    build, editor = guest.log_in(), guest.log_in()
    build.enter_app_scope("terminal")
    editor.enter_app_scope("editor")
    build.enter_governed_shell(LIMIT)
    servers = [build.start_editor() for _ in range(2)]

    guest.run(f"kill -USR1 {servers[0]} {servers[1]}")
    until(lambda: all(map(guest.is_in_a_tree, servers)), "the servers to become jobs")
    await_weight(guest, build.tree, IDLE)
    assert share(editor, servers) > NEARLY_ALL
    guest.run(f"kill -USR1 {servers[0]} {servers[1]}")
    until(lambda: {guest.cgroup(pid) for pid in servers} == {build.scope}, "them to return")


def test_jobs_compete_with_lasting_work_until_it_has_passed(guest):
    guest.configure(limit=LIMIT)
    login = guest.log_in()
    _, tree = fill_the_cpus(login)
    loops = [login.start(f"LOAD=off sh {PROGRAMS}/spin") for _ in range(2)]
    await_weight(guest, tree, NORMAL_WEIGHT)
    guest.run(f"kill {loops[0]} {loops[1]}")
    await_weight(guest, tree, IDLE)


def test_with_low_priority_off_jobs_compete_as_equals(guest):
    guest.configure(limit=LIMIT, low_priority=False)
    build, foreground = guest.log_in(), guest.log_in()
    jobs = [build.start_job(f"sh {PROGRAMS}/spin") for _ in range(2)]

    assert share(foreground, jobs) == pytest.approx(0.5, abs=0.15)
    assert guest.status()["priority"] == "off"


def test_when_the_daemon_is_killed_the_weight_is_restored_and_the_tree_goes(guest, no_restart):
    guest.configure(limit=LIMIT, grace=10 * GRACE_S)
    login = guest.log_in()
    jobs, tree = fill_the_cpus(login)

    guest.run(f"kill -KILL {guest.service('MainPID')}")
    await_weight(guest, tree, NORMAL_WEIGHT)
    assert all(map(guest.is_in_a_tree, jobs))
    until(lambda: not guest.trees(), "the tree to go")
    assert {guest.cgroup(job) for job in jobs} == {login.scope}
    assert guest.service("ActiveState") == "failed"
