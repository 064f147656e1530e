"""Jobs yield the CPU to their user's other work, because their scope gets the lowest weight."""

import re

import pytest
from guest import GRACE_S, PROGRAMS, until

LOWEST_WEIGHT = 1
NORMAL_WEIGHT = 100
NEARLY_ALL = 0.85  # equals get 0.5
LIMIT = 8  # so that no job waits for a CPU


def weight(login) -> int:
    """A scope has no such file until the CPU controller is turned on for it."""
    return int(login.guest.run(f"cat {login.scope}/cpu.weight || echo {NORMAL_WEIGHT}"))


def await_weight(login, expected: int) -> None:
    until(lambda: weight(login) == expected, f"a weight of {expected} on {login.scope}")


def fill_the_cpus(login) -> list[int]:
    pids = [login.start(f"governor-run sh {PROGRAMS}/spin") for _ in range(2)]
    started = " && ".join(f"grep -qx sh /proc/{pid}/comm" for pid in pids)
    until(lambda: login.guest.succeeds(started), "the jobs to start")
    return pids


def share(foreground, jobs: list[int]) -> float:
    output = foreground.run(f"LOAD=off python3 {PROGRAMS}/burst.py {' '.join(map(str, jobs))}")
    return float(re.search(r"share=(\S+)", output)[1])


def assert_restored_when_the_jobs_end(login, jobs: list[int]) -> None:
    await_weight(login, LOWEST_WEIGHT)
    login.guest.run(f"kill {' '.join(map(str, jobs))}")
    await_weight(login, NORMAL_WEIGHT)


def test_under_roots_daemon_jobs_yield_to_the_users_other_login(guest):
    guest.configure(limit=LIMIT)
    build, foreground = guest.log_in(), guest.log_in()
    jobs = fill_the_cpus(build)
    await_weight(build, LOWEST_WEIGHT)

    assert share(foreground, jobs) > NEARLY_ALL
    assert guest.status()["priority"] == "cgroup"
    assert_restored_when_the_jobs_end(build, jobs)


def test_without_root_jobs_yield_to_the_desktop(guest, no_root_daemon):
    build, foreground = guest.log_in(), guest.log_in()
    build.enter_app_scope("terminal")
    foreground.enter_app_scope("editor")
    # Here `nice` alone would give the foreground most of the CPU, and hide a weight that fails.
    build.run("mkdir -p .config/governor; echo 'nice = 0' >.config/governor/config.toml")
    build.enter_governed_shell(LIMIT)
    jobs = fill_the_cpus(build)
    await_weight(build, LOWEST_WEIGHT)

    assert share(foreground, jobs) > NEARLY_ALL
    assert foreground.governor("ctl status")["priority"] == "cgroup"
    assert_restored_when_the_jobs_end(build, jobs)


def test_with_low_priority_off_jobs_compete_as_equals(guest):
    guest.configure(limit=LIMIT, low_priority=False)
    build, foreground = guest.log_in(), guest.log_in()
    jobs = fill_the_cpus(build)

    assert share(foreground, jobs) == pytest.approx(0.5, abs=0.15)
    assert weight(build) == NORMAL_WEIGHT
    assert guest.status()["priority"] == "off"


def test_the_weight_is_restored_when_the_daemon_is_killed(guest, no_restart):
    guest.configure(limit=LIMIT, grace=GRACE_S)
    build = guest.log_in()
    jobs = fill_the_cpus(build)
    await_weight(build, LOWEST_WEIGHT)

    guest.run(f"kill -KILL {guest.service('MainPID')}")
    await_weight(build, NORMAL_WEIGHT)
    assert all(map(guest.is_alive, jobs))
    assert guest.service("ActiveState") == "failed"


def test_a_scope_is_not_lowered_while_it_has_a_bystander(guest):
    guest.configure(limit=LIMIT)
    login = guest.log_in()
    fill_the_cpus(login)
    await_weight(login, LOWEST_WEIGHT)

    editor = login.start_editor()
    await_weight(login, NORMAL_WEIGHT)
    later = guest.queue()[0]["ran"] + 10  # the load of the editor's start has passed by then
    until(lambda: guest.queue()[0]["ran"] > later, "the jobs to run on")
    assert weight(login) == NORMAL_WEIGHT

    guest.run(f"kill {editor}")
    await_weight(login, LOWEST_WEIGHT)
