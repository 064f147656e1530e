"""Promise 9. `memory_limit` makes memory scarce, and every leak here has a cap of its own."""

import signal
import socket
import sys
import time
from subprocess import PIPE

import psutil
import pytest

from tests.conftest import need_cgroups
from tests.machine import PATIENCE_S, is_alive, is_frozen, lines, makes_progress, until
from tests.promises.leaks import (
    GROW,
    LEAK,
    MIB,
    await_runaway,
    ended_for_memory,
    let_end,
    pid_of,
    shell,
    size_of,
    start,
)


@pytest.mark.parametrize(
    "command",
    [LEAK, f"governor run {LEAK}", f"LISTEN=1 {LEAK}", "FORKS=9 ./grow leak 90 40"],
    ids=["heavy", "named", "server", "small workers"],
)
def test_a_runaway_is_ended_with_its_workers_and_the_shell_above_goes_on(machine, command):
    start(machine)
    above = shell(machine, f"{command}; echo $? > status", stderr=PIPE, text=True)
    said = [
        line
        for line in above.communicate(timeout=PATIENCE_S)[1].splitlines()
        if "out of memory" in line
    ]
    assert lines(machine.work / "status") == [str(128 + signal.SIGTERM)] and not lines(machine.log)
    assert len(said) == 1 and said[0].startswith("governor: grow (job ")
    assert "MiB, and the memory_limit of 300 MiB was used up" in said[0]
    [entry] = until(lambda: ended_for_memory(machine))
    assert entry["program"] == "grow" and 250 * MIB < entry["peak_memory"] < 450 * MIB
    until(lambda: not any(is_alive(int(pid)) for pid in lines(machine.work / "leak.pid")))
    assert until(machine.is_clean)


@pytest.mark.parametrize("how", ["shell", "run"])
@pytest.mark.parametrize("through", ["shell=True", "shell=False"])
def test_the_agent_above_a_runaway_lives_even_if_it_is_bigger(machine, how, through):
    start(machine, "400M")
    command = repr(f"{LEAK}; exit $?" if through == "shell=True" else LEAK.split())
    agent = (
        "import subprocess, time; held = b'x' * 330 * 2**20; time.sleep(1)\n"
        f"print(subprocess.run({command}, {through}).returncode)"
    )
    (machine.work / "agent.py").write_text(agent)
    assert machine.governor(how, "python", "agent.py").stdout in ("143\n", "-15\n")


def test_an_agent_goes_on_when_its_frozen_command_is_killed_by_hand(machine):
    start(machine, after="never")
    job = machine.submit(f"{LEAK}; echo next >> log")
    until(lambda: machine.jobs()[job.pid]["cause"])
    psutil.Process(pid_of(machine, "leak")).kill()
    assert machine.finish(job) == [0] and lines(machine.log) == ["next"]


def test_the_next_command_of_the_same_job_is_watched_at_once(machine):
    start(machine)
    let_end(machine, "again")
    job = machine.submit(f"{LEAK}; ./grow again 900; exit 3")
    assert machine.finish(job) == [3] and not lines(machine.log)


def test_a_named_agent_that_reads_keys_is_not_frozen_with_its_command(machine):
    start(machine, after="never")
    run = f"subprocess.Popen({LEAK.split()}, stdin=subprocess.DEVNULL)"
    agent = f"import os, subprocess, tty; tty.setcbreak(0); {run}; print(os.read(0, 1).hex())"
    (machine.work / "agent.py").write_text(agent)
    terminal = machine.terminal()
    terminal.sendline("governor shell -- governor run python agent.py")
    await_runaway(machine)
    terminal.send("z")
    terminal.expect("7a")


def test_a_client_that_waits_on_a_socket_is_not_taken_to_read_its_terminal(plain):
    start(plain)
    with socket.create_server(("127.0.0.1", 0)) as server:
        wait = f"c = socket.create_connection({server.getsockname()}); c.recv(1)\nheld = []"
        plain.script("work/client", "").write_text(GROW.replace("held = []", wait))
        terminal = plain.terminal()
        terminal.sendline("governor shell -- ./client leak 900")
        with server.accept()[0] as connection:
            client = psutil.Process(pid_of(plain, "leak"))
            until(lambda: time.time() - client.create_time() > 2)  # it has been looked at
            connection.send(b"x")
            terminal.expect("is ended: out of memory")


