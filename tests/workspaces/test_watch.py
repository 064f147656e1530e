"""The watched program is a copy of `sh` under a name that nothing else on the machine has."""

import shutil
import signal
import subprocess

import psutil
import pytest

from tests.conftest import need_cgroups, need_programs, need_root
from tests.machine import BURN, ROOMY, is_frozen, lines, makes_progress, until

WORK = "until [ -e end ]; do :; done; echo $0 >> log"


@pytest.fixture(params=["short", "a-name-longer-than-the-kernel-keeps"])
def program(plain, request):
    return shutil.copy(
        "/bin/sh", plain.directory / f"{request.param[:-2]}{plain.directory.name[-6:]}"
    )


@pytest.fixture
def tool(plain):
    return shutil.copy("/bin/sh", plain.directory / plain.directory.name)


def watch(machine, program, rules="", **options):
    machine.start_daemon(config=f'watch = ["{program.name}"]\n{rules}', **options)


def test_a_program_called_by_its_path_is_queued_and_then_runs(machine, program):
    watch(machine, program, limit=0)
    job = machine.start(program, "-c", WORK, "ran")
    until(lambda: machine.state(job) == "queued" and is_frozen(job.pid))
    assert machine.jobs()[job.pid]["argv"] == [str(program), "-c", WORK, "ran"]
    (machine.work / "end").touch()
    machine.ask("set", limit=ROOMY)
    assert machine.finish(job) == [0]
    assert lines(machine.log) == ["ran"]
    until(machine.is_clean)


def test_root_hears_the_kernel_and_a_user_hears_inotify_for_their_own(plain, tool, users):
    watch(plain, tool, limit=0)
    assert plain.ask("status")["watch"] == "connector"
    plain.ask("stop")
    plain.env["GOVERNOR_SPOOL"] = str(spool := plain.work / "spool")
    plain.spool = spool
    watch(plain, tool, limit=0, uid=users[0])
    assert plain.ask("status")["watch"] == "inotify"
    others = plain.start(tool, "-c", BURN, uid=users[1])
    own = plain.start(tool, "-c", BURN, uid=users[0])
    until(lambda: plain.state(own) and is_frozen(own.pid))
    assert not plain.state(others)


def test_a_program_that_was_running_already_is_caught_with_its_children(machine, tool):
    job = machine.start(tool, "-c", f"sh -c 'echo $$ > log; {BURN}'; :")
    child = int(until(lambda: lines(machine.log))[0])
    watch(machine, tool, limit=0)
    until(lambda: is_frozen(job.pid) and is_frozen(child))
    machine.ask("stop")
    assert makes_progress(child)


def test_what_a_job_starts_is_not_taken_again(machine, tool):
    machine.env["PATH"] += f":{tool.parent}"
    machine.wrap(tool.name)
    watch(machine, tool)
    job = machine.start(tool.name, "-c", f"{tool} -c 'echo in > log; sleep 1000'; :")
    until(lambda: lines(machine.log))
    later = machine.start(tool, "-c", "sleep 1000; :")
    until(lambda: machine.state(later))
    assert set(machine.jobs()) == {job.pid, later.pid}


@pytest.mark.parametrize("named", [False, True])
def test_a_system_service_is_left_alone_unless_a_rule_names_it(plain, tool, named):
    need_root()
    need_cgroups()
    # Inside a cgroup namespace the test's own cgroup is the root, with a system.slice below it.
    service = plain.cgroup / "system.slice/some.service"
    service.mkdir(parents=True)
    watch(
        plain,
        tool,
        f'[[rule]]\nprogram = "{tool.name}"' * named,
        command=("unshare", "--cgroup", "governor"),
    )
    in_service = plain.start(tool, "-c", "sleep 1000; :", cgroups=[service])
    (plain.cgroup / "init.scope").mkdir()  # where WSL2 has its terminals
    ordinary = plain.start(tool, "-c", "sleep 1000; :", cgroups=[plain.cgroup / "init.scope"])
    until(lambda: plain.state(ordinary) and bool(plain.state(in_service)) == named)


