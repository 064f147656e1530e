"""Promise 9, where several commands hold memory. There are 500 MiB, by either kind of limit."""

import shlex
import signal
import time
from subprocess import PIPE

import psutil
import pytest

from tests.conftest import need_cgroups
from tests.machine import PATIENCE_S, is_alive, is_frozen, lines, until
from tests.promises.leaks import (
    GROW,
    LEAK,
    MIB,
    ended_for_memory,
    let_end,
    pid_of,
    shell,
    size_of,
    start,
)

ROOM = 500
SMALL_FORKS = """
import os, time
for _ in range(90):
    if not os.fork():
        held = b"x" * 10 * 2**20
        time.sleep(999)
    time.sleep(0.05)
"""


@pytest.fixture(params=["memory_limit", "kernel"])
def short(request, plain, memory_cgroup):
    """A machine whose `shell` starts a governed shell within the limit."""
    plain.is_kernels = request.param == "kernel"
    cgroups = [memory_cgroup(ROOM)] if plain.is_kernels else []
    plain.script("work/grow", "").write_text(GROW)
    plain.start_daemon(config="" if plain.is_kernels else f"memory_limit = '{ROOM}M'")
    plain.cgroups = cgroups
    plain.shell = lambda script: shell(plain, script, cgroups=cgroups, stderr=PIPE, text=True)
    return plain


def settled(machine, name):
    """Wait until a command has had its size for a second."""
    until(lambda: name in lines(machine.log))
    since = time.monotonic()
    until(lambda: machine.ask("status") and time.monotonic() > since + 1)
    return pid_of(machine, name)


def last_words(process):
    said = process.communicate(timeout=2 * PATIENCE_S)[1]
    [line] = [line for line in said.splitlines() if "is ended: out of memory" in line]
    return line


def test_a_leak_is_ended_and_not_the_bigger_server_beside_it_which_is_named(short):
    (short.work / "database").symlink_to("grow")
    short.shell("LISTEN=1 ./database server 280")
    server = settled(short, "server")
    said = last_words(short.shell("./grow leak 900 120"))
    assert said.startswith("governor: grow (job") and "also held by database (28" in said
    assert is_alive(server)


def test_a_server_that_has_leaked_slowly_pays_and_the_test_beside_it_passes(short):
    let_end(short, "test")
    server = short.shell("LISTEN=1 ./grow server 900 40")
    until(lambda: size_of(pid_of(short, "server")) > 350 * MIB)
    assert short.finish(short.shell("./grow test 160")) == [0]
    assert "It had grown to" in last_words(server)


def test_a_frozen_leak_is_ended_and_not_a_notebook_that_then_needs_a_little_more(short):
    pause = "until test -e go; do sleep 0.02; done"
    cell = f"a = b'x' * 270 * 2**20; os.system('echo loaded > log; {pause}'); b = b'x' * 40 * 2**20"
    short.config.write_text(short.config.read_text() + "\nend_runaway_after = '5s'")
    short.ask("reload")
    notebook = short.shell(shlex.join(["python", "-c", f"import os; {cell}"]))
    until(lambda: lines(short.log))
    since = time.monotonic()
    until(lambda: short.ask("status") and time.monotonic() > since + 5)
    leak = short.shell("./grow leak 900 120")
    until(lambda: is_frozen(pid_of(short, "leak")))
    (short.work / "go").touch()
    assert short.finish(notebook) == [0]
    assert last_words(leak).startswith("governor: grow (job")


def test_a_job_within_what_it_stated_is_not_ended_for_one_that_is_far_over(short):
    let_end(short, "honest")
    liar = short.shell("governor run --memory 25M ./grow liar 400")
    settled(short, "liar")
    assert short.finish(short.shell("governor run --memory 280M ./grow honest 260")) == [0]
    assert "It had grown to 40" in last_words(liar)


@pytest.mark.parametrize(
    "script",
    [
        "python forks.py",
        "sh -c 'for n in $(seq 30); do ./grow n$n 25 9999 & sleep 0.15; done; wait'",
    ],
    ids=["forks", "commands"],
)
def test_many_small_processes_are_one_runaway(short, script):
    (short.work / "forks.py").write_text(SMALL_FORKS)
    above = short.shell(f"{script}; echo $? > status")
    last_words(above)
    assert lines(short.work / "status") == [str(128 + signal.SIGTERM)]
    [entry] = until(lambda: ended_for_memory(short))
    assert entry["program"] in ("forks.py", "sh")


