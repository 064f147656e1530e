"""Nothing is lost, and nothing runs twice."""

import itertools
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from governor.batch.run.clock import Clock
from tests import installation
from tests.batch.conftest import GATE
from tests.conftest import need_programs, need_root
from tests.machine import ROOMY, is_alive, kill_together, lines, until

CRASHING_RUNNER = (Path(__file__).parent / "crashing_runner.py").read_text()
CRASHING_DAEMON = (Path(__file__).parent.parent / "crashing_daemon.py").read_text()


def kill_all(pids, number=signal.SIGKILL):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    until(lambda: not any(map(is_alive, pids)), "the processes to end")


def runner_and_all_below(queue):
    runner = psutil.Process(queue.runner())
    return [process.pid for process in (runner, *runner.children(recursive=True))]


def submit_pair(queue, step, before=""):
    """Queue a job that succeeds and one that fails."""
    return queue.submit_lines(
        f"{before}echo {step}a >> log", f"{before}echo {step}b >> log; exit 3"
    )


def assert_ran_once(machine, queue, step, ids):
    queue("wait", *ids, status=1)
    ended = queue.ended()
    assert [ended[id_]["exit_status"] for id_ in ids] == [0, 3]
    ran = [word for word in lines(machine.log) if word[:-1] == str(step)]
    assert sorted(ran) == [f"{step}a", f"{step}b"]


def test_the_runner_may_be_killed_at_any_step(plain, queue):
    plain.start_daemon()
    for step in itertools.count(1):
        lock = queue.take_post()
        ids = submit_pair(queue, step)
        runner = plain.start("python", "-c", CRASHING_RUNNER, step, stdin=lock)
        os.close(lock)
        [status] = plain.finish(runner)
        assert_ran_once(plain, queue, step, ids)
        if status == 0:
            break
        assert status == -signal.SIGKILL
        kill_all(queue.runners())
    assert step > 15
    assert len(lines(plain.log)) == 2 * step and not any(queue.directory.attempts.iterdir())


def test_the_daemon_may_be_killed_at_any_step(machine, queue):
    machine.start_daemon(limit=0)
    for step in itertools.count(1):
        ids = submit_pair(queue, step, before="sleep 0.2; ")  # so that the daemon gets them
        queue.pid(ids[1], "queued")
        machine.kill_daemon()
        crashing = machine.start_daemon(command=("python", "-c", CRASHING_DAEMON, step))

        def is_over(crashing=crashing):
            return crashing.poll() or not (
                any(queue.directory.attempts.iterdir()) or machine.leftovers()
            )

        until(is_over)
        survived = crashing.poll() is None
        machine.kill_daemon()
        machine.start_daemon()
        assert_ran_once(machine, queue, step, ids)
        if survived:
            break
        machine.ask("set", limit=0)
    assert step > 4


def test_a_job_and_its_status_outlive_the_runner_and_the_queue_goes_on_by_itself(plain, queue):
    plain.start_daemon(config="[[rule]]\nat_once = 1")
    queue.submit_lines(f"{GATE}; exit 3", *(f"echo {n} >> log" for n in range(8)))
    queue.pid("b1", "running")
    kill_all([queue.runner()])
    queue.open_gate()
    until(lambda: lines(plain.log) == [str(n) for n in range(8)])
    queue("wait", "b1", status=3)


def test_a_time_limit_spares_a_runner_that_the_jobs_supervisor_has_started(plain, queue):
    plain.start_daemon()
    queue.submit("sleep 1000", "--time-limit", 6)
    queue.pid("b1", "running")
    kill_all([queue.runner()])
    queue.runner()
    queue.submit(GATE)
    queue("wait", "b1", status=124)
    queue.open_gate()
    queue("wait", "b2")


def test_a_daemon_that_the_runner_started_is_replaced_if_it_dies(plain, queue):
    queue.submit(GATE)
    queue.submit("true", "--after", "b1")
    queue.pid("b1", "running")
    kill_all([plain.ask("status")["pid"]])
    queue.open_gate()
    until(lambda: queue.outcomes() == {"b1": "finished", "b2": "finished"})


def test_nothing_starts_while_no_daemon_answers(plain, queue):
    plain.start_daemon(limit=0)
    queue.submit("echo ran >> log")
    queue.pid("b1", "queued")
    plain.ask("stop")
    until(lambda: "no daemon answers" in queue.listed()["b1"]["reason"])
    assert lines(plain.log) == []
    plain.start_daemon()
    until(lambda: lines(plain.log) == ["ran"])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["power cut", "shutdown"])
