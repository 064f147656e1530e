"""Submitting, and finding the results."""

import math
import os
import resource
import signal
import stat
import subprocess

import pytest

from governor.batch import job_file
from tests.batch.conftest import GATE, Queue
from tests.conftest import need_programs, need_root
from tests.machine import ROOMY, is_alive, is_frozen, lines, until


def test_a_job_runs_with_no_set_up_and_its_result_outlasts_runner_and_daemon(plain, queue):
    script = f"{GATE}; echo out; echo err >&2; exit 3"
    assert queue("submit", "--name", "trial", "sh", "-c", script) == "b1\n"
    daemon, runner = queue.json("ctl", "status")["pid"], queue.runner()
    queue.open_gate()
    assert "exit status 3" in queue.refusal("wait", "b1", status=3)
    until(lambda: not (is_alive(daemon) or is_alive(runner)), "both to end")
    assert queue("log", "b1") == "out\nerr\n"
    [job] = queue.ended().values()
    assert job.items() >= {"id": "b1", "name": "trial", "outcome": "failed"}.items()
    assert (job["exit_status"], job["signal"], job["folder"]) == (3, None, str(plain.work))
    assert "[trial] sh -c" in queue("history", "--failed")
    assert queue("queue").startswith("no jobs\ntrial: 1 of 1 failed")


def test_a_job_has_the_context_of_its_own_submission_and_no_shell(plain, queue):
    plain.start_daemon()
    queue.submit(GATE, env={"FIRST": "only"})
    (plain.work / "there").mkdir()

    def restrict():
        os.umask(0o027)
        resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))

    place = {"cwd": plain.work / "there", "env": {"ODD": "a\nb\udcff", "LANG": None}}
    commands = [
        ["env", "-0"],
        ["sh", "-c", "pwd; umask; ulimit -n; ls /proc/$$/fd; cat"],
        # posix_spawn leaves glibc's own two signals ignored, as it does under make.
        ["sed", "-En", r"s/^(Sig[BI]..:).*(.{7})$/\1\2/p", "/proc/self/status"],
        ["printf", "[%s]", "$HOME; *", "", "--name", b"\xff\x1b"],
    ]
    for command in commands:
        id_ = queue("submit", *command, before=restrict, **place).strip()
        queue("wait", id_)
        told = place | {"env": place["env"] | {"GOVERNOR_JOB": id_}}
        direct = plain.run(*command, before=restrict, **told).stdout
        assert sorted(queue("log", id_).split("\0")) == sorted(direct.split("\0"))
    assert "\x1b" not in queue("history")


def test_jobs_start_in_order_and_within_the_limit(plain, queue):
    plain.start_daemon(limit=0, config="[[rule]]\nat_once = 1")
    ids = queue.submit_lines(*(f"echo {n} >> log; echo {n} >> log" for n in range(12)))
    assert ids == [f"b{n}" for n in range(1, 13)] == list(queue.listed())
    queue.pid("b1", "queued")
    assert lines(plain.log) == []
    plain.ask("set", limit=ROOMY)
    queue("wait")
    assert lines(plain.log) == [str(n) for n in range(12) for _ in range(2)]


def test_a_long_queue_is_rows_and_not_processes_and_is_not_all_printed(plain, queue):
    plain.start_daemon(limit=0)
    queue.submit_lines(*["true"] * 2000)
    queue.pid("b4", "queued")
    assert len(plain.jobs()) == 4
    table = queue("queue").splitlines()
    assert len(table) < 30 and table[-1].endswith("2000 waiting; --all lists 1976 more")
    assert len(queue.listed()) == 2000 < len(queue("queue", "--all").splitlines())
    assert queue.json("rm", "--all") == {"jobs": 2000}
    assert not plain.jobs()


