"""What a script asks of the queue, what a job is told, and changing when it is ended."""

import json
import subprocess

import pytest

from tests.batch.conftest import GATE
from tests.machine import BURN, is_alive, is_frozen, lines, until

THREADS = "echo ${GOVERNOR_CPUS-no}/${OMP_NUM_THREADS-no}/${GOMAXPROCS-no}"


def test_show_gives_the_same_fields_in_every_state(plain, queue):
    plain.start_daemon()
    queue.submit(
        f"echo out; test -e tried && {GATE}; touch tried; exit 3", "--retries", 1, "--array", "7"
    )
    queue.submit("true", "--after", "b1", "--name", "next", "--time-limit", "1m")
    running = until(lambda: (job := queue.json("show", "b1"))["tries"] == 2 and job["pid"] and job)
    waiting = queue.json("show", "next")
    assert queue.json("show", running["pid"])["id"] == "b1"
    assert (running["state"], running["values"]) == ("running", {"value": "7"})
    assert (waiting["state"], waiting["tries"], waiting["time_limit"]) == ("queued", 0, 60)
    assert "it comes after b1" in queue("show", "b2")
    queue.open_gate()
    queue("wait", status=1)
    ended = queue.json("show", "b1")
    assert (ended["state"], ended["outcome"], ended["exit_status"]) == ("ended", "failed", 3)
    assert running.keys() == waiting.keys() == ended.keys()
    with open(ended["log"]) as log:
        assert log.read() == queue("log", "b1")
    assert ended["log"] in queue("show", "b1")
    for unknown in ("b9", "9", "nothing"):
        assert unknown in queue.refusal("show", unknown, status=None)


def test_queue_and_show_take_any_job(plain, queue):
    plain.start_daemon(limit=0)
    other = plain.submit("true")
    queue.submit("true", "--name", "sweep", "--array", "1-60")
    queue.submit("true")
    queue("rm", "b2")

    def ids(*words):
        return [job["id"] for job in queue.json("queue", *words)]

    assert ids("sweep") == ["b1", *(f"b{n}" for n in range(3, 61))]
    assert ids(other.pid, "b61", "b2") == [other.pid, "b61"]
    assert len(queue("queue", "b61").splitlines()) == 2 and queue("queue", "b2") == "no jobs\n"
    assert len(queue("show", "sweep", "--json").splitlines()) == 60
    plain.kill(other)
    assert until(lambda: queue.json("show", other.pid)["outcome"]) == "killed while queued"


def test_wait_gives_up_after_its_timeout_and_leaves_the_job_alone(queue):
    queue.submit(f"{GATE}; exit 3")
    for timeout in ("0", "0.2"):
        assert "time is up" in queue.refusal("wait", "--timeout", timeout, status=75)
    queue.open_gate()
    queue("wait", "b1", "--timeout", "1h", status=3)
    queue("wait", "b1", "--timeout", "0", status=3)


def test_wait_any_gives_the_first_job_to_end(plain, queue):
    plain.start_daemon()
    assert "no job" in queue.refusal("wait", "--any")
    queue("wait", queue.submit("true"))
    queue.submit(
        "until [ -e go{} ]; do sleep 0.02; done; exit {}", "--array", "2-4", "--name", "all"
    )
    queue("rm", "b4")
    waiter = plain.start("governor", "wait", "--any", "all", stdout=subprocess.PIPE, text=True)
    queue("wait", "--any", "--timeout", "0.1", status=75)
    (plain.work / "go3").touch()
    assert (waiter.communicate()[0], waiter.returncode) == ("b3\n", 3)
    assert queue("wait", "--any", "b2", "b3", status=3) == "b3\n"


