import os
import shutil
import socket
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from governor.workspaces.heavy import SERVER_CPU_S
from tests.machine import BURN, is_alive, lines, makes_progress, until

SPIN = "while True: pass"
WORK = "import time\nend = time.process_time() + 0.5\nwhile time.process_time() < end: pass\n"
LISTEN = "import socket; s = socket.create_server(('127.0.0.1', 0))\n"
MARK = "import os; open('log', 'a').write(f'{os.getpid()} ')\n"


def python_script(machine, name, body):
    machine.script(f"work/{name}", "").write_text(f"#!/usr/bin/env python\n{body}")


def shell(machine, script, **options):
    return machine.start("governor", "shell", "sh", "-c", f"{script}; sleep 999", **options)


def running(machine):
    return sorted(job["program"] for job in machine.jobs().values() if job["state"] == "running")


@pytest.mark.parametrize("command", ["./suite", "python -m suite", "python -u ./suite"])
def test_a_busy_process_is_a_job_under_its_scripts_name_and_is_never_frozen(machine, command):
    machine.start_daemon(limit=0, config="freeze_after = 0")
    for name in ("suite", "suite.py"):
        python_script(machine, name, SPIN)
    shell(machine, command)
    [job] = until(machine.jobs).values()
    assert (job["program"], job["heavy"], job["state"]) == ("suite", True, "running")
    until(lambda: machine.jobs()[job["pid"]]["ran"] > 0.5 and machine.ask("status")["load"] > 0.9)
    assert machine.jobs()[job["pid"]]["frozen"] == 0
    assert machine.json("rm", "--all") == {"jobs": 0}
    assert makes_progress(job["pid"])
    machine.ask("rm", job["pid"])
    assert [entry["program"] for entry in machine.ask("history")] == ["suite"]


def test_workers_are_named_after_the_script_that_started_them(plain):
    plain.start_daemon()
    python_script(plain, "suite", f"import subprocess; subprocess.run(['python', '-c', {SPIN!r}])")
    shell(plain, "./suite")
    assert until(lambda: running(plain)) == ["suite"]


@pytest.mark.parametrize(("first_mib", "steps"), [(210, 0), (188, 100)], ids=["at once", "slowly"])
def test_a_process_that_holds_much_memory_is_a_job(plain, first_mib, steps):
    """The slow one passes the mark with less CPU time than the kernel's counters show."""
    plain.start_daemon()
    grow = f"for _ in range({steps}): held.append(b'x' * 2**17); time.sleep(0.02)"
    begin = f"import time\nheld = [b'x' * {first_mib} * 2**20]"
    python_script(plain, "big", f"{begin}\n{grow}\ntime.sleep(999)")
    shell(plain, "./big")
    assert until(lambda: running(plain)) == ["big"]


def test_a_process_that_slept_for_long_is_found_when_it_wakes(plain):
    plain.start_daemon()
    python_script(plain, "late", f"import time; time.sleep(3.5)\n{SPIN}")
    shell(plain, "./late")
    assert until(lambda: running(plain)) == ["late"]


def test_a_compiler_and_another_heavy_program_inside_a_heavy_job_are_jobs_too(machine):
    machine.start_daemon()
    compiler = shutil.copy("/bin/sh", machine.directory / "cc")
    python_script(machine, "suite", SPIN)
    children = f"import os; os.system('./suite & {compiler} -c \"{BURN}\" &')\n"
    python_script(machine, "driver", f"{WORK}{children}{SPIN}")
    shell(machine, "./driver")
    until(lambda: running(machine) == ["cc", "driver", "suite"])
    assert [job["program"] for job in machine.jobs().values() if not job["heavy"]] == ["cc"]


@pytest.mark.parametrize(
    "then",
    [LISTEN + "while True: sum(range(10**5)); time.sleep(0.01)", "time.sleep(999)"],
    ids=["listens", "calms down"],
)
def test_a_process_that_was_busy_at_its_start_is_given_back_as_it_was(machine, then):
    machine.start_daemon()
    python_script(machine, "server", f"{MARK}{WORK}{then}")
    shell(machine, "./server")
    [entry] = until(lambda: machine.ask("history"))
    assert (entry["program"], entry["outcome"]) == ("server", "left alone")
    until(machine.is_clean)
    assert is_alive(entry["pid"])
    assert os.getpriority(os.PRIO_PROCESS, entry["pid"]) == os.nice(0)