@pytest.mark.parametrize(
    ("variable", "rule"), [("LOAD=off", ""), ("", "[[rule]]\nprogram = 'grow'\nexempt = true")]
)
def test_a_command_that_is_left_out_is_not_ended_below_a_heavy_agent(plain, variable, rule):
    start(plain, after="0s", more=rule)
    let_end(plain, "big")
    agent = "import os, time; held = b'x' * 210 * 2**20; time.sleep(1)\n"
    (plain.work / "agent.py").write_text(f"{agent}os.system('{variable} ./grow big 300')")
    plain.governor("shell", "python", "agent.py")
    assert lines(plain.log) == ["big"]


def test_the_agent_is_watched_again_once_that_command_has_ended(plain):
    start(plain, after="0s")
    let_end(plain, "big")
    agent = (
        "import os, time; held = [b'x' * 210 * 2**20]; time.sleep(1)\n"
        "os.system('LOAD=off ./grow big 300')\n"
        "for _ in range(700): held.append(b'x' * 2**20); time.sleep(0.005)"
    )
    (plain.work / "agent.py").write_text(agent)
    plain.governor("shell", "sh", "-c", "python agent.py; echo $? >> log")
    assert lines(plain.log) == ["big", str(128 + signal.SIGTERM)]


def test_a_batch_job_is_out_of_memory_even_if_it_handles_sigterm_and_its_log_says_why(machine):
    start(machine)
    job = machine.governor("submit", *LEAK.split(), env={"ON_TERM": "os._exit(0)"}).stdout.strip()
    machine.governor("wait", job, status=None)
    assert [entry["outcome"] for entry in machine.json("history")["jobs"]] == ["out of memory"]
    assert "is ended: out of memory. It had grown to" in machine.governor("log", job).stdout


def test_a_runaway_that_ignores_sigterm_and_grows_on_is_killed(machine):
    start(machine)
    leak = machine.start("governor", "run", *LEAK.split(), env={"ON_TERM": "0"})
    assert machine.finish(leak) == [-signal.SIGKILL]
    assert until(lambda: ended_for_memory(machine))[0]["peak_memory"] < 450 * MIB


def test_its_owner_is_told_on_the_terminal(plain):
    need_cgroups()
    start(plain, after="never")
    terminal = plain.terminal()
    terminal.sendline("exec governor shell -- bash --norc")
    terminal.expect("ready> ")
    terminal.sendline(LEAK)
    terminal.expect(r"grow \(job \d+\) is frozen\. It had grown to \d+ MiB")
    pid = await_runaway(plain)
    plain.ask("rm", pid)
    assert until(lambda: not is_alive(pid))


def test_under_signals_a_typed_leak_is_ended_with_no_stop_that_its_shell_would_see(plain):
    plain.freezer = "signal"
    start(plain, after="1h")
    terminal = plain.terminal(f"{plain.prefix}/bin/governor", "shell", "bash", "--norc", "-i")
    terminal.sendline(f"{LEAK}; echo $? > status")
    terminal.expect("is ended: out of memory")
    assert until(lambda: lines(plain.work / "status")) == [str(128 + signal.SIGTERM)]


def test_it_goes_on_if_memory_comes_free(machine):
    start(machine, "400M", after="never")
    holder = shell(machine, "LISTEN=1 ./grow server 170")
    until(lambda: lines(machine.log))
    big = shell(machine, "./grow big 300")
    pid = await_runaway(machine, "big")
    assert size_of(pid) < 290 * MIB
    let_end(machine, "server", "big")
    assert machine.finish(holder, big) == [0, 0] and lines(machine.log) == ["server", "big"]


def test_it_stays_frozen_over_a_restart_and_is_then_ended(machine):
    start(machine, after="never")
    leak = machine.start("governor", "run", *LEAK.split())
    await_runaway(machine)
    machine.kill_daemon()
    start(machine)
    assert machine.finish(leak) == [-signal.SIGTERM]


def test_ctrl_c_reaches_a_frozen_runaway(machine):
    start(machine, after="never")
    leak = machine.start("governor", "run", *LEAK.split(), stderr=PIPE)
    await_runaway(machine)
    leak.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in leak.communicate(timeout=PATIENCE_S)[1]


def test_work_that_fits_is_not_held_up_by_a_leak(machine):
    start(machine, "1G", after="never")
    let_end(machine, "tool")
    shell(machine, "./grow leak 1200 60")
    leak = pid_of(machine, "leak")
    until(lambda: size_of(leak) > 250 * MIB)
    for command in ("./grow tool 220", "governor run ./grow tool 221"):
        assert machine.finish(shell(machine, command)) == [0]
    tools = until(lambda: len(found := machine.ask("history")) == 2 and found)
    assert [tool["frozen"] for tool in tools] == [0, 0] and max(t["waited"] for t in tools) < 1