def test_after_a_reboot_waiting_jobs_run_and_a_running_one_is_interrupted(plain, queue, number):
    plain.start_daemon(config="[[rule]]\nat_once = 1")
    queue.submit_lines(f"echo first >> log; {GATE}", "echo second >> log")
    queue.submit("echo third >> log", "--after", "b1")
    queue.pid("b2", "queued")
    until(lambda: lines(plain.log))
    processes = runner_and_all_below(queue)
    kill_together(plain.daemon_and_helpers())
    plain.governor("ctl", "thaw", "--all")
    kill_all(processes, number)
    shutil.rmtree(plain.spool)
    queue.open_gate()

    queue("history")  # any command resumes the queue
    until(lambda: lines(plain.log) == ["first", "second"])
    queue("wait", status=1)
    assert queue.outcomes() == {"b1": "interrupted", "b2": "finished", "b3": "skipped"}
    queue("retry", "--failed")
    queue("wait")
    assert lines(plain.log) == ["first", "second", "first", "third"]


def test_the_boot_unit_resumes_the_queue_and_waits_for_the_installed_daemon(plain, queue):
    lock = queue.take_post()
    plain.start_daemon()
    queue.submit("echo ran >> log")
    plain.ask("stop")
    os.close(lock)
    plain.run("python", "-I", "-m", "governor", "runner")
    until(lambda: "no daemon answers" in queue.directory.obstacle())
    plain.start_daemon()
    until(lambda: lines(plain.log) == ["ran"])


def test_a_job_whose_supervisor_is_killed_cannot_be_retried_while_it_runs(plain, queue):
    plain.start_daemon()
    queue.submit_lines(*[f"echo ran >> log; {GATE}"] * 2)
    until(lambda: len(lines(plain.log)) == 2)
    pids = [queue.pid(id_, "running") for id_ in ("b1", "b2")]
    kill_all([psutil.Process(pid).ppid() for pid in pids])
    assert "has not ended" in queue.refusal("retry", "b1")
    queue("rm", "b2")
    queue.open_gate()
    queue("wait", "b1", status=125)
    assert queue.outcomes() == {"b1": "interrupted", "b2": "removed"}
    assert lines(plain.log) == ["ran", "ran"]


@pytest.mark.parametrize("is_rule", [False, True], ids=["option", "rule"])
def test_a_time_limit_holds_when_the_supervisor_is_killed(plain, queue, is_rule):
    plain.start_daemon(config='[[rule]]\ntime_limit = "4s"' * is_rule)
    script = "(sleep 1000 & echo $! >> log); setsid sleep 1000 & echo $! >> log; echo begun; wait"
    queue.submit(script, *([] if is_rule else ["--time-limit", 4]))
    until(lambda: len(lines(plain.log)) == 2)
    kill_all([psutil.Process(int(lines(plain.log)[1])).parent().ppid()])
    queue("wait", "b1", status=124)
    assert queue.outcomes() == {"b1": "timed out"} and queue("log", "b1") == "begun\n"
    assert not any(is_alive(int(pid)) for pid in lines(plain.log))


def test_a_stand_in_counts_the_time_that_the_job_has_had(plain, queue):
    plain.start_daemon()
    queue.submit("sleep 1000")
    pid = queue.pid("b1", "running")
    until(lambda: queue.listed()["b1"]["ran"] > 1)
    clock = Clock(pid, [plain.spool], limit=1)
    clock.catch_up()
    assert clock.is_up()


def test_the_queue_survives_an_upgrade(plain, queue):
    plain.start_daemon()
    queue.submit(f"{GATE}; exit 3")
    queue.pid("b1", "running")
    plain.ask("set", limit=0)
    queue.submit_lines(*(f"echo {n} >> log" for n in range(6)))
    installation.install_package(plain.prefix)
    plain.kill_daemon(signal.SIGTERM)
    plain.start_daemon(limit=ROOMY)
    queue.open_gate()
    queue("wait", status=1)
    assert sorted(lines(plain.log)) == list("012345") and queue.ended()["b1"]["exit_status"] == 3


def test_submissions_at_the_same_moment_get_an_id_and_a_run_each(plain, queue):
    script = 'for n in 1 2 3 4 5 6; do governor submit sh -c "echo $n >> log" & done; wait'
    assert sorted(plain.run("sh", "-c", script).stdout.split()) == [f"b{n}" for n in "123456"]
    queue("wait")
    assert sorted(lines(plain.log)) == list("123456")


def test_the_queue_and_the_history_outlast_a_change_of_the_host_name(plain, queue):
    need_root()
    need_programs("unshare", "hostname")
    script = f"""
        set -e; hostname before
        governor shell -- governor run true earlier 2> /dev/null
        governor submit sh -c '{GATE}; exit 3'
        hostname after
        governor submit true
        : > go; governor wait b1 || echo $?
        governor wait b2; governor ctl stop || true; rm $GOVERNOR_SPOOL/history
        governor history | grep -c earlier
    """
    assert plain.run("unshare", "--uts", "sh", "-c", script).stdout.split() == [
        "b1",
        "b2",
        "3",
        "1",
    ]