def test_the_daemon_does_not_take_itself_or_its_guardian(plain):
    python = plain.prefix / "bin" / plain.directory.name
    python.symlink_to("python")
    watch(plain, python, limit=0, command=(python, "-m", "governor"))
    job = plain.start(python, "-c", "while True: pass")
    until(lambda: plain.state(job))
    assert list(plain.jobs()) == [job.pid]


def test_dropped_events_are_made_up_for_by_a_rescan(plain, tool):
    need_root()
    cramped = "from governor import __main__; from governor.linux import exec_events;"
    cramped += "exec_events.BUFFER_SIZE = 1; __main__.main()"
    watch(plain, tool, limit=0, command=("python", "-c", cramped))
    plain.daemon.send_signal(signal.SIGSTOP)
    plain.run("sh", "-c", "for n in $(seq 100); do /bin/true; done")
    job = plain.start(tool, "-c", BURN)
    plain.daemon.send_signal(signal.SIGCONT)
    assert until(lambda: plain.state(job)) == "queued"


def test_the_promises_hold_for_a_watched_job(machine, tool):
    watch(machine, tool, limit=0)
    interrupted, abandoned = (machine.start(tool, "-c", BURN) for _ in range(2))
    until(lambda: len(machine.in_state("queued")) == 2)
    machine.kill_daemon()
    machine.start_daemon("--grace", 0, limit=0)
    assert machine.in_state("queued") == [interrupted.pid, abandoned.pid]
    interrupted.send_signal(signal.SIGINT)
    assert machine.finish(interrupted) == [-signal.SIGINT]
    machine.kill_daemon()
    assert makes_progress(abandoned.pid)
    until(machine.is_clean)


def test_under_signals_a_typed_command_is_counted_but_not_stopped(plain, tool):
    plain.freezer = "signal"
    watch(plain, tool, limit=0)
    plain.terminal().sendline(f"{tool} -c '{BURN}'")
    [pid] = until(lambda: plain.in_state("running"))
    assert makes_progress(pid)


def test_a_shell_governs_a_compiler_that_a_build_calls_by_its_path(machine):
    need_programs("make")
    compiler = machine.directory / "test-gcc"
    shutil.copy("/bin/sh", compiler)
    (machine.work / "Makefile").write_text(
        f"all:\n\t@{compiler} -c '{WORK.replace('$', '$$')}' built\n"
    )
    machine.start_daemon(limit=0)
    outside = machine.start(compiler, "-c", "sleep 1000; :")
    terminal = machine.terminal()
    terminal.sendline("governor shell -- make")
    [pid] = until(lambda: machine.in_state("queued"))
    until(lambda: is_frozen(pid))
    assert psutil.Process(pid).parent().name() == "make"
    assert not machine.state(outside)
    terminal.sendcontrol("z")
    terminal.expect("Stopped")
    until(lambda: machine.jobs()[pid]["reason"] == "stopped by its user")
    terminal.sendline("fg; echo status $?")
    terminal.expect("fg; echo status")
    until(lambda: machine.jobs()[pid]["reason"] == "the limit is 0" and is_frozen(pid))
    (machine.work / "end").touch()
    machine.ask("set", limit=ROOMY)
    terminal.expect("1 job run.*status 0")
    assert "Stopped" not in terminal.before


def test_a_plain_users_shell_finds_its_compilers_without_root(plain, users):
    compiler = shutil.copy("/bin/sh", plain.directory / "test-gcc")
    plain.spool = plain.work / "spool"
    env = {"HOME": str(plain.work / "home"), "GOVERNOR_SPOOL": str(plain.spool)}
    script = f"echo open; LOAD=off {compiler} -c '{BURN}' & {compiler} -c '{BURN}' on; :"
    shell = plain.start(
        "governor",
        "shell",
        "-L",
        0,
        "sh",
        "-c",
        script,
        uid=users[0],
        env=env,
        stdout=subprocess.PIPE,
    )
    shell.stdout.readline()
    [job] = until(plain.jobs).values()
    assert job["argv"][-1] == "on"
    until(lambda: is_frozen(job["pid"]))