def test_stated_needs_reach_the_daemon(plain, queue):
    plain.start_daemon(limit=4)
    queue.submit("while :; do :; done", "--cpus", 3)
    until(lambda: queue.listed()["b1"]["load"] == 3)
    queue.submit("true", "--cpus", 2)
    until(lambda: "needs 2 CPUs" in queue.listed()["b2"]["reason"])


def test_the_longest_wait_does_not_start_batch_jobs_above_the_limit(plain, queue):
    plain.start_daemon("-M", "0.1", "-T", "0.05", limit=0)
    queue.submit("true")
    queue.pid("b1", "queued")
    plain.governor("run", "true")  # it came later, and has waited the longest time
    assert queue.listed()["b1"]["state"] == "queued"


def test_results_have_the_signal_and_the_peak_memory(plain, queue):
    plain.start_daemon()
    queue.submit("kill -SEGV $$")
    queue("submit", "python", "-c", "x = b'x' * 2**27")
    queue("submit", "true")
    assert "SIGSEGV" in queue.refusal("wait", "b1", status=128 + signal.SIGSEGV)
    queue("wait", "b2", "b3")
    queue("wait", status=1)
    jobs = queue.ended()
    assert len(jobs) == 3
    assert (jobs["b1"]["exit_status"], jobs["b1"]["signal"]) == (None, signal.SIGSEGV)
    assert jobs["b2"]["peak_memory"] > 2**27 > jobs["b3"]["peak_memory"]


def test_a_job_that_signals_its_process_group_ends_only_itself(plain, queue):
    plain.start_daemon()
    queue.submit_lines(GATE, "kill 0")
    queue("wait", "b2", status=128 + signal.SIGTERM)
    queue.open_gate()
    queue("wait", "b1")


def test_log_follows_a_job_from_before_its_start_to_its_end(plain, queue):
    plain.start_daemon(limit=0)
    queue.submit(rf"printf 'one\r\n'; {GATE}; printf '\377\0'")
    assert "has not started" in plain.governor("log", "b1").stderr
    follower = plain.start("governor", "log", "b1", "--follow", stdout=subprocess.PIPE)
    plain.ask("set", limit=ROOMY)
    assert follower.stdout.readline() == b"one\r\n"
    queue.open_gate()
    assert follower.stdout.read() == b"\xff\0"
    assert plain.finish(follower) == [0]
    shown = plain.terminal(f"{plain.prefix}/bin/governor", "log", "b1").read()
    assert shown.split() == ["one", r"\xff\x00"]


def test_a_dry_run_holds_nothing_back_so_the_runner_does(plain, queue):
    plain.start_daemon("--dry-run")
    cpus = math.ceil(plain.ask("status")["cpus"])
    ids = queue.submit_lines(
        *[f": > on.$$; {GATE}; echo on.* | wc -w >> log; rm on.$$"] * (cpus + 3)
    )
    queue.pid(ids[cpus - 1], "running")
    until(lambda: len(list(plain.work.glob("on.*"))) == cpus)
    assert queue.listed()[ids[cpus]]["pid"] is None
    queue.open_gate()
    queue("wait")
    assert max(map(int, lines(plain.log))) == cpus


def test_wait_shows_a_progress_bar_on_a_terminal(plain, queue):
    plain.start_daemon()
    queue.submit_lines("true", GATE)
    terminal = plain.terminal(f"{plain.prefix}/bin/governor", "wait")
    terminal.expect("1/2.*1 done, 0 failed, 1 running, 0 waiting")
    queue.open_gate()
    assert "2/2" in terminal.read()
    assert terminal.wait() == 0


