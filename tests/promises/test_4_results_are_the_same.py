import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.conftest import need, need_programs
from tests.machine import BURN, ROOMY, lines, until


@pytest.fixture(scope="module")
def probe(prefix):
    need_programs("cc")
    subprocess.run(
        ["cc", Path(__file__).parent.parent / "probe.c", "-o", prefix / "bin/probe"], check=True
    )
    return prefix / "bin/probe"


def odd_signals():
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGURG):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGURG, signal.SIGTTOU])


def odd_limits():
    os.umask(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (70, 80))


def lose_directory():
    os.mkdir("doomed")
    os.chdir("doomed")
    os.rmdir("../doomed")


def jobserver():
    for number, descriptor in zip((20, 21), os.pipe(), strict=True):
        os.dup2(descriptor, number)


CASES = {
    "empty arguments": {"arguments": ["", " ", "--", "-c"]},
    "huge": {"arguments": ["x" * 100_000] * 8, "env": {"BIG": "y" * 100_000}},
    "not UTF-8": {
        "arguments": [b"\xff\xfe\n\x80"],
        "env": {b"\xff": b"\xc3(", "A B": "", "x.y": "="},
    },
    "C locale": {"arguments": [b"\xe9", "é"], "env": {"LANG": None}},
    "LC_CTYPE": {"env": {"LANG": None, "LC_CTYPE": "C"}},
    "no PATH": {"env": {"PATH": None, "HOME": None}},
    "Python's variables": {
        "env": {"PYTHONPATH": "/nonsense", "PYTHONHOME": "/nonsense", "PYTHONINSPECT": "1"}
    },
    "signals": {"before": odd_signals},
    "limits": {"before": odd_limits},
    "closed descriptors": {"before": lambda: os.closerange(0, 3), "env": {"LOAD": "verbose"}},
    "jobserver": {"before": jobserver, "close_fds": False},
    "deleted directory": {"before": lose_directory},
}


@pytest.mark.parametrize("case", CASES)
def test_a_program_inherits_the_same_through_a_shim(machine, probe, case):
    options = dict(CASES[case])
    report = machine.work / "report"
    arguments = [report, *options.pop("arguments", [])]
    machine.wrap("probe")

    def inherited(*command, queued=False):
        job = machine.start(*command, *arguments, stdout=subprocess.DEVNULL, **options)
        if queued:
            until(lambda: machine.state(job) == "queued")
            machine.ask("thaw", job)
        assert machine.finish(job) == [7]
        return report.read_bytes().splitlines()

    direct = inherited(probe)
    commands = [[machine.shims / "probe"]]
    if case != "Python's variables":  # those reach the interpreter of `governor` itself
        commands.append([machine.prefix / "bin/governor-run", probe])
    assert inherited(*commands[0]) == direct, "with no daemon"
    machine.start_daemon()
    for queued in (False, True):
        machine.ask("set", limit=0 if queued else ROOMY)
        for command in commands:
            assert inherited(*command, queued=queued) == direct


@pytest.mark.parametrize(("config", "nice"), [("low_priority = false", 0), ("nice = 12", 12)])
def test_the_pid_stays_and_the_nice_value_rises_only_if_asked(machine, config, nice):
    machine.start_daemon(config=config)
    job = machine.submit("echo $$ $(nice) > log")
    machine.finish(job)
    assert lines(machine.log) == [str(job.pid), str(max(nice, os.nice(0)))]


@pytest.mark.parametrize("ending", ["exit", "stop"])
def test_roots_daemon_gives_what_outlives_a_job_its_nice_value_back(machine, ending):
    need(machine.run("nice", "-n", -1, "true").stderr == "", "may not lower a nice value")
    machine.start_daemon(config="nice = 12")
    job = machine.burner(f"({BURN}) & echo $! > log")
    server = int(lines(machine.log)[0])
    until(lambda: machine.jobs()[job.pid]["cpu"] > 0.3)
    assert os.getpriority(os.PRIO_PROCESS, server) == 12
    machine.kill(job) if ending == "exit" else machine.ask("stop")
    until(lambda: os.getpriority(os.PRIO_PROCESS, server) == os.nice(0))


