"""Where a job has no cgroup, SIGSTOP must not show. With a limit of 0, a compiler that may be
stopped never ends, and one that may not runs at once."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.conftest import need_programs
from tests.machine import ROOMY, is_stopped, lines, until

# It waits without starting a process, since one in the middle of a vfork does not show as stopped.
COMPILE = "./cc -c 'read line < gate; echo ran >> log'"
RUNNER = "import subprocess; subprocess.run(['make', '-j3'], process_group=0)"


@pytest.fixture
def terminal(plain):
    """An interactive governed shell, whose `make` runs three compilers."""
    need_programs("make")
    plain.freezer = "signal"
    plain.start_daemon(limit=0)
    os.mkfifo(plain.work / "gate")
    gate = os.open(plain.work / "gate", os.O_RDWR)
    shutil.copy("/bin/sh", plain.work / "cc")
    (plain.work / "Makefile").write_text(f"all: a b c\na b c:\n\t@{COMPILE}\n")
    terminal = plain.terminal(f"{plain.prefix}/bin/governor", "shell", "bash", "--norc", "-i")
    terminal.expect("ready> ")
    yield terminal
    os.close(gate)


def open_gate(machine):
    (machine.work / "gate").write_text("\n" * 9)


def compilers(machine, state):
    return [
        pid
        for pid, job in machine.jobs().items()
        if (job["program"], job["state"]) == ("cc", state)
    ]


def assert_run_at_once(machine, count):
    until(lambda: len(compilers(machine, "running")) == count, "the compilers to run")
    open_gate(machine)
    until(lambda: lines(machine.log) == ["ran"] * count)


def test_compilers_that_a_recipe_starts_in_the_background_outlive_make(plain, terminal):
    (plain.work / "Makefile").write_text(
        f"all:\n\t@for n in 1 2 3 4; do {COMPILE} & done; read x\n"
    )
    terminal.sendline("make; echo status $?")
    until(lambda: len(plain.jobs()) == 4)
    terminal.sendline("")
    terminal.expect("status 0")
    assert_run_at_once(plain, 4)


@pytest.mark.parametrize("build", ["make -j3", "timeout 999 make -j3"])
@pytest.mark.parametrize("then", ["read x", "head -n 1"])
def test_a_build_outlives_the_script_that_started_it(plain, terminal, build, then):
    plain.script(
        "work/start", f"(until [ -e go ]; do sleep 0.02; done; exec {build}) & touch go; {then}"
    )
    terminal.sendline("./start; echo status $?")
    until(lambda: len(compilers(plain, "running")) == 3)
    terminal.sendline("")
    terminal.expect("status 0")
    assert_run_at_once(plain, 3)


@pytest.mark.parametrize("how", ["make", "governor shell ./monitor"])
def test_a_script_with_job_control_sees_no_stop(plain, terminal, how):
    script = plain.script("work/monitor", "")
    script.write_text(f"#!/bin/bash\nset -m\n{COMPILE}\necho status $?\n")
    (plain.work / "Makefile").write_text("all:\n\t@./monitor\n")
    terminal.sendline(how)
    assert_run_at_once(plain, 1)
    terminal.expect(r"status (\d+)")
    assert terminal.match[1] == "0"


def test_a_compiler_under_a_debugger_is_not_stopped(plain, terminal):
    need_programs("gdb")
    (plain.work / "Makefile").write_text(f"all:\n\t@gdb -batch -ex run --args {COMPILE}\n")
    terminal.sendline("make")
    assert_run_at_once(plain, 1)
    terminal.expect("exited normally")


def test_a_queued_compiler_goes_on_after_a_debugger_has_looked_at_it(plain, terminal):
    need_programs("gdb")
    terminal.sendline("make a; echo status $?")
    [pid] = until(lambda: compilers(plain, "queued"))
    until(lambda: is_stopped(pid))
    plain.daemon.send_signal(
        signal.SIGSTOP
    )  # or it would see the debugger, and let the compiler run
    looked = plain.run("gdb", "-batch", "-nx", "-p", pid, stderr=subprocess.STDOUT)
    plain.daemon.send_signal(signal.SIGCONT)
    assert "detached" in looked.stdout
    plain.ask("set", limit=ROOMY)
    open_gate(plain)
    terminal.expect("status 0")


@pytest.mark.parametrize(
    "command",
    [
        "make -j3",
        "timeout 999 make -j3",
        "sh -c 'timeout 999 make -j3; :'",
        "bash -c 'timeout 999 make -j3 | cat; :'",
        f'python -c "{RUNNER}"',
        f'setsid --wait python -c "{RUNNER}"',
    ],
)
def test_a_build_that_is_waited_for_is_governed_in_any_process_group(plain, terminal, command):
    terminal.sendline(f"{command}; echo status $?")
    until(lambda: len(compilers(plain, "queued")) == 3)
    until(lambda: all(map(is_stopped, compilers(plain, "queued"))))
    plain.ask("set", limit=ROOMY)
    assert_run_at_once(plain, 3)
    terminal.expect("status 0")


def test_a_stopped_compiler_is_continued_when_its_build_goes_to_the_background(plain, terminal):
    terminal.sendline("make a")
    [pid] = until(lambda: compilers(plain, "queued"))
    until(lambda: is_stopped(pid))
    terminal.sendcontrol("z")
    terminal.expect("Stopped")
    terminal.sendline("bg")
    assert_run_at_once(plain, 1)