def test_a_failure_skips_what_comes_after_it_and_a_retry_brings_that_back(plain, queue):
    plain.start_daemon()
    queue.submit(f"{GATE}; echo run; test -e fixed")
    queue.submit("echo second >> log", "--after", "b1")
    queue.submit("echo third >> log", "--after", "b1", "--after", "b2")
    assert queue.listed()["b3"]["reason"] == "it comes after b1, b2"
    queue.open_gate()
    assert "b1 did not succeed" in queue.refusal("wait", "b3", status=125)
    queue.submit("echo late >> log", "--after", "b3")
    assert queue.outcomes() == {"b1": "failed", "b2": "skipped", "b3": "skipped", "b4": "skipped"}
    assert "retry that job too" in queue.refusal("retry", "b2")

    (plain.work / "fixed").touch()
    assert queue.json("retry", "--failed") == {"jobs": 1}
    queue("wait")
    assert lines(plain.log) == ["second", "third", "late"]
    assert queue("log", "b1") == "run\n"


def test_the_time_limit_ends_the_whole_tree(machine, queue):
    machine.start_daemon()
    stubborn = "(setsid sh -c 'trap \"\" TERM; echo $$ > child; exec sleep 1000' &)"
    queue.submit(f"{stubborn}; sleep 1000", "--time-limit", "2s")
    assert "timed out" in queue.refusal("wait", "b1", status=124)
    assert not is_alive(int(*lines(machine.work / "child")))


def test_the_time_limit_does_not_count_time_waiting_or_frozen(machine, queue):
    machine.start_daemon(limit=0)
    queue.submit(GATE, "--time-limit", 2)
    pid = queue.pid("b1", "queued")
    until(lambda: machine.jobs()[pid]["waited"] > 2.5)
    machine.ask("thaw", pid)
    pid = queue.pid("b1", "running")
    machine.ask("freeze", pid)
    until(lambda: is_frozen(pid) and machine.jobs()[pid]["frozen"] > 2.5)
    queue.open_gate()
    queue("ctl", "thaw", "b1")
    queue("wait", "b1")
    assert queue.ended()["b1"]["frozen"] > 2.5


def test_a_job_whose_directory_or_program_has_gone_fails_with_that_reason(plain, queue):
    plain.start_daemon(limit=0)
    (plain.work / "there").mkdir()
    queue.submit("true", cwd=plain.work / "there")
    program = plain.script("program", "true")
    queue("submit", program)
    queue.pid("b2", "queued")
    (plain.work / "there").rmdir()
    program.unlink()
    plain.ask("set", limit=ROOMY)
    assert "its directory has gone" in queue.refusal("wait", "b1", status=125)
    assert "cannot run" in queue.refusal("wait", "b2", status=127)
    assert "its directory has gone" in queue("history")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("submit", 2, "either"),
        ("submit --file long true", 2, "either"),
        ("submit nonesuch", 127, "not found"),
        ("submit ./long", 126, "not an executable"),
        ("submit --after b7 true", 1, "there is no job b7"),
        ("submit --after 7 true", 2, "not the id of a batch job"),
        ("submit --time-limit soon true", 2, "not a time"),
        ("submit --time-limit 0 true", 2, "too short"),
        ("submit --memory 8 true", 2, "no unit"),
        ("submit --cpus 0 true", 2, "not a number of CPUs"),
        ("submit --array 5-1 true", 2, "has no numbers"),
        ("submit --array 1,,2 true", 2, "numbers or words"),
        ("submit --array 1-999999999999 true", 2, "at most 100,000"),
        ("submit --array 1-2 --file long", 2, "needs a command"),
        ("submit --array a;b sh -c `{}`", 2, "as code"),
        ("submit --at 25:00 true", 2, "not a time to come"),
        ("submit --at-once -1 true", 2, "greater than"),
        ("submit --after-any nonesuch true", 2, "or a name"),
        ("log", 2, "no job was named"),
        ("submit --file nonesuch", 1, "cannot read nonesuch"),
        ("submit --file -", 1, "has no commands"),
        ("submit --file long", 1, "more than 100,000 lines"),
        ("submit --file /dev/zero", 1, "larger than"),
        ("log b1", 1, "there is no job b1"),
        ("wait b1", 1, "there is no job b1"),
        ("retry b1", 1, "there is no job b1"),
        ("retry", 2, "no job was named"),
        ("rm b1", 1, "there is no job b1"),
    ],
)
def test_bad_input_gets_one_line_and_queues_nothing(plain, queue, arguments, status, cause):
    (plain.work / "long").write_text("true\n" * (job_file.MAX_LINES + 1))
    assert cause in queue.refusal(*arguments.split(), status=status)
    assert not queue.directory.posts() and queue.ended() == {}