def test_a_server_is_a_job_only_while_it_computes_and_its_children_stay_out(machine):
    machine.start_daemon()
    child = "import subprocess, time; child = subprocess.Popen(['sleep', '999'])\n"
    work = "while not os.path.exists('end'): pass\ntime.sleep(999)"
    python_script(machine, "server", f"{LISTEN}{MARK}{child}{work}")
    shell(machine, "./server")
    [job] = until(machine.jobs).values()
    server = psutil.Process(job["pid"])
    assert sum(server.cpu_times()[:2]) >= SERVER_CPU_S - 0.1
    assert "governor-" not in Path(f"/proc/{server.children()[0].pid}/cgroup").read_text()
    (machine.work / "end").touch()
    assert [entry["outcome"] for entry in until(lambda: machine.ask("history"))] == ["left alone"]
    assert until(machine.is_clean)


@pytest.mark.parametrize("other_shells", [0, 1])
def test_a_heavy_command_that_outlives_its_shell_stays_a_job(machine, other_shells):
    machine.start_daemon()
    python_script(machine, "train", SPIN)
    for _ in range(other_shells):
        shell(machine, ":")
    first = machine.start("governor", "shell", "sh", "-c", "./train & read line", stdin=PIPE)
    [pid] = until(machine.jobs)
    first.stdin.close()
    machine.finish(first)
    ran = machine.jobs()[pid]["ran"]
    until(lambda: machine.jobs()[pid]["ran"] > ran + 1)


@pytest.mark.parametrize("reading", ["input()", "import tty; tty.setcbreak(0); os.read(0, 1)"])
def test_an_agent_that_reads_the_terminal_is_only_counted_but_its_tools_are_jobs(plain, reading):
    plain.start_daemon()
    python_script(plain, "suite", SPIN)
    python_script(
        plain, "agent", f"{MARK}{reading}\n{WORK}os.system('./suite < /dev/null &')\n{SPIN}"
    )
    terminal = plain.terminal(f"{plain.prefix}/bin/governor", "shell", "./agent")
    agent = int(until(lambda: lines(plain.log))[0])
    until(lambda: plain.governor("ctl", "status") and len(lines(plain.log)) == 1)
    terminal.sendline("go")
    assert until(lambda: running(plain)) == ["suite"]
    until(lambda: plain.ask("status")["load"] > 1.9)
    assert agent not in plain.jobs() and plain.ask("history") == []


@pytest.mark.parametrize("first", ["", WORK], ids=["at once", "after some work"])
def test_a_program_with_a_window_is_left_alone_with_its_helpers_but_not_its_commands(plain, first):
    plain.start_daemon()
    for name in ("renderer", "suite"):
        python_script(plain, name, SPIN)
    connect = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('wayland-0')\n"
    start = "import subprocess as p; p.Popen('./renderer'); p.Popen('./suite; :', shell=True)\n"
    python_script(plain, "editor", f"{first}{connect}{start}{SPIN}")
    with socket.create_server(str(plain.work / "wayland-0"), family=socket.AF_UNIX) as display:
        shell(plain, "./editor")
        with display.accept()[0]:
            until(lambda: any(j["ran"] > 1.5 for j in plain.jobs().values()))
            until(lambda: running(plain) == ["suite"])


def test_a_hold_of_a_workspace_leaves_out_a_window_and_the_command_that_has_opened_it(plain):
    plain.start_daemon()
    connect = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('wayland-0')\n"
    python_script(plain, "editor", f"{connect}s.recv(1); s.send(b'drawn'); s.recv(1)")
    python_script(plain, "launcher", "import subprocess; subprocess.run('./editor')")
    with socket.create_server(str(plain.work / "wayland-0"), family=socket.AF_UNIX) as display:
        plain.start("governor", "shell", "--name", "app", "sh", "-c", "sleep 999 & ./launcher; :")
        with display.accept()[0] as window:
            plain.governor("ctl", "freeze", "--workspace", "app")
            assert [job["program"] for job in plain.jobs().values()] == ["sleep"]
            window.send(b"x")
            assert window.recv(16) == b"drawn"


