import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from governor.core.errors import Problem
from tests.conftest import need_programs
from tests.machine import ROOMY, children, is_alive, kill_together, lines, until


def write_project(directory):
    need_programs("cmake", "make", "c++")
    directory.mkdir()
    for n in range(6):
        (directory / f"f{n}.cc").write_text(
            f"#include <vector>\nint f{n}() {{ return std::vector<int>({n}).size(); }}\n"
        )
    (directory / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.10)\nproject(p CXX)\n"
        "file(GLOB all *.cc)\nadd_library(p ${all})\n"
    )
    return directory


def objects(directory):
    return {path.name: path.read_bytes() for path in directory.glob("CMakeFiles/p.dir/*.o")}


def test_a_cmake_build_gives_the_same_objects_and_outlives_the_shell(plain):
    source = write_project(plain.work / "source")
    plain.run("sh", "-c", "cmake -S source -B bare && make -C bare -j6", patience=3)
    command = "cmake -S source -B governed >/dev/null && make -C governed -j6 >/dev/null"
    terminal = plain.terminal(
        f"{plain.prefix}/bin/governor", "shell", "-L", str(ROOMY), "--", "sh", "-c", command
    )
    terminal.expect(r"governor: (\d+) jobs run, at most \d at once, .* waited", timeout=None)
    assert int(terminal.match[1]) >= 5
    assert len(objects(plain.work / "bare")) == 6
    assert objects(plain.work / "governed") == objects(plain.work / "bare")
    assert plain.env["HOME"] not in (plain.work / "governed/CMakeCache.txt").read_text()

    shutil.rmtree(plain.spool)  # as a reboot would
    (source / "f0.cc").touch()
    assert "f0.cc" in plain.run("make", "-C", "governed").stdout


def test_a_plain_user_needs_no_set_up(plain, users):
    need_programs("cc")
    home = plain.work / "home"
    home.mkdir()
    os.chown(home, users[0], users[0])
    (home / "a.c").write_text("int a;")
    env = {"HOME": str(home), "GOVERNOR_SPOOL": None, "XDG_RUNTIME_DIR": str(home)}
    script = "cc -O2 -x c++ -include map -c a.c && governor history --json"
    result = plain.governor(
        "shell", "-L", ROOMY, "--", "sh", "-c", script, uid=users[0], env=env, cwd=home
    )
    assert [job["program"] for job in json.loads(result.stdout)["jobs"]] == ["cc"]
    assert result.stderr == ""
    assert plain.survivors() == []