def test_death_by_a_signal_is_death_by_that_signal(machine):
    machine.start_daemon()
    assert machine.finish(machine.submit("kill -USR1 $$")) == [-signal.SIGUSR1]


def test_a_script_with_no_first_line_is_run_by_the_shell(plain):
    plain.script("bin/bare", "").write_text('echo "$0 $1"')
    plain.env["PATH"] += f":{plain.directory}/bin"
    plain.wrap("bare")
    assert plain.run("bare", "x").stdout == f"{plain.directory}/bin/bare x\n"


def test_a_virtual_environments_python_keeps_its_environment(plain):
    plain.wrap("python")
    plain.start_daemon()
    assert plain.run("python", "-c", "import sys; print(sys.prefix)").stdout == f"{plain.prefix}\n"


def test_make_keeps_its_jobserver(plain):
    need_programs("make")
    (plain.work / "Makefile").write_text("all:\n\t+make -s inner\ninner:\n\t@echo $(MAKEFLAGS)\n")
    plain.wrap("make")
    plain.start_daemon()
    result = plain.run("make", "-s", "-j4")
    assert "jobserver" in result.stdout
    assert result.stderr == ""


def test_configure_gives_the_same_results_when_some_calls_are_queued(plain):
    need_programs("autoreconf", "automake", "libtoolize", "cc")
    (plain.work / "configure.ac").write_text(
        "AC_INIT([p],[1])\nAC_CONFIG_AUX_DIR([aux])\nAM_INIT_AUTOMAKE([foreign])\nAC_PROG_CC\n"
        "LT_INIT\nAC_CHECK_FUNCS([fork nonesuch])\nAC_CONFIG_FILES([Makefile])\nAC_OUTPUT\n"
    )
    (plain.work / "Makefile.am").touch()
    plain.run("autoreconf", "--install", patience=4)
    # libtool compares a probe's stderr with that of an earlier call, so only some may be queued.
    set_limit = "governor ctl set > /dev/null 2>&1 -L"
    queue_it = f"{set_limit} 0; trap '{set_limit} {ROOMY}' EXIT"
    plain.env["CC"] = str(plain.script("cc", f'case $* in *-fPIC*) {queue_it}; esac; gcc "$@"'))
    expected = plain.run("./configure", patience=4).stdout
    assert "PIC flag -fPIC -DPIC works... yes" in expected

    plain.wrap("gcc")
    plain.start_daemon()
    with open(plain.work / "output", "w") as output:
        configure = plain.start("./configure", stdout=output)
    queued = []

    def is_done():
        for job in plain.jobs().values():
            if job["reason"] == "the limit is 0":
                queued.append(job["argv"])
                plain.ask("thaw", job["id"])
        return configure.poll() is not None

    until(is_done)
    assert any("-fPIC" in argv for argv in queued)
    assert (plain.work / "output").read_text() == expected


def test_a_program_that_restarts_itself_through_path_gets_the_same_program(plain):
    first = plain.directory / "first/tool"
    first.parent.mkdir()
    shutil.copy("/bin/sh", first)
    second = plain.script("second/tool", "echo the wrong one")
    plain.env["PATH"] += f":{first.parent}:{second.parent}"
    plain.wrap("tool")
    again = 'export N=$((N + 1)); [ $N = 20 ] && echo done || exec tool -c "$0" "$0"'
    assert plain.run("tool", "-c", again, again).stdout == "done\n"


def test_a_shim_works_where_it_cannot_read_its_own_environment(plain, users):
    plain.wrap("printenv")
    ids = (f"--ruid={users[0]}", f"--euid={users[1]}")
    result = plain.run("setpriv", *ids, plain.shims / "printenv", env={"LANG": None})
    assert "TERM=xterm" in result.stdout and "LC_CTYPE" not in result.stdout
