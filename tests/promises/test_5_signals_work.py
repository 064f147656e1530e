import os
import signal

import psutil
import pytest

from tests.conftest import need_cgroups, need_programs
from tests.machine import BURN, ROOMY, is_alive, is_frozen, is_stopped, lines, makes_progress, until


def typed_job(machine, terminal, command, state="queued"):
    known = set(machine.jobs())
    terminal.sendline(command)
    [pid] = until(lambda: set(machine.in_state(state)) - known)
    return pid


@pytest.mark.parametrize(("key", "status"), [("c", 130), ("\\", 131)])
def test_a_key_ends_a_queued_job_silently(machine, key, status):
    machine.start_daemon(limit=0)
    terminal = machine.terminal()
    typed_job(machine, terminal, "ulimit -c 0; governor run true")
    terminal.expect("queued\r\n")
    terminal.sendcontrol(key)
    terminal.expect("ready> ")
    assert "Traceback" not in terminal.before and "governor" not in terminal.before.replace(
        "governor run", ""
    )
    terminal.sendline("echo status $?")
    terminal.expect(f"status {status}")
    until(machine.is_clean)


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "QUIT"])
@pytest.mark.parametrize("state", ["frozen", "held"])
def test_a_paused_job_is_thawed_to_run_its_handler(machine, name, state):
    machine.start_daemon()
    job = machine.frozen_job(f"trap 'echo cleaned > log; exit 3' {name}")
    if state == "held":
        machine.ask("freeze", job)
    os.killpg(job.pid, signal.Signals[f"SIG{name}"])
    assert machine.finish(job) == [3]
    assert lines(machine.log) == ["cleaned"]


def test_a_held_job_that_handles_a_signal_is_frozen_again_each_time(machine):
    machine.start_daemon()
    job = machine.burner("trap 'echo handled >> log' USR1")
    machine.ask("freeze", job)
    for count in (1, 2):
        job.send_signal(signal.SIGUSR1)
        until(lambda: len(lines(machine.log)) == count and is_frozen(job.pid))  # noqa: B023
    assert machine.state(job) == "held"


@pytest.mark.parametrize("resume", ["fg", "bg"])
def test_stopping_and_resuming_does_not_jump_the_queue(machine, resume):
    machine.start_daemon(limit=0)
    first = machine.marker("first")
    terminal = machine.terminal()
    pid = typed_job(machine, terminal, "governor run sh -c 'echo second >> log'")
    terminal.sendcontrol("z")
    terminal.expect("Stopped")
    terminal.sendline(resume)
    until(lambda: not is_stopped(pid) and machine.jobs()[pid]["reason"] == "the limit is 0")
    assert machine.in_state("queued") == [first.pid, pid]
    assert lines(machine.log) == []
    machine.ask("set", limit=ROOMY)
    assert until(lambda: "second" in lines(machine.log))


def test_a_queued_job_that_its_user_stopped_is_passed_over(machine):
    machine.start_daemon(limit=0)
    terminal = machine.terminal()
    pid = typed_job(machine, terminal, "governor run sh -c 'echo stopped >> log'")
    terminal.sendcontrol("z")
    terminal.expect("Stopped")
    other = machine.marker("other")
    machine.ask("set", limit=ROOMY)
    machine.finish(other)
    assert is_stopped(pid)
    assert machine.jobs()[pid]["reason"] == "stopped by its user"
    terminal.sendline("fg")
    until(lambda: lines(machine.log) == ["other", "stopped"])


def test_ctrl_z_reaches_a_frozen_job_which_is_frozen_again_after_fg(plain):
    need_cgroups()
    plain.allow_freezing()
    plain.start_daemon()
    plain.ask("thaw", plain.burner())
    terminal = plain.terminal()
    pid = typed_job(plain, terminal, f"governor run sh -c '{BURN}' < /dev/null", "running")
    plain.ask("set", limit=0)
    until(lambda: plain.state(pid) == "frozen")
    terminal.sendcontrol("z")
    terminal.expect("Stopped")
    terminal.sendline("fg")
    until(lambda: not is_stopped(pid) and is_frozen(pid))
    assert plain.state(pid) == "frozen"


def test_closing_the_terminal_leaves_nothing_behind(machine):
    machine.start_daemon()
    terminal = machine.terminal()
    held = typed_job(
        machine, terminal, f"governor run sh -c 'trap exit HUP; : > began; {BURN}' &", "running"
    )
    until((machine.work / "began").exists)
    machine.ask("freeze", held)
    machine.ask("set", limit=0)
    queued = typed_job(machine, terminal, "governor run true")
    terminal.ptyproc.fileobj.close()
    until(lambda: not is_alive(held) and not is_alive(queued))
    assert until(machine.is_clean)


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_job_that_its_user_stopped_is_never_continued_by_us(machine, when):
    machine.start_daemon()
    job = machine.burner()
    if when == "during":
        machine.ask("freeze", job)
    job.send_signal(signal.SIGSTOP)
    until(lambda: is_stopped(job.pid))
    machine.ask("freeze", job)
    machine.ask("thaw", job)
    machine.ask("stop")
    assert is_stopped(job.pid)
    job.send_signal(signal.SIGCONT)
    assert makes_progress(job.pid)


def test_the_policy_sends_no_stop_that_a_shell_would_see(plain):
    plain.freezer = "signal"
    plain.allow_freezing()
    plain.start_daemon()
    plain.ask("thaw", plain.burner())
    others = [plain.burner(), plain.burner()]
    pid = typed_job(plain, plain.terminal(), f"governor run sh -c '{BURN}' < /dev/null", "running")
    makes_progress(pid)
    plain.ask("set", limit=0)
    until(lambda: all(plain.state(job) == "frozen" for job in others))
    assert plain.state(pid) == "running"
    assert makes_progress(pid)


def test_a_job_that_is_typed_at_is_not_frozen(plain):
    need_cgroups()
    plain.allow_freezing()
    plain.start_daemon()
    plain.ask("thaw", plain.burner())
    other = plain.burner()
    terminal = plain.terminal()
    pid = typed_job(plain, terminal, f"governor run sh -c 'read line; {BURN}'", "running")
    terminal.sendline("go")
    makes_progress(pid)
    plain.ask("set", limit=0)
    until(lambda: plain.state(other) == "frozen")
    assert plain.state(pid) == "running"


def test_signals_reach_every_job_of_a_long_queue(plain):
    plain.wrap("true")
    plain.start_daemon(limit=0)
    count = 200
    shell = plain.start(
        "bash",
        "-c",
        f"set -m; ulimit -c 0; for n in $(seq {count}); do {plain.shims}/true & done; wait",
    )
    until(lambda: len(plain.in_state("queued")) == count)
    for job in psutil.Process(shell.pid).children():
        job.send_signal(signal.SIGQUIT)
    assert until(lambda: not plain.jobs())


def test_the_policy_sends_no_stop_that_script_would_relay_to_a_shell(plain):
    need_programs("script")
    plain.freezer = "signal"
    plain.allow_freezing()
    plain.start_daemon()
    plain.ask("thaw", plain.burner())
    other = plain.burner()
    command = f"script -qec \"exec governor run sh -c '{BURN}' < /dev/null\" /dev/null"
    pid = typed_job(plain, plain.terminal(), command, "running")
    makes_progress(pid)
    plain.ask("set", limit=0)
    until(lambda: plain.state(other) == "frozen")
    assert plain.state(pid) == "running"