def test_a_test_is_told_why_a_worker_was_ended_although_it_discards_that_programs_stderr(short):
    (short.work / "browser.py").write_text(
        "import os\nos.wait() if os.fork() else exec(open('grow').read())"
    )
    driver = "import subprocess as s; s.run('python browser.py page 900 200'.split(), stderr=-1)"
    said = last_words(short.shell(shlex.join(["python", "-c", driver])))
    assert said.startswith("governor: browser.py (in job")


def test_a_tool_finishes_beside_idle_holders_of_most_of_our_own_limit(plain):
    start(plain, f"{ROOM}M", after="0s")
    let_end(plain, "tool")
    shell(plain, "for n in $(seq 11); do ./grow helper$n 34 9999 & done; wait")
    until(lambda: len(lines(plain.log)) == 11)
    settled(plain, "helper1")
    assert plain.finish(shell(plain, "./grow tool 160")) == [0]
    assert ended_for_memory(plain) == []


def test_a_server_whose_workers_share_its_memory_is_no_job(short):
    (short.work / "server.py").write_text(
        "import mmap, os, socket\n"
        "server, shared = socket.create_server(('127.0.0.1', 0)), mmap.mmap(-1, 120 * 2**20)\n"
        "for _ in range(6):\n"
        "    if not os.fork():\n"
        "        server.close()\n"
        "        for page in range(0, 40 * len(shared), 4096): shared[page % len(shared)] = 1\n"
        "        os._exit(0)\n"
        "for _ in range(6): os.wait()"
    )
    assert short.finish(short.shell("python server.py")) == [0]
    assert short.ask("history") == []


@pytest.mark.parametrize(
    "typed", [f"{LEAK} 60 &\nfg", f"bash --norc\nexec {LEAK}"], ids=["fg", "exec"]
)
def test_a_leak_is_stopped_however_it_came_to_the_foreground(short, typed):
    command = f"{short.prefix}/bin/governor", "shell", "bash", "--norc", "-i"
    terminal = short.terminal(*command, cgroups=short.cgroups)
    for line in typed.splitlines():
        terminal.expect("ready> ")
        since = time.monotonic()  # so that the shell or the leak has been looked at
        until(lambda since=since: short.ask("status") and time.monotonic() > since + 1.5)
        terminal.sendline(line)
    terminal.expect("is ended: out of memory")


def test_a_leak_is_stopped_after_its_shell_has_ended_and_then_the_daemon_ends(plain):
    plain.script("work/grow", "").write_text(GROW)
    config = plain.directory / "home/.config/governor/config.toml"
    config.parent.mkdir(parents=True)
    config.write_text("memory_limit = '300M'")
    later = f"(until test -e go; do sleep 0.1; done; {LEAK}; echo $? > status) >/dev/null 2>&1 &"
    plain.governor("shell", "sh", "-c", later)
    daemon = psutil.Process(plain.ask("status")["pid"])
    (plain.work / "go").touch()
    assert until(lambda: lines(plain.work / "status")) == [str(128 + signal.SIGTERM)]
    assert until(lambda: not is_alive(daemon.pid))


def test_a_new_shell_gets_its_own_limit_although_an_earlier_one_has_left_a_server(plain):
    plain.governor("shell", "-L", "3", "sh", "-c", "sleep 999 >/dev/null 2>&1 &")
    assert plain.ask("status")["limit"] == 3
    status = plain.governor("shell", "-L", "5", "--", "governor", "ctl", "status", "--json")
    assert '"limit":5' in status.stdout.replace(" ", "") and status.stderr == ""


def test_load_off_is_remembered_when_a_server_overwrites_its_environment(plain):
    need_cgroups()
    start(plain, "100M", after="0s")
    wipe = (
        "import ctypes; start, end = map(int, open('/proc/self/stat').read().split()[49:51])\n"
        "os.environ = dict(os.environ); ctypes.memset(start, 0, end - start)\n"
    )
    plain.script("work/server", "").write_text(GROW.replace("option = ", f"{wipe}option = "))
    let_end(plain, "server")
    plain.governor("shell", "sh", "-c", "LOAD=off FORKS=1 ./server server 200; :")
    assert "server" in lines(plain.log) and plain.ask("history") == []
