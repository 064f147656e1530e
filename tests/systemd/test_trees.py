"""The job tree, under a real user's manager. Logins, weights and limits are tested in the VM."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest

from governor.jobs import job_cgroups
from governor.systemd import homes
from tests.desktop import cgroup_of
from tests.machine import BURN, is_alive, is_frozen, is_stopped, lines, makes_progress, until

DAEMONS = pytest.mark.parametrize("as_root", [False, True], ids=["user's daemon", "root's daemon"])
LEAVE_BEHIND = "sleep 999 & echo $! > log"
STUBBORN = "sh -c 'trap \"\" TERM; echo $$ > log; exec sleep 999' & :"


def assert_is_in_the_tree(desktop, job):
    directory = cgroup_of(job)
    assert directory.parent.parent == desktop.tree
    assert f"-{getattr(job, 'pid', job)}-" in directory.name


def assert_stays(desktop, terminal, because):
    job = desktop.machine.burner(**desktop.at(terminal))
    assert terminal in (cgroup_of(job), cgroup_of(job).parent)
    [note] = [note for note in desktop.status(terminal)["notes"] if "stay" in note]
    assert because in note


@DAEMONS
@pytest.mark.parametrize("kind", ["run", "shim", "caught", "heavy", "batch"])
def test_every_kind_of_job_goes_to_the_tree_and_is_frozen_there(plain, desktop, kind, as_root):
    terminal = desktop.terminal()
    desktop.start_daemon(as_root)
    compiler = shutil.copy("/bin/sh", plain.directory / "cc")
    plain.wrap("dash")
    commands = {
        "run": ("governor", "run", "sh"),
        "shim": ("dash",),
        "caught": ("governor", "shell", "timeout", "999", compiler),
        "heavy": ("governor", "shell", "sh"),
        "batch": ("governor", "submit", "sh"),
    }
    plain.start(*commands[kind], "-c", BURN, **desktop.at(terminal))
    [pid] = until(lambda: plain.in_state("running"))
    assert_is_in_the_tree(desktop, pid)
    plain.ask("freeze", pid)
    assert is_frozen(pid) and not is_stopped(pid)
    plain.ask("thaw", pid)
    assert makes_progress(pid)
    assert not list(terminal.glob("*/")), "systemd-oomd would skip a scope that has a child"


def test_a_governed_shell_and_its_command_stay_in_their_terminal(plain, desktop):
    terminal = desktop.terminal()
    script = f"echo $$ > log; governor run sh -c '{BURN}'; :"
    shell = plain.start("governor", "shell", "sh", "-c", script, **desktop.at(terminal))
    until(lambda: lines(plain.log))
    [pid] = until(lambda: plain.in_state("running"))
    assert_is_in_the_tree(desktop, pid)
    assert cgroup_of(shell) == cgroup_of(int(lines(plain.log)[0])) == terminal
    assert cgroup_of(plain.ask("status")["pid"]).name.startswith("governor-daemon-")


def test_terminals_have_a_scope_each_and_an_inner_job_goes_beside_its_outer_one(plain, desktop):
    first, second = desktop.terminal("first"), desktop.terminal("second")
    desktop.start_daemon()
    outer = plain.submit(f"governor run sh -c '{BURN}'; :", **desktop.at(first))
    [inner] = until(lambda: set(plain.in_state("running")) - {outer.pid})
    other = plain.burner(**desktop.at(second))
    assert cgroup_of(inner).parent == cgroup_of(outer).parent != cgroup_of(other).parent
    assert_is_in_the_tree(desktop, inner)


@DAEMONS
def test_what_a_job_leaves_behind_returns_to_its_terminal(plain, desktop, as_root):
    terminal = desktop.terminal()
    desktop.start_daemon(as_root)
    job = plain.burner(LEAVE_BEHIND, **desktop.at(terminal))
    assert_is_in_the_tree(desktop, job)
    plain.kill(job)
    assert until(lambda: cgroup_of(int(lines(plain.log)[0])) == terminal)


@DAEMONS
def test_a_job_outlives_its_closed_terminal_and_so_does_what_it_leaves(plain, desktop, as_root):
    terminal = desktop.terminal()
    desktop.start_daemon(as_root)
    script = f"read line; {LEAVE_BEHIND}"
    job = plain.submit(script, stdin=subprocess.PIPE, **desktop.at(terminal))
    close(terminal)
    assert_is_in_the_tree(desktop, job)
    job.stdin.close()
    assert plain.finish(job) == [0]
    left = int(lines(plain.log)[0])
    until(lambda: cgroup_of(left).name.startswith("keeper" if as_root else "governor-released-"))
    assert (as_root or cgroup_of(left).parent.name == "app.slice") and is_alive(left)


def close(terminal):
    for pid in job_cgroups.pids_in(str(terminal)):
        os.kill(pid, signal.SIGHUP)
    until(lambda: not terminal.exists(), "the terminal's scope to go")


def test_a_job_with_brief_children_and_no_home_leaves_the_tree_whole(plain, desktop):
    terminal = desktop.terminal()
    desktop.start_daemon()
    job = plain.burner(
        "for n in 1 2; do while :; do /bin/true; done & done", **desktop.at(terminal)
    )
    close(terminal)
    plain.ask("stop")
    assert until(lambda: not desktop.tree.exists())
    assert cgroup_of(job).name.startswith("governor-released-")


def test_a_child_that_outlasts_the_stop_of_its_unit_is_still_killed(plain, desktop):
    terminal = desktop.terminal("terminal", "TimeoutStopSec=2")
    desktop.start_daemon()
    job = plain.burner(STUBBORN, **desktop.at(terminal))
    child = int(until(lambda: lines(plain.log))[0])
    assert_is_in_the_tree(desktop, job)
    desktop.systemctl("stop", "terminal.scope")
    assert until(lambda: not is_alive(child))


@DAEMONS
def test_nothing_returns_to_a_terminal_that_is_being_stopped(plain, desktop, as_root):
    """Its last process could end during the move, and systemd would then kill nothing there."""
    terminal = desktop.terminal()
    desktop.start_daemon(as_root)
    plain.start("sh", "-c", "trap '' TERM; : > slow; exec sleep 999", **desktop.at(terminal))
    until((plain.work / "slow").exists)
    job = plain.burner(STUBBORN, **desktop.at(terminal))
    child, inside = int(until(lambda: lines(plain.log))[0]), cgroup_of(job)
    desktop.systemctl("stop", "--no-block", "terminal.scope")
    until(lambda: cgroup_of(child) != inside)
    assert cgroup_of(child) == inside.parent / "keeper"


def test_nothing_returns_to_a_scope_that_systemd_has_yet_to_remove(plain, desktop):
    terminal = desktop.terminal()
    desktop.start_daemon(as_root=True)
    job = plain.burner(LEAVE_BEHIND, **desktop.at(terminal))
    left, inside = int(until(lambda: lines(plain.log))[0]), cgroup_of(job)
    desktop.systemd.send_signal(signal.SIGSTOP)
    try:
        os.kill(*job_cgroups.pids_in(str(terminal)), signal.SIGTERM)
        until(lambda: not job_cgroups.pids_in(str(terminal)))
        plain.kill(job)
        until(lambda: cgroup_of(left) != inside)
        assert cgroup_of(left) == inside.parent / "keeper"
    finally:
        desktop.systemd.send_signal(signal.SIGCONT)


@DAEMONS
def test_stopping_a_terminals_unit_ends_its_jobs_and_no_others(plain, desktop, as_root):
    first, second = desktop.terminal("first"), desktop.terminal("second")
    desktop.start_daemon(as_root)
    ended, spared = plain.burner(**desktop.at(first)), plain.burner(**desktop.at(second))
    assert_is_in_the_tree(desktop, ended)
    desktop.systemctl("stop", "first.scope")
    assert plain.finish(ended) == [-signal.SIGTERM]
    assert makes_progress(spared.pid)


def test_a_batch_job_that_handles_the_sigterm_of_a_shutdown_is_interrupted(plain, desktop):
    terminal = desktop.terminal()
    desktop.start_daemon()
    script = f"trap 'exit 1' TERM; echo $$ $PPID > log; {BURN}"
    plain.governor("submit", "sh", "-c", script, **desktop.at(terminal))
    job, supervisor = map(int, until(lambda: lines(plain.log)))
    until(lambda: job in plain.jobs())
    assert_is_in_the_tree(desktop, job)
    desktop.systemctl("exit")
    until(lambda: not is_alive(supervisor))
    listed = plain.json("history", "b1", **desktop.at(desktop.root))["jobs"]
    assert [entry["outcome"] for entry in listed] == ["interrupted"]


def test_a_unit_whose_stop_spares_its_processes_spares_its_jobs(plain, desktop):
    terminal = desktop.terminal("terminal", "KillMode=process")
    desktop.start_daemon()
    job = plain.burner(**desktop.at(terminal))
    assert_is_in_the_tree(desktop, job)
    desktop.systemctl("stop", "terminal.scope")
    assert makes_progress(job.pid)


@pytest.mark.parametrize("verb", ["daemon-reload", "daemon-reexec"])
def test_jobs_and_holds_outlast_a_reload_of_the_manager(plain, desktop, verb):
    terminal = desktop.terminal()
    desktop.start_daemon()
    held = plain.burner(**desktop.at(terminal))
    plain.ask("freeze", held)
    assert_is_in_the_tree(desktop, held)
    desktop.systemctl(verb)
    until(lambda: desktop.systemctl("is-active", "basic.target", status=None).returncode == 0)
    later = plain.burner(**desktop.at(terminal))
    assert cgroup_of(later).parent == cgroup_of(held).parent and is_frozen(held.pid)
    plain.ask("thaw", held)
    assert makes_progress(held.pid)


@DAEMONS
@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_without_a_daemon_jobs_return_and_the_tree_goes(plain, desktop, ending, as_root):
    terminal = desktop.terminal()
    desktop.start_daemon(as_root, config="grace = 0")
    job = plain.burner(**desktop.at(terminal))
    assert_is_in_the_tree(desktop, job)
    plain.ask("freeze", job)
    plain.kill_daemon() if ending == "kill" else plain.ask("stop")
    until(lambda: cgroup_of(job) == terminal, "the job to return")
    assert makes_progress(job.pid)
    assert until(lambda: not desktop.units() and not desktop.tree.exists())


def test_a_new_daemon_takes_over_the_jobs_in_the_old_ones_scope(plain, desktop):
    terminal = desktop.terminal()
    desktop.start_daemon()
    held = plain.burner(LEAVE_BEHIND, **desktop.at(terminal))
    plain.ask("freeze", held)
    plain.kill_daemon()
    desktop.start_daemon()
    assert plain.state(held) == "held" and is_frozen(held.pid)
    assert_is_in_the_tree(desktop, plain.burner(**desktop.at(terminal)))
    plain.kill(held)
    assert until(lambda: cgroup_of(int(lines(plain.log)[0])) == terminal)


def test_an_unused_tree_goes_and_comes_back_for_the_next_job(plain, desktop):
    terminal = desktop.terminal()
    desktop.start_daemon()
    plain.finish(plain.marker("first", **desktop.at(terminal)))
    assert "governor.slice" in desktop.units()
    until(lambda: not desktop.tree.exists(), "the tree to go")
    assert not desktop.units()
    assert_is_in_the_tree(desktop, plain.burner(**desktop.at(terminal)))


def test_a_scope_whose_keeper_was_killed_is_replaced(plain, desktop):
    terminal = desktop.terminal()
    daemon = desktop.start_daemon()
    first = plain.burner(**desktop.at(terminal))
    [keeper] = job_cgroups.pids_in(str(cgroup_of(first).parent / "keeper"))
    assert psutil.Process(keeper).ppid() == daemon.pid
    os.kill(keeper, signal.SIGKILL)
    until(lambda: not is_alive(keeper))
    assert_is_in_the_tree(desktop, plain.burner(**desktop.at(terminal)))
    assert makes_progress(first.pid)


def test_a_slice_with_a_unit_file_of_its_users_is_used(plain, desktop):
    units = plain.work / "home/.config/systemd/user"
    units.mkdir(parents=True)
    (units / "governor.slice").write_text("[Unit]\nDescription=Mine\n")
    desktop.systemctl("daemon-reload")
    desktop.start_daemon()
    assert_is_in_the_tree(desktop, plain.burner(**desktop.at(desktop.terminal())))


@pytest.mark.parametrize(
    ("name", "settings", "because"),
    [
        ("app-flatpak-org.example.Editor-1", [], "sandbox"),
        ("libpod-0123", [], "container"),
        ("terminal", ["RuntimeMaxSec=1h"], "RuntimeMaxUSec"),
        ("terminal", ["IPAddressDeny=any"], "IPAddressDeny"),
    ],
)
def test_a_job_stays_in_a_sandbox_or_under_a_limit(desktop, name, settings, because):
    desktop.start_daemon()
    assert_stays(desktop, desktop.terminal(name, *settings), because)


def test_a_job_stays_in_a_cgroup_that_somebody_has_made_below_a_unit(desktop):
    desktop.start_daemon()
    (own := desktop.terminal() / "benchmark").mkdir()
    assert_stays(desktop, own, "not a login or a desktop application")


def test_a_job_stays_in_a_login_that_logind_cannot_vouch_for_and_gets_signals(desktop):
    desktop.start_daemon()
    assert_stays(desktop, login := desktop.login(), "systemd cannot be asked")
    assert desktop.status(login)["freezer"] == "signal"


def test_a_manager_that_fails_is_not_asked_again_for_each_job(plain, desktop):
    terminal = desktop.terminal()
    desktop.systemctl("mask", "--runtime", "governor.slice")
    desktop.start_daemon()
    for name in "abc":
        plain.finish(plain.marker(name, **desktop.at(terminal)))
    assert_stays(desktop, terminal, "systemd has not taken them")
    assert plain.errors().count("stay there") == 1


@pytest.mark.parametrize("tab", ["tab(7).scope", "surfaces/7F3A.scope"], ids=["Konsole", "Ghostty"])
def test_a_tabs_job_goes_to_the_tree_and_what_it_leaves_comes_back(plain, desktop, tab):
    home = desktop.terminal("tabs", "Delegate=yes") / tab
    plain.run("mkdir", "-p", home, uid=desktop.uid)
    desktop.start_daemon()
    plain.start("sleep", "infinity", **desktop.at(home))
    job = plain.burner("sleep 999 & echo $! > log", **desktop.at(home))
    assert_is_in_the_tree(desktop, job)
    plain.kill(job)
    until(lambda: cgroup_of(int(*lines(plain.log))) == home)


def test_from_a_pid_namespace_the_manager_is_given_no_pid(plain, desktop):
    terminal = desktop.terminal()
    user = f"setpriv --reuid {desktop.uid} --regid {desktop.uid} --clear-groups"
    script = "governor run cat /proc/self/cgroup; governor status"
    command = f"unshare --pid --fork --kill-child --mount-proc {user} governor shell".split()
    said = plain.run(*command, "sh", "-c", script, **desktop.at(terminal, as_root=True)).stdout
    assert "terminal.scope/governor-" in said and "another pid namespace" in said
    assert not desktop.units()


def test_status_and_doctor_claim_no_weight_without_the_cpu_controller(plain, desktop):
    if b"cpu" in (desktop.manager / "cgroup.controllers").read_bytes().split():
        pytest.skip("this manager has the cpu controller")
    terminal = desktop.terminal()
    desktop.start_daemon()
    status = desktop.status(terminal)
    assert (status["freezer"], status["priority"] == "cgroup") == ("cgroup", False)
    assert any("does not delegate the cpu controller" in note for note in status["notes"])
    said = plain.governor("doctor", **desktop.at(terminal)).stdout
    assert "does not delegate the cpu controller" in said


@pytest.mark.parametrize(
    ("where", "name", "value", "stays"),
    [
        ("app.slice/a.scope", "memory.max", "max", False),
        ("app.slice/a.scope", "memory.max", "1000000", True),
        ("app.slice/a.scope", "cpu.max", "max 100000", False),
        ("app.slice/a.scope", "cpu.max", "50000 100000", True),
        ("app.slice/a.scope", "pids.max", "4915", False),
        ("app.slice/a.scope", "pids.max", "100", True),
        ("app.slice/a.scope", "cpuset.cpus", "", False),
        ("app.slice/a.scope", "cpuset.cpus", "0-1", True),
        ("app.slice/a.scope", "io.max", "8:0 rbps=max wbps=1000", True),
        ("app.slice", "memory.high", "1000000", True),
        ("", "memory.max", "1000000", False),
        ("..", "cpu.max", "50000 100000", False),
    ],
)
def test_only_a_limit_that_the_tree_is_not_under_keeps_a_job(tmp_path, where, name, value, stays):
    scope = tmp_path / "user@7.service/app.slice/a.scope"
    scope.mkdir(parents=True)
    (tmp_path / "user@7.service" / where / name).write_text(f"{value}\n")
    home = homes.Home(str(scope), str(tmp_path), 7, "a.scope", is_login=False)
    try:
        homes.check_limits(home, homes.Unit(default_tasks=4915, settings={}))
    except homes.Stays as reason:
        assert stays and name in str(reason)
    else:
        assert not stays