def test_a_job_is_queued_even_if_its_id_cannot_be_printed(plain, queue):
    assert plain.run("sh", "-c", "governor submit true >&-").stderr == ""
    [line] = plain.run("sh", "-c", "governor submit true >/dev/full", status=1).stderr.splitlines()
    assert "No space left" in line
    queue("wait", "b1", "b2")


def test_a_full_disk_queues_nothing_and_loses_nothing(plain, queue):
    need_root()
    need_programs("unshare", "mount")
    plain.start_daemon()
    script = f"""
        mkdir disk; mount -t tmpfs -o size=1m tmpfs disk; export XDG_STATE_HOME=$PWD/disk
        governor submit sh -c ': > began; {GATE}; : > ended; exit 3'
        until [ -e began ]; do sleep 0.02; done
        cat /dev/zero > disk/filler 2> /dev/null
        governor submit touch refused || echo refused
        : > go; until [ -e ended ]; do sleep 0.02; done
        governor queue > /dev/null && rm disk/filler
        governor wait 2> /dev/null; echo $?
    """
    result = plain.run("unshare", "--mount", "sh", "-c", script)
    assert result.stdout.split() == ["b1", "refused", "3"]
    assert "disk is full" in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (plain.work / "refused").exists()


def test_a_daemon_that_cannot_start_is_reported_and_the_job_is_kept(plain, queue):
    config = plain.directory / "home/.config/governor/config.toml"
    config.parent.mkdir(parents=True)
    config.write_text("limit = 'many'")
    assert "not a load" in plain.governor("submit", "true").stderr
    assert "not a load" in queue.listed()["b1"]["reason"]
    config.unlink()
    queue("wait")


def test_clean_deletes_ended_jobs_and_their_output_but_no_id_is_used_again(plain, queue):
    plain.start_daemon()
    queue.submit_lines("echo x", GATE)
    queue("wait", "b1")
    assert "until it has ended" in queue.refusal("clean", "b2")
    assert queue.json("clean") == {"jobs": 1}
    assert not queue.directory.output(1).exists() and queue.ended() == {}
    queue("rm", "b2")
    queue("clean")
    assert queue.submit("true") == "b3"


def test_a_job_that_cannot_be_started_fails_and_says_why(plain, queue):
    queue.submit("true")
    queue.directory.output(2).mkdir()
    queue.submit("true")
    assert "could not be started: Is a directory" in queue.refusal("wait", "b2", status=125)


def test_only_its_owner_can_read_a_job(plain, users):
    plain.start_daemon()
    own, other = Queue(plain, users[0]), Queue(plain, users[1])
    own.submit(f"echo s3cret; {GATE}", before=lambda: os.umask(0))
    pid = own.pid("b1", "running")
    assert other.listed()[f"{users[0]}/b1"].items() >= {"pid": pid, "argv": ["sh"]}.items()
    own.open_gate()
    own("wait")
    assert "s3cret" not in str(other.ended())
    for path in (own.directory.path, own.directory.database, own.directory.output(1)):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_removing_the_job_that_started_the_runner_leaves_batch_jobs_alone(machine):
    queue = Queue(machine)
    machine.start_daemon()
    starter = machine.start("governor", "run", "governor", "submit", "--follow", "sh", "-c", GATE)
    queue.pid("b1", "running")
    unrelated = queue.submit(GATE)
    queue.pid(unrelated, "running")
    machine.ask("rm", starter.pid)
    queue.open_gate()
    queue("wait", unrelated)
