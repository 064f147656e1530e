"""Freezing, swap, the two OOM killers, and the estimates that keep jobs away from them."""

import os

import pytest
from guest import ESTIMATES, PROGRAMS, WAIT_S, until

BUILD = f"make -f {PROGRAMS}/hungry.mk -j5"
LEAK = f"python3 {PROGRAMS}/leak.py"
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


def test_the_oom_killer_takes_a_leak_and_not_a_larger_editor(guest):
    editor = guest.log_in().start_editor(guest.mib("/proc/meminfo", "MemTotal") * 3 // 5)
    login = guest.log_in()

    job = login.start(f"{LEAK} 1500 60")
    assert login.attempt(f"wait {job}")[0] == 128 + 9
    assert guest.is_alive(editor)
    assert "is frozen. It had grown to" in login.screen()
    assert until(lambda: guest.outcomes().get(job), "the job's history") == "out of memory"


@pytest.mark.parametrize(
    ("limits", "with_oomd"),
    [((), False), ((), True), (("MemoryMax=800M",), False)],
    ids=["in the tree", "in the tree, with swap and systemd-oomd", "in its scope"],
)
def test_a_leak_dies_without_the_terminal_that_a_kill_would_stop(
    guest, no_root_daemon, request, limits, with_oomd
):
    terminal = guest.log_in()
    if with_oomd:
        request.getfixturevalue("swap")
        guest.start_stock_oomd(terminal.uid)
    terminal.enter_app_scope("terminal", *limits)
    terminal.enter_governed_shell()
    server = terminal.start_editor(30)
    assert terminal.attempt(f"{LEAK} 4000 60", 3 * WAIT_S)[0] in (128 + 9, 128 + 15)
    until(lambda: "is ended: out of memory" in terminal.screen(), "the reason")
    terminal.run("systemctl --user is-active terminal.scope")
    assert guest.is_alive(server)


def test_a_job_that_needs_nearly_all_the_memory_finishes(guest):
    guest.configure(end_runaway_after=0)
    login = guest.log_in()
    login.run(f"{LEAK} {guest.mib('/proc/meminfo', 'MemAvailable') * 95 // 100} 200")


def test_a_leak_swaps_out_its_own_pages_and_not_the_editors(guest, swap):
    editor = guest.log_in().start_editor(300)
    assert guest.log_in().attempt(f"{LEAK} 4000 60", 3 * WAIT_S)[0] == 128 + 9
    assert guest.mib(f"/proc/{editor}/status", "VmSwap") < 10


@pytest.mark.parametrize("kind", ["swap", "zram"])
def test_a_job_that_swaps_finishes_beside_systemd_oomd(guest, request, kind):
    request.getfixturevalue(kind)
    guest.configure(end_runaway_after=0)
    desktop, terminal = guest.log_in(), guest.log_in()
    desktop.start_editor(400)
    terminal.enter_app_scope("terminal")
    guest.start_stock_oomd(terminal.uid)
    size = guest.mib("/proc/meminfo", "MemAvailable") + 150
    swapped = guest.count("/proc/vmstat", "pswpout")
    terminal.run(f"{LEAK} {size} 200 2", 3 * WAIT_S)
    assert guest.count("/proc/vmstat", "pswpout") > swapped


def test_a_job_bigger_than_the_memory_does_not_fill_the_swap_for_systemd_oomd(
    guest, no_root_daemon, swap
):
    terminal = guest.log_in()
    terminal.enter_app_scope("terminal")
    guest.start_stock_oomd(terminal.uid)
    terminal.enter_governed_shell()
    terminal.run(f"{LEAK} 2000 200 1", 3 * WAIT_S)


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
    job = terminal.start_job(f"python3 {PROGRAMS}/grow.py 700 30")
    guest.run(f"echo 100M >{guest.cgroup(job)}/memory.max")  # which the daemon does not watch

    assert terminal.attempt(f"wait {job}")[0] == 128 + 9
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
    guest.configure(limit=8, memory_limit="750M")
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
