import os
import resource
import signal

import psutil
import pytest

from tests.conftest import need, need_programs
from tests.machine import ROOMY, lines, until


def test_the_spool_has_the_five_files_of_1984(plain):
    plain.start_daemon(limit=0)
    job = plain.marker("x")
    assert {"msgsock", "cntrlsock", "list", "lock", "errors"} <= set(os.listdir(plain.spool))
    assert (plain.spool / "lock").read_text() == f"{plain.daemon.pid}\n"
    until(lambda: lines(plain.spool / "list")[::2] == [str(job.pid), "queued"])


def test_a_second_daemon_is_refused_and_disturbs_nothing(plain):
    plain.start_daemon(limit=0)
    job = plain.marker("x")
    assert f"another daemon (pid {plain.daemon.pid})" in plain.refusal("daemon")
    assert plain.in_state("queued") == [job.pid]


@pytest.mark.parametrize("spool", ["/proc/nonesuch", "/etc/passwd"])
def test_a_spool_that_cannot_be_written_is_refused(plain, spool):
    assert "spool" in plain.refusal("daemon", "--spool", spool)


@pytest.mark.parametrize(("given", "taken"), [(0, -15), (5, 5)])
def test_roots_daemon_and_guardian_go_ahead_of_the_load_unless_given_a_nice_value(
    plain, given, taken
):
    may = plain.run("nice", "-n", -1, "true").stderr == ""
    need(may, "needs the right to raise a priority")
    plain.start_daemon(before=lambda: os.setpriority(os.PRIO_PROCESS, 0, given))
    pids = plain.daemon.pid, plain.ask("status")["guardian"]
    assert [os.getpriority(os.PRIO_PROCESS, pid) for pid in pids] == [taken, taken]


def test_with_no_jobs_the_daemon_has_no_timer(plain):
    plain.start_daemon()
    plain.finish(plain.marker("x"))
    numbers = {"aarch64": "22", "x86_64": "232"}  # epoll_pwait and epoll_wait
    call = numbers.get(os.uname().machine) or pytest.skip("system call numbers are not known here")

    def waits_for_ever():
        with open(f"/proc/{plain.daemon.pid}/syscall") as file:
            words = file.read().split()
        return words[0] == call and int(words[4], 16) & 0xFFFFFFFF == 0xFFFFFFFF

    assert until(waits_for_ever)


def test_more_jobs_than_descriptors_are_all_kept(plain):
    plain.wrap("true")
    plain.start_daemon(
        limit=0, before=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (410, 410))
    )
    shell = plain.start("sh", "-c", f"for n in $(seq 40); do {plain.shims}/true & done; wait")
    until(lambda: len(plain.jobs()) == 40)
    psutil.Process(shell.pid).children()[-1].kill()
    until(lambda: len(plain.jobs()) == 39)
    plain.ask("set", limit=ROOMY)
    assert plain.finish(shell) == [0]
    until(plain.is_clean)


def test_a_burst_is_held_to_the_limit_and_goes_first_come_first_served(machine):
    machine.start_daemon(limit=0)
    work = machine.script(
        "busy", 'echo "+$1" >> log; n=0; while [ $n -lt 50000 ]; do n=$((n+1)); done; echo - >> log'
    )
    each = f"governor run {work} $n & until [ -e listed$n ]; do sleep 0.01; done"
    shell = machine.start("sh", "-c", f"for n in 1 2 3 4 5 6; do {each}; done; wait")
    for count in range(1, 7):
        until(lambda: len(machine.jobs()) == count)  # noqa: B023
        (machine.work / f"listed{count}").touch()
    machine.ask("set", limit=1)
    machine.finish(shell)
    assert lines(machine.log) == [word for n in range(1, 7) for word in (f"+{n}", "-")]


def test_ninjas_compilers_are_one_build_and_two_typed_commands_are_two(plain):
    need_programs("ninja")
    (plain.work / "build.ninja").write_text(
        "rule r\n command = governor run touch $out\nbuild a: r\nbuild b: r\n"
    )
    plain.start_daemon(limit=0)
    terminal = plain.terminal()
    terminal.sendline("ninja -j2 &")
    until(lambda: len(plain.jobs()) == 2)
    terminal.sendline("governor run true")
    until(lambda: len(plain.jobs()) == 3)
    builds = {job["argv"][-1]: job["build"] for job in plain.jobs().values()}
    assert builds["a"] == builds["b"] != builds["/usr/bin/true"]


def test_a_reload_applies_a_good_config_and_keeps_the_old_one_for_a_bad(plain):
    plain.start_daemon("-M", 5, limit=None, config="limit = 0\nmax_time = 1000")
    assert plain.ask("status")["max_time"] == 5, "flags win"
    plain.config.write_text("limt = 3")
    assert "`limt`: unknown key; did you mean `limit`?" in plain.refusal("ctl", "reload")
    plain.daemon.send_signal(signal.SIGHUP)
    until(lambda: "the old settings stay" in plain.errors())
    assert plain.ask("status")["limit"] == 0
    plain.config.write_text("limit = 3\npolicy = 'classic'")
    plain.daemon.send_signal(signal.SIGHUP)
    until(lambda: plain.ask("status")["limit"] == 3)
    assert plain.ask("status")["policy"] == "classic"


def test_rules_exempt_renice_hurry_and_ration(plain):
    plain.start_daemon(
        "-T",
        0.05,
        limit=0,
        config=f"""
        [[rule]]
        program = "ec*"
        exempt = true
        [[rule]]
        program = "nice"
        user = {os.getuid()}
        nice = 19
        max_time = "0.1s"
        [[rule]]
        program = "sh"
        at_once = 2
        """,
    )
    assert plain.governor("run", "echo", "free").stdout == "free\n"
    assert plain.governor("run", "nice").stdout == "19\n"
    plain.ask("set", limit=ROOMY)
    first, second, third = (plain.submit("exec sleep 1000") for _ in range(3))
    until(lambda: plain.in_state("running") == [first.pid, second.pid])
    assert plain.jobs()[third.pid]["reason"] == "a rule allows 2 such jobs at once"
    first.kill()
    until(lambda: plain.state(third) == "running")


def test_a_dry_run_logs_what_it_would_do_and_holds_nothing_back(plain):
    plain.start_daemon("--dry-run", limit=0)
    job = plain.submit("nice > log; exec sleep 1000")
    assert until(lambda: lines(plain.log)) == [str(os.nice(0))]
    assert f"would queue job {job.pid} (sh): the limit is 0" in plain.errors()
    assert "dry run" in plain.refusal("ctl", "freeze", job.pid)
    assert plain.is_clean()


def test_the_daemon_runs_in_a_directory_whose_name_is_not_utf_8(plain):
    (odd := plain.work / "caf\udce9").mkdir()
    plain.start_daemon(cwd=odd)
    assert plain.finish(plain.marker("x")) == [0] and plain.daemon.poll() is None
