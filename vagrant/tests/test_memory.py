"""Freezing, swap, the two OOM killers, and the estimates that keep jobs away from them."""

import os

import pytest
from guest import ESTIMATES, PROGRAMS, WAIT_S, until

BUILD = f"make -f {PROGRAMS}/hungry.mk -j5"
ROUNDS = int(os.environ.get("TEST_OOM_ROUNDS", "1"))


@pytest.mark.parametrize("round_number", range(ROUNDS))  # the reset after each clears the estimates
def test_a_build_that_the_oom_killer_ends_finishes_when_governed(guest, round_number):
    guest.configure(limit=8)  # room for all five, so that only memory holds any back
    login = guest.log_in()
    kills = guest.count("/proc/vmstat", "oom_kill")

    status, output = login.attempt(f"LOAD=off {BUILD}", 3 * WAIT_S)
    assert status != 0
    assert "Killed" in output
    assert guest.count("/proc/vmstat", "oom_kill") > kills

    login.run(f"governor-run python3 {PROGRAMS}/work.py 0 0")  # a past that misleads
    kills = guest.count("/proc/vmstat", "oom_kill")
    login.run(f"{BUILD} PREFIX=governor-run", 3 * WAIT_S)
    assert guest.count("/proc/vmstat", "oom_kill") == kills
    assert guest.service("NRestarts") == "0"


def leave_room_for(guest, mib: int) -> None:
    """Make memory short for jobs only. The kernel has plenty, so it swaps and kills nothing."""
    reserve = guest.mib("/proc/meminfo", "MemAvailable") - mib
    guest.configure(limit=8, memory_reserve=f"{reserve}M")


def test_with_swap_a_job_that_is_frozen_for_memory_is_paged_out(guest, swap):
    login = guest.log_in()
    leave_room_for(guest, 400)
    grow = f"governor run --memory 10M python3 {PROGRAMS}/grow.py 500 15"  # so that both start
    pids = [login.start(grow) for _ in range(2)]

    (job,) = until(lambda: [j for j in guest.queue() if j["state"] == "frozen"], "a frozen job")
    assert "memory" in job["reason"]
    status = f"/proc/{job['pid']}/status"
    until(lambda: guest.mib(status, "VmSwap") > guest.mib(status, "RssAnon"), "it to be paged out")

    login.run(f"touch go; wait {pids[0]} && wait {pids[1]}")


def test_the_oom_killer_takes_the_job_and_not_a_larger_editor(guest):
    editor = guest.log_in().start_editor(guest.mib("/proc/meminfo", "MemTotal") * 3 // 5)
    login = guest.log_in()
    kills = guest.count("/proc/vmstat", "oom_kill")

    job = login.start(f"governor-run python3 {PROGRAMS}/grow.py 1500 3")
    until(lambda: not (guest.is_alive(job) and guest.is_alive(editor)), "the OOM killer")
    assert guest.is_alive(editor)
    assert login.attempt(f"wait {job}")[0] == 128 + 9
    assert guest.count("/proc/vmstat", "oom_kill") == kills + 1
    assert until(lambda: guest.outcomes().get(job), "the job's history") == "out of memory"


def start_work_beside(guest, terminal, daemon: str) -> tuple[int, int]:
    """Return the pids of a terminal's shell and of a quiet job in it."""
    if daemon == "user's":
        terminal.enter_governed_shell(limit=8)
    else:
        guest.configure(limit=8)
    return int(terminal.run("echo $$")), terminal.start_job("sleep 999")


def test_the_oom_killer_takes_a_job_without_its_terminal_or_the_job_beside_it(guest, daemon):
    terminal = guest.log_in()
    terminal.enter_app_scope("terminal")
    policy = terminal.run("systemctl --user show --value --property OOMPolicy terminal.scope")
    assert "stop" in policy
    bystanders = start_work_beside(guest, terminal, daemon)
    terminal.confine("MemoryMax=500M")

    assert terminal.attempt(f"governor-run python3 {PROGRAMS}/work.py 700 0")[0] == 128 + 9
    terminal.run("systemctl --user is-active terminal.scope")
    assert all(map(guest.is_alive, bystanders))


def test_systemd_oomd_kills_one_job_and_nothing_else(guest, oomd, daemon):
    desktop, terminal = guest.log_in(), guest.log_in()
    desktop.enter_app_scope("editor")
    terminal.enter_app_scope("terminal")
    bystanders = [desktop.start_editor(200), *start_work_beside(guest, terminal, daemon)]
    job = terminal.start_job(f"python3 {PROGRAMS}/grow.py 150 0")
    directory = guest.cgroup(job)
    assert guest.is_in_a_tree(job)

    watched = "ManagedOOMMemoryPressure=kill ManagedOOMMemoryPressureLimit=5%"
    guest.run(f"systemctl set-property --runtime user@{terminal.uid}.service {watched}")
    guest.run(f"echo 60M >{directory}/memory.high")  # as a machine that is short of memory would
    until(lambda: not guest.is_alive(job), "systemd-oomd to kill")
    killed = f"Killed {directory.removeprefix('/sys/fs/cgroup')} due to memory pressure"
    invocation = guest.run("systemctl show --value --property InvocationID systemd-oomd")
    journal = f"journalctl --output cat _SYSTEMD_INVOCATION_ID={invocation}"
    until(lambda: killed in guest.run(journal), "systemd-oomd to say so")
    assert all(map(guest.is_alive, bystanders))


def test_under_systemd_oomd_a_job_that_must_stay_in_its_scope_gets_no_cgroup(guest, oomd):
    terminal = guest.log_in()
    terminal.enter_app_scope("terminal", "MemoryHigh=500M")
    assert guest.cgroup(terminal.start_job("sleep 999")) == terminal.scope
    assert terminal.governor("status")["freezer"] == "signal"


def test_estimates_survive_a_restart(guest):
    login = guest.log_in()
    leave_room_for(guest, 500)
    large = f"governor-run python3 {PROGRAMS}/work.py 700 3"
    busy = login.start(f"governor-run sh {PROGRAMS}/spin")  # alone, any job would start
    until(lambda: guest.states() == [(busy, "running")], "the small job to run")
    login.run(large)  # its size is not known yet
    until(lambda: guest.states() == [(busy, "running")], "the large job to end")

    guest.run("systemctl restart governor")
    assert guest.succeeds(f"test -s {ESTIMATES}")
    job = login.start(large)
    until(lambda: (job, "queued") in guest.states(), "the large job to be queued")
    login.run("governor-run true")
    assert (job, "queued") in guest.states()

    login.run(f"kill {busy}; wait {job}")
