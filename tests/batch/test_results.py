"""A job's outcome and its log are what it really did."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.batch.conftest import GATE
from tests.conftest import need_programs
from tests.machine import SLOWNESS, is_alive, is_stopped, lines, until

LIMIT_S = 3 * SLOWNESS


def supervisor_of(plain, queue, id_):
    until((plain.work / "began").exists)
    return psutil.Process(queue.pid(id_, "running")).parent()


def test_the_lines_of_a_file_are_run_by_bash(plain, queue):
    need_programs("bash")
    plain.start_daemon()
    (plain.work / "activate").write_text("NAME=venv")
    (plain.directory / "home").mkdir(exist_ok=True)
    (plain.directory / "home/.bashrc").write_text("echo bashrc")
    plain.env["SSH_CLIENT"] = "::1 1 22"
    queue.submit_lines(f"sh -c '{GATE}; exit 3' &> out", "source ./activate; echo $NAME")
    queue.open_gate()
    queue("wait", "b1", status=3)
    queue("wait", "b2")
    assert queue("log", "b2") == "venv\n"


def test_rules_and_totals_know_a_line_by_its_program(plain, queue):
    plain.start_daemon(config="[[rule]]\nprogram = 'train'\nat_once = 1")
    plain.script("work/train", GATE)
    queue.submit_lines(*(f"cd . && SEED={n} exec ./train > out" for n in range(2)), "true")
    queue("wait", "b3")
    until(lambda: "a rule allows 1" in queue.listed()["b2"]["reason"])
    assert "sh -c 'cd . && SEED=1 exec ./train > out'" in queue("queue")
    queue.open_gate()
    queue("wait")
    totals = {each["program"]: each["jobs"] for each in queue.json("history")["programs"]}
    assert totals == {"train": 2, "true": 1}


def test_a_job_that_an_admin_removes_while_it_waits_is_not_a_failure(plain, queue):
    plain.start_daemon(limit=0)
    plain.ask("rm", queue.pid(queue.submit("true"), "queued"))
    assert queue.refusal("wait", "b1", status=125).startswith("governor: b1 removed;")


def test_a_line_lends_its_place_to_the_program_that_it_starts(plain, queue):
    plain.start_daemon(config="[[rule]]\nprogram = 'touch'\nat_once = 1")
    plain.wrap("touch")
    queue.submit_lines("touch a; touch b; echo one", "touch c | cat")
    queue("wait")
    assert {"a", "b", "c"} <= {path.name for path in plain.work.iterdir()}


def test_a_job_that_opens_its_own_streams_again_keeps_all_its_output(plain, queue):
    queue.submit("seq 50000; echo x > /dev/stderr; echo y | tee /dev/stdout; echo z")
    queue("wait")
    assert queue("log", "b1").split() == [*map(str, range(1, 50001)), *"xyyz"]


def test_output_is_kept_when_the_supervisor_is_killed(plain, queue):
    queue.submit(f": > began; {GATE}; seq 50000")
    supervisor = supervisor_of(plain, queue, "b1")
    supervisor.kill()
    until(lambda: not is_alive(supervisor.pid))
    queue.open_gate()
    until(lambda: len(lines(queue.directory.output(1))) == 50000)


def test_what_a_job_leaves_behind_does_not_delay_its_end_and_can_still_write(plain, queue):
    queue.submit(f"({GATE}; echo late) & echo early")
    queue("wait")
    assert queue("log", "b1") == "early\n"
    queue.open_gate()
    until(lambda: queue("log", "b1") == "early\nlate\n")


def test_a_pause_of_the_supervisor_does_not_change_the_outcome(plain, queue):
    plain.start_daemon()
    queue.submit(f": > began; {GATE}", "--time-limit", "1h")
    supervisor = supervisor_of(plain, queue, "b1")
    supervisor.suspend()
    until(lambda: is_stopped(supervisor.pid))
    ran = queue.listed()["b1"]["ran"]
    until(lambda: queue.listed()["b1"]["ran"] > ran + 0.5, "its next look to be overdue")
    supervisor.resume()
    queue.open_gate()
    queue("wait", "b1")


@pytest.mark.parametrize(("status", "outcome"), [(0, "finished"), (3, "failed")])
def test_the_exit_status_decides_after_a_stray_signal(plain, queue, status, outcome):
    queue.submit(f": > began; {GATE}; exit {status}")
    supervisor_of(plain, queue, "b1").send_signal(signal.SIGTERM)
    queue.open_gate()
    queue("wait", "b1", status=status)
    assert queue.outcomes() == {"b1": outcome}


def test_only_descriptors_that_are_open_get_closed():
    script = """if True:
        import os
        from governor.linux.children import fork
        del os.closerange
        kept, _ = os.dup2(0, 7), os.dup2(0, 900)
        is_open = lambda name: os.path.exists(f"/dev/fd/{name}")
        report = lambda: print(*filter(is_open, os.listdir("/dev/fd")), flush=True)
        os.waitpid(fork(report, kept), 0)
    """
    with open(os.devnull) as nothing:
        listed = subprocess.check_output([sys.executable, "-c", script], stdin=nothing)
    assert listed.split() == b"0 1 2 7".split()


def test_the_time_limit_does_not_count_the_wait_of_a_job_inside(plain, queue):
    plain.start_daemon(config="[[rule]]\nprogram = 'tail'\nat_once = 1")
    first = plain.start("governor", "run", "tail", "-f", "/dev/null")
    until(lambda: plain.state(first) == "running")
    plain.wrap("tail")
    queue.submit("tail /dev/null; sleep 1000", "--time-limit", LIMIT_S)
    [inner] = until(
        lambda: [pid for pid in plain.in_state("queued") if not plain.jobs()[pid]["batch"]]
    )
    until(lambda: plain.jobs()[inner]["waited"] > LIMIT_S + 1)
    assert queue.listed()["b1"]["state"] == "running"
    plain.kill(first)
    queue("wait", "b1", status=124)
    [ended] = until(lambda: [job for job in plain.ask("history") if job["batch"]])
    assert ended["outcome"] == "timed out"


def test_a_rule_gives_a_time_limit_to_the_jobs_that_state_none(plain, queue):
    plain.start_daemon(config="[[rule]]\nprogram = 'sh'\ntime_limit = '1s'")
    queue.submit(GATE, "--time-limit", "1h")
    queue.submit(GATE)
    assert "its limit was 1.0s" in queue.refusal("wait", "b2", status=124)
    queue.open_gate()
    queue("wait", "b1")


def test_wait_inside_a_job_waits_for_the_others_that_can_end(plain, queue):
    plain.start_daemon()
    queue.submit(f"{GATE}; echo worker >> log")
    queue.submit_lines(*["governor wait; echo waiter >> log"] * 2)
    queue.submit("echo last >> log", "--after", "b2,b3")
    until(lambda: queue.notes().count(b'"waiter",{') == 2)
    queue.open_gate()
    queue("wait")
    assert lines(plain.log) == ["worker", "waiter", "waiter", "last"]
    queue.submit("governor wait b5")
    queue("wait", "b5", status=1)
    assert "b5 cannot end before this command" in queue("log", "b5")


def test_commands_say_what_they_touched_and_what_they_left_out(plain, queue):
    plain.start_daemon()
    queue.submit_lines(*["false"] * 21, "true", "false")
    queue("wait", status=1)
    assert "the last 20 of 22 jobs; -n 22 lists them all" in queue("history", "--failed")
    assert "the last" not in queue("history", "--failed", "-n", 22)
    plain.ask("set", limit=0)
    assert queue("retry", "--failed") == "queued 22 jobs: b1-b21, b23\n"
    job = plain.marker("x")
    assert queue("rm", "b2", "b3", job.pid) == f"removed 3 jobs: b2-b3, {job.pid}\n"
    assert queue("clean") == "deleted 3 jobs: b2-b3, b22\n"