@pytest.mark.parametrize("launcher", [(), ("nice",)], ids=["spawned", "as a process"])
def test_a_job_is_told_its_id_and_its_cpus(plain, queue, launcher):
    plain.start_daemon()
    queue.submit(GATE)  # so that the runner has no nice value

    def told(*flags, script=THREADS, **env):
        id_ = plain.run(*launcher, "governor", "submit", *flags, "sh", "-c", script, env=env).stdout
        queue("wait", id_.strip())
        return queue("log", id_.strip()).strip()

    assert told(script="echo $GOVERNOR_JOB") == "b2"
    assert told() == "no/no/no"
    assert told("--cpus", "1.5") == "2/2/2"
    assert told("--cpus", "1", OMP_NUM_THREADS="4") == "1/4/1"
    inner = f"governor submit --follow {{}} sh -c '{THREADS}' 2>/dev/null"
    assert told("--cpus", "1", script=inner.replace("{}", "--cpus 3", 1)) == "3/3/3"
    assert told("--cpus", "1", script=inner.replace("{}", "", 1)) == "no/no/no"
    assert plain.governor("run", "--cpus", "1", "sh", "-c", THREADS).stdout == "no/no/no\n"


def test_a_checkpoint_has_as_long_as_kill_after_says(plain, queue):
    """It takes longer than the default of 5 s. So all the ways to end it are tried at once."""
    plain.start_daemon()
    script = (
        "trap 'sleep 6; echo $GOVERNOR_JOB >> log; exit' TERM; echo $$ >> pids; sleep 99 & wait"
    )
    queue.submit(script, "--kill-after", "1m", "--time-limit", "1")
    queue.submit(script, "--kill-after", "1m", "--array", "1-3")
    queue.submit(script, "--kill-after", "0.2")
    queue.submit(script)
    until(lambda: len(lines(plain.work / "pids")) == 6)
    queue("ctl", "freeze", "b2")
    queue("rm", "b2", queue.pid("b3", "running"), "--build", queue.pid("b4", "running"), "b5", "b6")
    queue("wait", "b1", status=124)
    assert sorted(lines(plain.log)) == ["b1", "b2", "b3", "b4"]


def test_a_frozen_job_runs_while_it_is_being_ended(plain, queue):
    plain.start_daemon()
    plain.allow_freezing()
    work = "i=0; while [ $i -lt 1500000 ]; do i=$((i+1)); done"
    queue.submit(f"trap '{work}; echo saved > log; exit' TERM; {BURN}", "--kill-after", "25s")
    pid = queue.pid("b1", "running")
    plain.ask("thaw", plain.burner())
    plain.ask("set", limit=0)
    until(lambda: is_frozen(pid))
    queue("rm", "b1")
    assert lines(plain.log) == ["saved"]


@pytest.mark.parametrize("first", [(), ("--time-limit", "1h")], ids=["none", "a longer one"])
def test_a_running_job_gets_a_shorter_time_limit(plain, queue, first):
    plain.start_daemon()
    queue.submit(GATE, "--array", "1-2", *first)
    pids = [queue.pid(id_, "running") for id_ in ("b1", "b2")]
    queue("ctl", "set", "b1", "--time-limit", "0.5")
    assert "its limit was 0.5s" in queue.refusal("wait", "b1", status=124)
    assert is_alive(pids[1])
    assert "has ended" in queue.refusal("ctl", "set", "b1", "--time-limit", "1h")


def test_a_job_outlives_the_limit_that_it_had(plain, queue):
    plain.start_daemon(limit=0)
    queue.submit(GATE, "--array", "1-3", "--time-limit", "4")
    queue.pid("b1", "queued")
    queue("ctl", "set", "b1", "--time-limit", "1h")
    plain.ask("set", limit=1000)
    queue.pid("b2", "running")
    assert json.loads(queue("ctl", "set", "b2", "--time-limit", "1h", "--json")) == {"jobs": 1}
    queue("wait", "b3", status=124)
    queue("wait", queue.submit(GATE, "--time-limit", "0.5"), status=124)
    queue.open_gate()
    queue("wait", "b1", "b2")
    queue("retry", "b1", "b3")
    assert [queue.json("show", id_)["time_limit"] for id_ in ("b1", "b3")] == [3600, 4]