def open_shell(machine, *flags):
    shell = machine.start(
        "governor",
        "shell",
        *flags,
        "--",
        "sh",
        "-c",
        "echo open; exec sh",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert shell.stdout.readline() == "open\n"
    return shell


def test_two_shells_share_a_daemon_that_ends_after_the_last(plain):
    first = open_shell(plain)
    daemon = plain.ask("status")["pid"]
    second = open_shell(plain, "-L", 7)
    first.communicate()
    assert plain.ask("status").items() >= {"pid": daemon, "limit": 7}.items()
    second.communicate()
    assert until(lambda: plain.survivors() == [])


def test_a_shell_replaces_its_daemon_unless_it_was_stopped(plain):
    shell = open_shell(plain, "-L", 0)
    job = plain.marker("x")
    daemon = plain.ask("status")["pid"]
    os.kill(daemon, signal.SIGKILL)

    def is_replaced():
        try:
            return plain.ask("status")["pid"] != daemon
        except Problem:
            return False

    until(is_replaced)
    assert plain.state(job) == "queued"
    status = Path(f"/proc/{plain.ask('status')['pid']}/status").read_text()
    assert "SigBlk:\t0000000000000000" in status
    plain.ask("stop")
    shell.communicate()
    assert "no daemon" in plain.refusal("queue")


def test_a_shell_that_cannot_replace_its_daemon_says_why_thaws_and_keeps_trying(plain):
    config = plain.directory / "home/.config/governor/config.toml"
    config.parent.mkdir(parents=True)
    with (plain.work / "said").open("w") as said:
        shell = plain.start(
            "governor", "shell", "-L", 0, "sh", "-c", "echo up >> log; cat",
            stdin=subprocess.PIPE, stderr=said,
        )  # fmt: skip
    until(lambda: lines(plain.log))
    job = plain.marker("ran")
    config.write_text("limt = 3")
    kill_together(plain.daemon_and_helpers())
    assert plain.finish(job) == [0]
    assert "limt" in (plain.work / "said").read_text()
    config.unlink()
    until(lambda: plain.governor("ctl", "status", status=None).returncode == 0)
    assert plain.state(plain.marker("later")) == "queued"
    shell.communicate()


def test_a_shell_tries_again_when_its_new_daemon_is_killed_while_it_starts(plain):
    shell = open_shell(plain, "-L", 0)
    job = plain.marker("ran")
    first = plain.daemon_and_helpers()
    kill_together(first)
    until(lambda: children(shell.pid, lambda each: "--for-shells" in each.cmdline))[0].kill()
    until(lambda: plain.governor("ctl", "status", status=None).returncode == 0)
    plain.ask("set", limit=ROOMY)
    assert plain.finish(job) == [0]
    shell.communicate()


def test_shells_that_start_together_leave_no_spare_daemon(plain):
    command = ["governor", "shell", "sh", "-c", "echo up >> log; cat"]
    shells = [plain.start(*command, stdin=subprocess.PIPE) for _ in range(4)]
    until(lambda: len(lines(plain.log)) == 4)
    first = plain.ask("status")["pid"]
    daemons = (children(shell.pid, lambda each: each.name != "sh") for shell in shells)
    spares = [each for found in daemons for each in found if each.pid != first]
    # A spare daemon would wait for the lock, and take over now.
    plain.ask("stop")
    until(lambda: not any(is_alive(spare.pid) for spare in spares))
    assert "no daemon" in plain.refusal("queue")
    for shell in shells:
        shell.communicate()


@pytest.mark.parametrize("command", ["governor run", "governor-run", "governor shell"])
def test_python_variables_are_for_the_job(plain, command):
    for module in ("typer", "msgspec", "governor", "select", "_socket"):
        plain.script(f"elsewhere/{module}.py", "raise SystemExit(77)")
    plain.governor("--version")
    given = dict.fromkeys(("PYTHONHOME", "PYTHONPATH"), str(plain.directory / "elsewhere"))
    result = plain.run(*command.split(), "printenv", *given, env=given)
    assert result.stdout.split() == list(given.values())
    assert "ungoverned" not in result.stderr


def test_a_shell_joins_a_live_daemon_and_leaves_its_limit_alone(plain):
    plain.start_daemon()
    result = plain.governor("shell", "-L", 1, "--", "true")
    assert f"keeps its limit of {ROOMY}" in result.stderr
    assert is_alive(plain.daemon.pid)


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -TERM $$", -signal.SIGTERM)])
def test_a_shell_exits_as_its_command_does(plain, script, status):
    assert plain.governor("shell", "--", "sh", "-c", script, status=status).stderr == ""


def test_a_signal_to_the_shell_reaches_its_command(plain):
    shell = plain.start(
        "governor",
        "shell",
        "sh",
        "-c",
        "trap 'exit 9' TERM; echo x > log; while :; do sleep 0.01; done",
    )
    until(lambda: lines(plain.log))
    shell.terminate()
    assert plain.finish(shell) == [9]


def test_an_interactive_shell_governs_the_named_programs(plain):
    plain.env["SHELL"] = "/bin/sh"
    terminal = plain.terminal()
    terminal.sendline(f"governor shell -L {ROOMY} --wrap uname,id")
    terminal.sendline("uname; id; exit")
    terminal.expect("2 jobs run, at most 1 at once")


def test_a_shell_says_when_nothing_was_governed(plain):
    terminal = plain.terminal(f"{plain.prefix}/bin/governor", "shell", "--", "true")
    assert "nothing was governed" in terminal.read()


def test_a_missing_program_is_named(plain):
    assert "'nonesuch'" in plain.refusal("shell", "--", "nonesuch", status=127)
    assert "the name alone" in plain.refusal("shell", "--wrap", "/bin/true", "true", status=2)


def test_a_recorded_shim_keeps_its_compiler_when_path_changes(plain):
    old, new = plain.script("old/cc", "echo old"), plain.script("new/cc", "echo new")
    env = {"PATH": f"{old.parent}:{plain.prefix}/bin"}
    recorded = plain.governor(
        "shell", "--wrap", "cc", "/bin/sh", "-c", "command -v cc", env=env
    ).stdout.strip()
    assert plain.run(recorded, env={"PATH": f"{new.parent}:{plain.env['PATH']}"}).stdout == "old\n"


def test_a_compiler_wrapper_that_searches_path_is_not_handed_its_own_shim(plain):
    skip_self = (
        'IFS=:; for d in $PATH; do [ "$d/cc" = "$0" ] || [ ! -x "$d/cc" ] ||'
        ' exec "$d/cc" -g "$@"; done'
    )
    wrapper, real = plain.script("wrapper/cc", skip_self), plain.script("real/cc", 'echo "$@"')
    env = {"PATH": f"{wrapper.parent}:{real.parent}:{plain.prefix}/bin"}
    assert (
        plain.governor("shell", "-L", ROOMY, "--wrap", "cc", "cc", "a.c", env=env).stdout
        == "-g a.c\n"
    )


def test_a_shell_changes_nothing_in_the_environment_but_its_own_two_variables(plain):
    inside, outside = plain.governor("shell", "env").stdout, plain.run("env").stdout
    added = set(inside.splitlines()) ^ set(outside.splitlines())
    assert [line.partition("=")[0] for line in added] == ["GOVERNOR_SHELL"]


def test_cmake_keeps_a_cache_that_was_made_outside(plain):
    write_project(plain.work / "source")
    configure = ("cmake", "-S", "source", "-B", "b", "-DCMAKE_CXX_COMPILER=g++")
    plain.run(*configure, "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_EXPORT_COMPILE_COMMANDS=1")
    files = [plain.work / "b/CMakeCache.txt", plain.work / "b/compile_commands.json"]
    plain.run(*configure)
    before = [file.read_text() for file in files]
    plain.governor("shell", *configure)
    assert [file.read_text() for file in files] == before


def test_ccache_shares_its_hits_with_ungoverned_builds(plain):
    need_programs("ccache", "gcc")
    (plain.work / "a.c").write_text("int a;")
    plain.run("ccache", "gcc", "-c", "a.c")
    plain.governor("shell", "ccache", "gcc", "-c", "a.c")
    assert "cache_miss\t1" in plain.run("ccache", "--print-stats").stdout


NO_SOCKETS = """
import errno, socket
class Refused(socket.socket):
    def __init__(self, *_):
        raise PermissionError(errno.EPERM, "Operation not permitted")
socket.socket = Refused
from governor.__main__ import main
main()
"""


@pytest.mark.parametrize("trouble", ["no sockets", "no data directory", "bad config", "bad spool"])
def test_a_shell_that_cannot_govern_says_why_in_one_line_and_runs_the_command(plain, trouble):
    command, env = ["governor"], {}
    if trouble == "no sockets":
        command = ["python", "-c", NO_SOCKETS]
    elif trouble == "bad config":
        plain.script("home/.config/governor/config.toml", "limt = 1")
    else:
        env = {"GOVERNOR_SPOOL" if trouble == "bad spool" else "XDG_DATA_HOME": "/proc/nonesuch"}
    arguments = ("shell", "--wrap", "id", "sh", "-c", "id -u; exit 7")
    result = plain.run(*command, *arguments, env=env, status=7)
    [line] = result.stderr.splitlines()
    assert line.startswith("governor: ") and result.stdout == f"{os.geteuid()}\n"


@pytest.mark.parametrize(("load", "says"), [("", True), ("quiet", False)])
def test_an_interactive_shell_says_that_it_is_governed(plain, load, says):
    plain.env |= {"SHELL": "/bin/sh", "LOAD": load}
    terminal = plain.terminal(f"{plain.prefix}/bin/governor", "shell")
    terminal.sendline("exit")
    assert ("this shell is governed" in terminal.read()) == says


def test_a_long_wait_is_reported_by_the_shell_and_not_in_the_jobs_output(plain):
    plain.start_daemon(limit=0)
    command = ("governor", "shell", "sh", "-c", "governor run echo ran >> log 2>&1")
    quiet = plain.start(*command, env={"LOAD": "quiet"}, stderr=subprocess.PIPE, text=True)
    until(plain.jobs)
    shell = plain.start(*command, stderr=subprocess.PIPE, text=True)
    assert re.fullmatch(
        r"governor: echo \(job \d+\) has waited .*: the limit is 0\n", shell.stderr.readline()
    )
    plain.ask("set", limit=ROOMY)
    assert (quiet.communicate()[1], shell.communicate()[1]) == ("", "")
    assert lines(plain.log) == ["ran", "ran"]


@pytest.mark.parametrize("option", ["--max-memory=700M", "--memory=9M", "--cpus=1", "--timeout=9"])
def test_run_with_an_option_makes_a_job_of_a_shells_own_interpreter(plain, option):
    plain.start_daemon()
    done = plain.governor("shell", "--", "governor", "run", option, "python", "-c", "pass")
    assert done.stderr == "" and until(lambda: plain.ask("history"))[0]["program"] == "python"
