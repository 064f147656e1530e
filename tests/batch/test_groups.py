"""Sweeps: names, `--at-once`, arrays, retries, and finding what failed."""

import io
import re
import signal
import subprocess
import time
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from governor.batch import logs
from governor.cli import moments
from tests.batch.conftest import GATE
from tests.batch.test_crashes import kill_all, runner_and_all_below
from tests.machine import ROOMY, is_alive, lines, until


def states(queue):
    return {id_: job["state"] for id_, job in queue.listed().items()}


def running(queue):
    return [id_ for id_, state in states(queue).items() if state == "running"]


def test_every_command_takes_a_name(plain, queue):
    plain.start_daemon(limit=0)
    queue.submit("echo {} >> log; test {} != 2 -o -e fixed", "--name", "a b", "--array", "1-3")
    queue.submit("echo after >> log", "--after", "a b")
    queue.submit("true", "--name", "b1", "--array", "1-2")
    queue.submit("true", "--name", "other", "--array", "1-2")
    assert queue.json("ctl", "freeze", "a b") == {"jobs": 3}
    assert queue.json("ctl", "move", "other", 1) == {"jobs": 2}
    assert queue("rm", "other") == "removed 2 jobs: b7-b8\n"
    plain.ask("set", limit=ROOMY)
    queue("wait", "b5", "b6")
    assert queue.json("ctl", "thaw", "b1") == {"jobs": 1}  # the id wins over the name
    queue("wait", "b1")
    assert queue.json("ctl", "thaw", "a b") == {"jobs": 2}
    assert "b2 failed" in queue.refusal("wait", "a b")
    assert sorted(job["id"] for job in queue.json("history", "a b")["jobs"]) == ["b1", "b2", "b3"]
    (plain.work / "fixed").touch()
    assert queue("retry", "--failed", "a b") == "queued 1 job: b2\n"
    queue("wait", "a b", "b4")
    assert lines(plain.log)[3:] == ["2", "after"]
    assert "another job comes after" in queue.refusal("clean", "a b")
    assert queue("clean", "other") == "deleted 2 jobs: b7-b8\n"


def test_a_name_may_be_a_number(plain, queue):
    plain.start_daemon(limit=0)
    queue.submit("true", "--name", 2**22 + 1, "--array", "1-2")  # above every pid
    assert queue("rm", 2**22 + 1) == "removed 2 jobs: b1-b2\n"


def test_a_group_is_one_row_and_its_failures_are_shown_afterwards(plain, queue):
    plain.start_daemon()
    script = f"test {{}} -lt 4 || {GATE}; seq {{}}; test $(({{}} % 10)) != 2"
    queue.submit(script, "--name", "sweep", "--array", "1-30", "--at-once", 2)
    until(lambda: set(running(queue)) == {"b4", "b5"})
    _, row, _ = until(
        lambda: (rows := queue("queue").splitlines()) and "2 running" in rows[1] and rows
    )
    assert re.match(r"sweep .* 2 done, 1 failed, 2 running, 25 waiting; about \S+ left", row)
    assert len(queue("queue", "--all").splitlines()) == 1 + 27 + 1
    queue("ctl", "freeze", "sweep")
    assert "25 waiting; held by" in queue("queue")
    queue("ctl", "thaw", "sweep")
    queue.open_gate()
    queue("wait", status=1)
    assert "sweep: 3 of 30 failed" in queue("queue")
    shown = queue("log", "--failed", "--tail", 2, "sweep")
    assert re.sub(r": sh -c .*", "", shown).splitlines() == [
        line
        for n in (2, 12, 22)
        for line in (f"==> b{n} failed with exit status 1", str(n - 1), str(n))
    ]


def test_at_once_holds_for_each_name_can_be_changed_and_survives_a_reboot(plain, queue):
    queue("ctl", "set", "--at-once", 1)
    plain.start_daemon()
    queue.submit(GATE, "--name", "downloads", "--at-once", 2, "--array", "1-9")
    queue.submit(GATE, "--array", "1-2")
    queue("wait", queue.submit("true", "--name", "free"))
    until(lambda: set(running(queue)) == {"b1", "b2", "b10"})
    assert queue.listed()["b3"]["reason"] == "--at-once allows 2 such jobs"
    queue("ctl", "set", "--name", "downloads", "--at-once", 3)
    until(lambda: set(running(queue)) == {"b1", "b2", "b3", "b10"})
    until(lambda: all(queue.listed()[id_]["pid"] for id_ in running(queue)))

    queue("ctl", "set", "--name", "downloads", "--at-once", 1)
    kill_all(runner_and_all_below(queue))
    queue("wait", queue.submit("true", "--name", "free"))
    until(lambda: set(running(queue)) == {"b4", "b11"})
    names = [job["name"] for job in queue.listed().values() if job["pid"]]
    assert sorted(names, key=str) == [None, "downloads"]


