"""Promise 9 under a cgroup's limit, where governor aims the OOM killer and ends nothing itself."""

import signal
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from benchmarks.workload import PROGRAMS
from tests.machine import PATIENCE_S, is_alive, is_stopped, lines, until
from tests.promises.test_9_runaways import (
    GROW,
    MIB,
    ended_for_memory,
    let_end,
    pid_of,
    shell,
    size_of,
)


@pytest.fixture
def cap(memory_cgroup):
    return {"cgroups": [memory_cgroup(512)]}


def start(machine, config=""):
    machine.script("work/grow", "").write_text(GROW)
    machine.start_daemon(config=config)


def score(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


def test_the_kernel_kills_the_leak_and_not_a_bigger_editor_and_the_leak_is_told_why(machine, cap):
    start(machine)
    editor = machine.start("./grow", "editor", 300, **cap)
    until(lambda: lines(machine.log))
    above = shell(machine, "./grow leak 900 100; echo status $? >&2", stderr=PIPE, text=True, **cap)
    said = above.communicate(timeout=PATIENCE_S)[1]
    assert editor.poll() is None and f"status {128 + signal.SIGKILL}" in said
    frozen, ended = (line for line in said.splitlines() if line.startswith("governor: grow"))
    assert "is frozen. It had grown to" in frozen and "limit of 512 MiB was used up" in frozen
    assert "is ended: out of memory" in ended and "The kernel killed it" in ended
    [entry] = until(lambda: ended_for_memory(machine))
    assert 0 < entry["frozen"] < entry["ran"]


def test_what_is_left_of_a_leak_is_ended_once_the_kernel_has_killed_a_part(machine, cap):
    start(machine)
    above = shell(machine, "FORKS=3 ./grow leak 400 50; echo next >> log", **cap)
    assert machine.finish(above) == [0] and lines(machine.log) == ["next"]
    until(lambda: not any(is_alive(int(pid)) for pid in lines(machine.work / "leak.pid")))


def test_commands_that_grow_beside_the_kernels_victim_in_one_job_live(machine, cap):
    start(machine, "end_runaway_after = 0")
    let_end(machine, "a", "b", "c")
    each = "".join(f"./grow {name} 200 100 & " for name in "abc")
    machine.governor("run", "sh", "-c", f"{each}wait", **cap)
    assert len(lines(machine.log)) == 2


def test_after_a_restart_a_steady_job_is_not_taken_to_have_just_grown(machine, cap):
    start(machine)
    steady = machine.start("governor", "run", "./grow", "steady", 330, 200, **cap)
    until(lambda: lines(machine.log))
    leak = machine.start("governor", "run", "--memory", "1M", "./grow", "leak", 900, 60, **cap)
    until(lambda: size_of(leak.pid) > 30 * MIB)
    machine.kill_daemon()
    start(machine)
    assert machine.finish(leak) == [-signal.SIGKILL] and steady.poll() is None


def test_the_reason_reaches_stderr_while_the_leak_is_still_frozen(machine, cap):
    start(machine, "end_runaway_after = 'never'")
    above = shell(machine, "./grow leak 900", stderr=PIPE, text=True, **cap)
    assert "is frozen. It had grown to" in above.stderr.readline()
    assert is_alive(pid_of(machine, "leak"))


@pytest.mark.parametrize(
    "program", ["fits/lookups.py 1000000 350", "grow.py 498 500 0.5"], ids=["lookups", "climb"]
)
def test_work_that_just_fits_finishes(plain, cap, program):
    start(plain, "end_runaway_after = 0")
    name, *arguments = program.split()
    plain.governor("run", "python", PROGRAMS / name, *arguments, **cap)


@pytest.mark.parametrize("then", ["the shortage passes", "the daemon dies", "the daemon stops"])
def test_the_aim_is_given_back_and_also_to_a_child_that_has_inherited_it(machine, cap, then):
    start(machine)
    ballast = machine.start("./grow", "ballast", 250, **cap)
    until(lambda: lines(machine.log))
    fork = "signal.signal(signal.SIGUSR1, lambda *_: os.fork() or os.execlp('sleep', '-', '999'))"
    machine.script("work/app", "").write_text(GROW.replace("held = []", f"{fork}\nheld = []"))
    raised = "echo 123 > /proc/$$/oom_score_adj; exec governor run ./app app 230 40"
    job = machine.start("sh", "-c", raised, **cap)
    until(lambda: score(job.pid) > 900)
    job.send_signal(signal.SIGUSR1)
    [child] = until(psutil.Process(job.pid).children)
    assert score(child.pid) > 900 and score(ballast.pid) == score("self")
    if then == "the shortage passes":
        ballast.kill()
    elif then == "the daemon dies":
        machine.kill_daemon()
    else:
        machine.ask("stop")
    until(lambda: score(job.pid) == score(child.pid) == 123)


@pytest.mark.parametrize(
    "line", ["{} && echo next >> log", "({} && echo next >> log) & disown; exit"]
)
def test_under_signals_a_typed_job_is_not_stopped_for_anothers_memory(plain, line):
    plain.freezer = "signal"
    start(plain, "memory_limit = '400M'")
    first = shell(plain, "BUSY=1 ./grow first 220")
    until(lambda: lines(plain.log))
    terminal = plain.terminal(f"{plain.prefix}/bin/governor", "shell", "bash", "--norc", "-i")
    terminal.expect("ready> ")
    terminal.sendline(line.format("./grow second 260 200"))
    second = pid_of(plain, "second")
    until(lambda: size_of(second) > 250 * MIB or is_stopped(second))
    assert not is_stopped(second)
    let_end(plain, "first", "second")
    assert plain.finish(first) == [0]
    until(lambda: lines(plain.log) == ["first", "second", "next"])