def test_small_work_goes_on_beside_a_frozen_runaway_and_real_need_ends_it_early(machine):
    start(machine, "600M", after="1h")
    let_end(machine, "small", "tool")
    shell(machine, f"{LEAK}; sleep 999")
    leak = await_runaway(machine)
    assert machine.finish(shell(machine, "./grow small 15")) == [0]
    waiting = machine.start("governor", "run", "--memory", "500M", "true")
    until(lambda: machine.jobs().get(waiting.pid, {}).get("waited", 0) > 1)
    assert is_frozen(leak)
    assert machine.finish(shell(machine, "./grow tool 200"), waiting) == [0, 0]
    assert [entry["pid"] for entry in ended_for_memory(machine)] == [leak]


def test_a_job_that_needs_nearly_all_the_memory_finishes(machine):
    start(machine, "400M", after="0s")
    let_end(machine, "big")
    machine.governor("shell", "./grow", "big", 385, 10**6)


def test_a_job_that_needs_99_percent_of_its_cgroups_limit_finishes(plain, memory_cgroup):
    size = 2000 * MIB
    cap = memory_cgroup(size // MIB)
    start(plain, limit=None, after="0s")
    fill = (
        "import psutil, time; held = [b'x' * 1800 * 2**20]\n"
        "while (m := psutil.Process().memory_info()).rss - m.shared < 1976 * 2**20:\n"
        "    held.append(b'x' * 2**20); time.sleep(0.01)"
    )
    job = plain.start("governor", "run", sys.executable, "-c", fill, cgroups=[cap])
    assert plain.finish(job) == [0]
    assert until(lambda: plain.ask("history"))[0]["frozen"] > 0


def test_a_job_waits_for_one_that_can_finish_instead_of_being_ended(machine):
    start(machine, "400M", after="0s")
    first = shell(machine, "BUSY=1 ./grow first 220")
    until(lambda: lines(machine.log))
    second = shell(machine, "./grow second 300")
    pid = pid_of(machine, "second")
    until(lambda: machine.jobs().get(pid, {}).get("frozen", 0) > 1)
    let_end(machine, "first", "second")
    assert machine.finish(first, second) == [0, 0]


def test_a_steady_job_is_no_runaway_when_something_else_takes_the_memory(machine, memory_cgroup):
    cap = memory_cgroup(600)
    start(machine, limit=None, after="0s")
    job = machine.start(
        "governor", "run", "./grow", "steady", 200, env={"BUSY": "1"}, cgroups=[cap]
    )
    until(lambda: lines(machine.log))
    machine.start("./grow", "browser", 380, cgroups=[cap])
    until(lambda: len(lines(machine.log)) == 2)
    assert makes_progress(job.pid) and makes_progress(job.pid)
    assert machine.jobs()[job.pid]["frozen"] == 0


def test_six_runs_of_which_two_fit_all_finish_and_the_next_time_take_turns(machine):
    start(machine, "500M")
    (machine.work / "suite.py").write_text(
        "import os; reader, writer = os.pipe(); pid = os.fork()\n"
        "held = [b'x' * 2**20 for _ in range(105) if sum(range(10**5))]\n"
        "os.close(writer); os.read(reader, 1)  # until both have grown\n"
        "sum(range(10**7)); pid and os.wait()"
    )
    script = "for n in 1 2 3 4 5 6; do (python suite.py && echo ok >> log) & done; wait"
    for _ in range(2):
        machine.governor("shell", "sh", "-c", script, patience=3)
    assert lines(machine.log) == ["ok"] * 12
    second = until(lambda: machine.ask("history")[-6:])
    assert min(entry["peak_memory"] for entry in second) > 130 * MIB  # both processes count
    assert sum(entry["waited"] > 0.2 for entry in second) >= 3


def test_no_stage_of_a_pipeline_is_frozen_for_another(machine):
    start(machine, "700M")
    stage = (
        "import sys\nheld = []\nfor n in range(200):\n held.append(sys.stdin.buffer.read(2**20))"
    )
    (machine.work / "stage.py").write_text(f"{stage}; sys.stdout.buffer.write(held[-1])")
    stages = " | ".join(["python stage.py"] * 3)
    for _ in range(2):  # unknown, and then known
        done = machine.governor("shell", "sh", "-c", f"head -c 200M /dev/zero | {stages} | wc -c")
        assert int(done.stdout) == 200 * MIB
    assert not any(entry["frozen"] or entry["waited"] > 1 for entry in machine.ask("history"))


@pytest.mark.parametrize("how", ["shell", "run"])
def test_a_program_with_a_window_is_never_ended_and_its_owner_is_warned(plain, how):
    start(plain, "60M", after="0s")
    connect = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('wayland-0')\n"
    plain.script("work/editor", "").write_text(GROW.replace("held = []", f"{connect}held = []"))
    let_end(plain, "editor")
    with socket.create_server(str(plain.work / "wayland-0"), family=socket.AF_UNIX) as display:
        terminal = plain.terminal()
        terminal.sendline(f"governor {how} ./editor editor 400 100; echo status $?")
        with display.accept()[0]:
            terminal.expect(r"editor \(\w+ \d+\) may be killed for lack of memory")
            terminal.expect("status 0")


def test_a_command_that_has_opened_a_window_is_not_ended_and_its_owner_is_warned(plain):
    start(plain, "60M", after="0s")
    connect = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('wayland-0'); s.recv(1)"
    plain.script("work/window", "").write_text(f"#!/usr/bin/env python\n{connect}")
    opens = "os.posix_spawn('window', ['window'], os.environ); input()\n"
    plain.script("work/launcher", "").write_text(GROW.replace("held = []", f"{opens}held = []"))
    let_end(plain, "launcher")
    with socket.create_server(str(plain.work / "wayland-0"), family=socket.AF_UNIX) as display:
        terminal = plain.terminal()
        go = "until [ -e go ]; do sleep 0.02; done; echo"
        terminal.sendline(f"({go}) | governor shell ./launcher launcher 400 100; echo status $?")
        with display.accept()[0]:
            (plain.work / "go").touch()
            terminal.expect(r"launcher \(pid \d+\) may be killed for lack of memory")
            terminal.expect("status 0")


def test_a_fork_with_a_window_is_not_ended_although_its_parent_has_none(plain):
    start(plain, "60M", after="0s")
    fork = "os.fork() and sys.exit(os.wait()[1] > 0)\n"
    connect = "s = socket.socket(socket.AF_UNIX); s.connect('wayland-0')\n"
    viewer = GROW.replace("held = []", f"{fork}{connect}held = []")
    plain.script("work/viewer", "").write_text(viewer)
    let_end(plain, "viewer")
    with socket.create_server(str(plain.work / "wayland-0"), family=socket.AF_UNIX) as display:
        job = plain.start("governor", "shell", "./viewer", "viewer", 200, 100)
        with display.accept()[0]:
            assert plain.finish(job) == [0]
    assert lines(plain.log) == ["viewer"]


def test_a_job_with_a_window_does_not_count_against_the_limit(plain):
    start(plain, "100M", after="0s")
    connect = "s = socket.socket(socket.AF_UNIX); s.connect('wayland-0')\n"
    plain.script("work/editor", "").write_text(GROW.replace("held = []", f"{connect}held = []"))
    let_end(plain, "tool")
    with socket.create_server(str(plain.work / "wayland-0"), family=socket.AF_UNIX) as display:
        plain.start("governor", "run", "./editor", "editor", 200)
        with display.accept()[0]:
            until(lambda: lines(plain.log))
            plain.governor("shell", "./grow", "tool", 60)


@pytest.mark.parametrize("how", ["option", "rule"])
def test_a_job_is_ended_if_it_passes_its_own_limit_with_the_jobs_inside_it(machine, how):
    rule = "[[rule]]\nprogram = 'sh'\nmax_memory = '150M'" if how == "rule" else ""
    start(machine, limit=None, after="never", more=rule)
    option = ["--max-memory", "150M"] if how == "option" else []
    let_end(machine, "fits")
    machine.governor("run", *option, "sh", "-c", "./grow fits 120")
    inside = "governor run ./grow a 100 & governor run ./grow b 100 & wait"
    ended = machine.governor("run", *option, "sh", "-c", inside, status=-signal.SIGTERM)
    assert "and its limit was 150 MiB" in ended.stderr
    assert [entry["program"] for entry in until(lambda: ended_for_memory(machine))] == ["sh"]


def test_a_dry_run_ends_nothing(plain):
    plain.script("work/grow", "").write_text(GROW)
    plain.start_daemon("--dry-run", config="memory_limit = '100M'\nend_runaway_after = 0")
    let_end(plain, "big")
    plain.governor("run", "./grow", "big", 200)
    assert "would freeze job" in plain.errors()