def test_the_work_before_an_exec_does_not_make_the_next_program_heavy(plain):
    plain.start_daemon()
    python_script(plain, "suite", SPIN)
    become = "import os; os.execlp('sh', 'sh', '-c', './suite; :')"
    python_script(plain, "governor-run", WORK + become)  # a name that is never a job
    shell(plain, "./governor-run")
    until(lambda: any(job["ran"] > 1 for job in plain.jobs().values()))
    assert running(plain) == ["suite"] and plain.ask("history") == []


def test_an_interactive_shell_with_a_slow_rc_file_is_never_a_job(plain):
    plain.start_daemon()
    python_script(plain, "suite", SPIN)
    (plain.work / "rc").write_text("for ((n = 0; n < 400000; n++)); do :; done; ./suite")
    plain.terminal(f"{plain.prefix}/bin/governor", "shell", "--", "bash", "--rcfile", "rc", "-i")
    assert until(lambda: running(plain)) == ["suite"] and plain.ask("history") == []


@pytest.mark.parametrize("how", ["LOAD=off", "outside"])
def test_what_is_not_in_a_governed_shell_is_left_alone(plain, how):
    plain.start_daemon()
    for name in ("first", "second"):
        python_script(plain, name, MARK + SPIN)
    if how == "outside":
        plain.start("./first")
    shell(plain, "./second" if how == "outside" else "LOAD=off ./first & ./second")
    until(lambda: any(job["ran"] > 0.5 for job in plain.jobs().values()))
    assert running(plain) == ["second"]


def test_heavy_jobs_are_kept_within_memory(machine, memory_cgroup):
    cap = memory_cgroup(900)
    machine.start_daemon()
    grow = "held = []\nfor _ in range(50): held.append(b'x' * 10 * 2**20); sum(range(10**6))"
    python_script(machine, "big", f"{grow}\n{MARK}")
    shell(machine, "./big & ./big & ./big & wait; echo end >> log", cgroups=[cap])
    until(lambda: "end" in lines(machine.log))
    assert len(lines(machine.log)) == 4


def test_a_shim_that_is_slow_to_start_still_waits_its_turn(plain):
    plain.start_daemon(limit=0)
    plain.wrap("uname")
    shim = plain.shims / "uname"
    shim.write_text(shim.read_text().replace("import sys\n", f"import sys\n{WORK}"))
    shell(plain, "uname")
    [job] = until(plain.jobs).values()
    assert (job["state"], job["heavy"]) == ("queued", False)


def test_programs_whose_first_thread_sleeps_are_jobs_on_a_full_machine(plain):
    plain.start_daemon()
    threads = (
        "import hashlib, threading\nthreading.Thread(target=hashlib.pbkdf2_hmac, args={}).start()"
    )
    python_script(plain, "packer", threads.format(("sha256", b"", b"", 10**9)))
    shell(plain, "for n in 1 2 3 4 5 6; do taskset 1 ./packer & done; wait")
    assert until(lambda: running(plain) == ["packer"] * 6)


def test_a_job_that_goes_on_as_a_program_with_load_off_is_let_go(plain):
    plain.start_daemon()
    python_script(plain, "train", SPIN)
    wait = "import os\nwhile not os.path.exists('go'): pass\n"
    python_script(
        plain, "setup", f"{wait}os.execve('train', ['train'], os.environ | {{'LOAD': 'off'}})"
    )
    shell(plain, "./setup")
    until(lambda: running(plain))
    (plain.work / "go").touch()
    assert [entry["outcome"] for entry in until(lambda: plain.ask("history"))] == ["left alone"]


def test_a_shell_script_with_no_arguments_is_not_taken_for_an_interactive_shell(plain):
    plain.start_daemon()
    (plain.work / "spin").write_text("while :; do :; done")
    plain.terminal(f"{plain.prefix}/bin/governor", "shell", "--", "sh", "-c", "sh spin; :")
    assert until(lambda: running(plain)) == ["spin"]
