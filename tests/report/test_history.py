import os
import re
import shutil
import signal
import time

import pytest

from governor.core.job import Event, Job
from governor.report import history
from tests.machine import ROOMY, makes_progress, until


def test_history_tells_how_each_job_spent_its_time_and_how_it_ended(machine):
    machine.start_daemon(limit=0)
    killed, removed = machine.marker("killed"), machine.marker("removed")
    machine.kill(killed)
    machine.ask("rm", removed)
    machine.governor("run", "--timeout", 0, "true", status=125)
    until(lambda: not machine.jobs())
    hog = machine.submit('exec python -c "$0"', "x = b'x' * 2**26\nwhile True: pass")
    machine.ask("thaw", hog)
    until(
        lambda: (
            machine.jobs()[hog.pid]["peak_memory"] > 2**26 and machine.jobs()[hog.pid]["cpu"] > 0.1
        )
    )
    machine.ask("freeze", hog)
    machine.ask("thaw", hog)
    makes_progress(hog.pid)
    machine.kill(hog)

    report = machine.json("history")
    outcomes = [job["outcome"] for job in report["jobs"]]
    assert outcomes == ["killed while queued", "removed", "gave up while waiting", "failed"]
    last = report["jobs"][-1]
    assert (last["exit_status"], last["signal"]) == (None, signal.SIGKILL)
    assert min(last["waited"], last["ran"], last["frozen"]) > 0
    assert last["cpu"] > 0.1 and last["peak_memory"] > 2**26
    assert [total["jobs"] for total in report["users"]] == [4]
    assert {total["program"]: total["jobs"] for total in report["programs"]} == {"sh": 3, "true": 1}
    assert "killed while queued" in machine.governor("history").stdout


@pytest.mark.parametrize("is_rebooted", [False, True])
def test_history_outlives_the_daemon_and_the_spool(plain, is_rebooted):
    for count in (1, 2):
        plain.start_daemon()
        plain.governor("run", "true")
        until(lambda: not plain.jobs())
        plain.ask("stop")
        if is_rebooted:
            shutil.rmtree(plain.spool)
        assert len(plain.json("history")["jobs"]) == count


def test_history_has_the_exit_status_of_a_job_that_is_not_the_daemons_child(plain):
    plain.start_daemon()
    for script in ("exit 0", "exit 3", "kill -SEGV $$"):
        plain.start("governor", "run", "sh", "-c", script)  # not collected, so a zombie shows it
        until(lambda script=script: script in str(plain.ask("history")))
    ends = [(j["outcome"], j["exit_status"], j["signal"]) for j in plain.json("history")["jobs"]]
    assert ends == [("finished", 0, None), ("failed", 3, None), ("failed", None, signal.SIGSEGV)]
    assert "SIGSEGV" in plain.governor("history").stdout
    assert len(plain.json("history", "--failed")["jobs"]) == 2
    assert [job["signal"] for job in plain.json("history", "--limit", 1)["jobs"]] == [11]
    assert plain.json("history", "--user", 61001)["jobs"] == []


def test_the_status_of_a_collected_job_is_given_only_where_the_kernel_keeps_it(plain):
    plain.start_daemon()
    job = plain.submit("until [ -e go ]; do sleep 0.02; done; exit 3")
    plain.daemon.send_signal(signal.SIGSTOP)
    (plain.work / "go").touch()
    plain.finish(job)
    plain.daemon.send_signal(signal.SIGCONT)
    [entry] = until(lambda: plain.ask("history"))
    kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    expected = ("failed", 3) if kernel >= (6, 15) else ("ended", None)
    assert (entry["outcome"], entry["exit_status"]) == expected


@pytest.mark.parametrize(
    ("status", "expected"), [(0, "finished"), (-9, "out of memory"), (None, "out of memory")]
)
def test_a_job_that_succeeded_was_not_the_oom_killers_victim(status, expected):
    job = Job(pid=1, start=1, uid=0, argv=["cc"], build=1, seniority=(1, 1), since=0.0)
    job.apply(Event.ADMIT, 0.0)
    job.oom_killed, job.exit_status = True, status
    assert history.outcome(job) == expected


def test_history_hides_others_arguments(plain, users):
    plain.start_daemon(limit=ROOMY)
    plain.governor("run", "true", "s3cret", uid=users[0])
    until(lambda: plain.ask("history") and (plain.spool / "history").exists())
    assert "s3cret" in plain.governor("history", uid=users[0]).stdout
    assert "s3cret" not in plain.governor("history", "--json", uid=users[1]).stdout
    plain.run("cat", plain.spool / "history", uid=users[1], status=1)


def test_history_is_bounded(plain):
    small = "from governor import __main__; from governor.report import history;"
    small += "history.MAX_ENTRIES = 2; __main__.main()"
    plain.start_daemon(command=("python", "-c", small))
    for number in range(7):
        plain.governor("run", "true", number, "x" * 10_000)
    until(lambda: not plain.jobs())
    assert [job["argv"][1] for job in plain.ask("history")] == ["5", "6"]
    plain.ask("stop")
    assert (plain.spool / "history").stat().st_size < 4 * (history.MAX_ARGUMENTS + 400)


@pytest.mark.parametrize(
    ("status", "frozen_for", "expected"),
    [
        (0, 9, "finished"),
        (1, 0, "failed"),
        (None, 0, "ended"),
        (-9, 0, "killed while frozen"),
        (143, 0, "killed while frozen"),
        (1, 9, "killed while frozen"),
        (None, 9, "killed while frozen"),
    ],
)
def test_a_job_that_ends_by_itself_as_it_is_frozen_was_not_killed(status, frozen_for, expected):
    job = Job(pid=1, start=1, uid=0, argv=["cc"], build=1, seniority=(1, 1), since=0.0)
    job.apply(Event.ADMIT, 0.0)
    job.apply(Event.PREEMPT, time.monotonic() - frozen_for)
    job.exit_status = status
    assert history.outcome(job) == expected


def test_many_compiles_do_not_push_out_a_job_that_ran_out_of_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(history, "MAX_ENTRIES", 2)
    kept = history.History(tmp_path)
    for pid in range(1, 9):
        job = Job(pid=pid, start=1, uid=0, argv=["cc"], build=1, seniority=(1, 1), since=0.0)
        job.ended_as = "out of memory" if pid == 2 else ""
        kept.add(job)
        kept.flush()
    for each in (kept, history.History(tmp_path)):
        assert [entry["pid"] for entry in each.of([])] == [2, 7, 8]


def test_the_outcome_and_the_command_fit_in_80_columns(plain):
    plain.start_daemon()
    plain.governor("run", "sh", "-c", "exit 3", status=3)
    [job] = until(lambda: plain.ask("history"))
    terminal = plain.terminal("sh", "-c", "stty columns 80; governor history")
    terminal.expect(rf"{job['outcome']} .*sh -c 'exit 3'")