def test_an_arrays_values_stay_text(plain, queue):
    script = 'printf "[%s]" "$0" "$GOVERNOR_INDEX"'
    ids = queue("submit", "--array", "08-10,$(id) *", "sh", "-c", script, "x{}").split()
    queue("wait")
    values = ("08", "09", "10", "$(id) *")
    assert [queue("log", id_) for id_ in ids] == [f"[x{each}][{each}]" for each in values]


def test_after_any_runs_however_the_other_ends(plain, queue):
    queue.submit(f"{GATE}; false", "--name", "work")
    queue.submit("echo never >> log", "--after", "work")
    queue.submit("echo mail >> log", "--after-any", "work", "--after-any", "b2")
    assert queue.listed()["b3"]["reason"] == "it comes after b1, b2"
    queue.open_gate()
    queue("wait", "b3")
    assert lines(plain.log) == ["mail"]


def test_retries_keep_each_tries_output_and_skip_nothing_until_the_last(plain, queue):
    queue.submit("echo x >> log; printf try; test $(wc -l < log) = 3", "--retries", 5)
    queue("wait", queue.submit("true", "--after", "b1"))
    remark = "try\ngovernor: try {} of 6 failed with exit status 1\n"
    assert queue("log", "b1") == remark.format(1) + remark.format(2) + "try"
    queue("wait", queue.submit("echo y >> log; exit 3", "--retries", 1), status=3)
    assert lines(plain.log) == [*"xxxyy"]


def test_retry_changes_the_options_of_only_the_jobs_that_it_queues(plain, queue):
    plain.start_daemon()
    queue.submit(f"test {{}} = 2 -o -e again && {GATE}", "--array", "1-2", "--name", "sweep")
    queue("wait", "b1", status=1)
    (plain.work / "again").touch()
    queue("retry", "--failed", "sweep", "--time-limit", "0.5")
    queue("wait", "b1", status=124)
    until(lambda: states(queue) == {"b2": "running"})


def test_a_bare_retry_asks_on_a_terminal_if_the_failures_have_several_origins(plain, queue):
    plain.start_daemon()
    queue.submit("false", "--name", "old")
    queue.submit("false", "--name", "new")
    queue("wait", status=1)
    plain.ask("set", limit=0)
    for answer, queued in (("", []), ("y", ["b1", "b2"])):
        terminal = plain.terminal(f"{plain.prefix}/bin/governor", "retry", "--failed")
        terminal.expect(r"(?s)1 job named old in .*Run all 2 again\?")
        terminal.sendline(answer)
        assert ("b1-b2" in terminal.read()) == bool(queued)
        assert list(queue.listed()) == queued


def test_a_job_does_not_start_before_its_time_and_others_pass_it(plain, queue):
    queue.submit("true", "--at", "+1d")
    began = time.time()
    queue("wait", queue.submit("date +%s.%N", "--at", "+2s"))
    assert float(queue("log", "b2")) >= began + 2
    assert queue.listed()["b1"]["reason"].startswith("not before")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("22:00", "2030-01-31 22:00"),
        ("6:30", "2030-02-01 06:30"),
        ("+1h30m", "2030-01-31 13:30"),
        ("2030-03-01 08:00", "2030-03-01 08:00"),
    ],
)
def test_a_start_time_is_the_next_such_time(given, meant):
    now = datetime(2030, 1, 31, 12)
    assert moments.read(given, now) == datetime.fromisoformat(meant).timestamp()


def test_follow_shows_the_output_and_exits_as_the_job_does_and_ctrl_c_removes_it(plain, queue):
    assert queue("submit", "--follow", "sh", "-c", "echo out; exit 3", status=3) == "out\n"
    command = ("governor", "submit", "--follow", "sh", "-c", "echo $$; exec sleep 1000")
    follower = plain.start(*command, stdout=subprocess.PIPE)
    pid = int(follower.stdout.readline())
    follower.send_signal(signal.SIGINT)
    assert plain.finish(follower) == [130]
    assert not is_alive(pid) and queue.outcomes()["b2"] == "removed"


@given(st.text("a\n", max_size=12), st.integers(0, 5), st.integers(1, 5))
def test_the_tail_is_the_last_lines(content, count, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "CHUNK", chunk)
        start = logs._start_of_tail(io.BytesIO(content.encode()), count)
    assert content[start:] == "".join(content.splitlines(True)[-count:] if count else [])


def test_at_once_lets_that_many_sleeping_jobs_start_together(plain, queue):
    plain.start_daemon(limit=1)
    queue("submit", "--at-once", 8, "--array", "1-9", "sleep", 1000)
    until(lambda: len(running(queue)) == 8)
