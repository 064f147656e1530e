"""Many brief jobs, which run one after another in a place and which the daemon never sees."""

import os
import random
import signal
import subprocess
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from governor.linux import polling
from tests.batch.conftest import GATE, Queue
from tests.conftest import need_cgroups, need_programs, need_root
from tests.machine import ROOMY, is_frozen, lines, until

MARK = "echo $GOVERNOR_INDEX >> log"


def numbers(count):
    return [str(n) for n in range(1, count + 1)]


def test_brief_jobs_run_in_order_each_with_its_own_output_and_status(plain, queue):
    plain.start_daemon(limit=0, config="[[rule]]\nat_once = 1")
    ids = queue.submit(f"{MARK}; echo out {{}}; exit $(({{}} % 3))", "--array", "1-300").split()
    plain.ask("set", limit=ROOMY)
    queue("wait", status=1)
    assert lines(plain.log) == numbers(300)
    ended = queue.ended()
    for number, id_ in enumerate(ids, 1):
        assert ended[id_]["exit_status"] == number % 3
        assert queue.directory.output(number).read_text() == f"out {number}\n"


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_no_job_is_lost_or_repeated_under_random_kills(plain, queue, seed):
    chance, count, kills = random.Random(seed), 600, Counter()
    script = f"test $(({{}} % 25)) = 0 && sleep 0.1; {MARK}; echo {{}}"
    for first in range(1, count, 100):
        queue.submit(script, "--array", f"{first}-{first + 99}")
        while len(lines(plain.log)) < first + 80:
            done = len(lines(plain.log)) + chance.randint(1, 15)
            polling.until(lambda done=done: len(lines(plain.log)) >= done, seconds=1)
            kills[kill_one(queue, chance)] += 1
            if not queue.runners():  # its supervisors may have been killed with it
                queue("queue", status=None)
    queue("wait", status=None)
    until(lambda: len(lines(plain.log)) >= count)
    assert sorted(lines(plain.log), key=int) == numbers(count)
    outcomes = Counter(queue.outcomes().values())
    assert outcomes["finished"] + outcomes["interrupted"] == count
    assert outcomes["interrupted"] <= kills["supervisor"] and kills.total() > 5


def kill_one(queue, chance):
    kind = chance.choice(["daemon", "runner", "supervisor", "supervisor"])
    with suppress(psutil.Error, OSError, IndexError, ValueError):
        runner = psutil.Process(chance.choice(queue.runners()))
        supervisors = [each for each in runner.children() if each.cmdline() == runner.cmdline()]
        if kind == "daemon":
            os.kill(int((queue.machine.spool / "lock").read_text().split()[0]), signal.SIGKILL)
        else:
            (runner if kind == "runner" else chance.choice(supervisors)).kill()
        return kind
    return None


def test_a_sweep_of_tiny_jobs_does_not_keep_its_place_from_another_user(plain, users):
    plain.start_daemon(limit=1, config="[[rule]]\nat_once = 1")
    sweeper, other = Queue(plain, users[0]), Queue(plain, users[1])
    sweeper("submit", "--array", "1-100000", "true")
    until(lambda: sweeper.json("history", "--limit", 1)["jobs"])
    other("wait", other.submit("true"))
    plain.governor("run", "true", uid=users[2])
    assert plain.ask("status")["jobs"]["queued"] > 50_000


def test_a_sweep_can_be_held_by_name_at_any_moment(plain, queue):
    plain.start_daemon()
    queue.submit(MARK, "--name", "sweep", "--array", "1-5000")
    for _ in range(5):
        done = len(lines(plain.log))
        until(lambda done=done: len(lines(plain.log)) > done)
        queue("ctl", "freeze", "sweep")
        until(lambda: {job["state"] for job in queue.listed().values()} <= {"held"})
        queue("ctl", "thaw", "sweep")
    queue("wait")
    assert sorted(lines(plain.log), key=int) == numbers(5000)


def test_a_job_that_lasts_in_a_sweep_is_governed_with_all_that_it_has_started(machine, queue):
    machine.start_daemon()
    last = "(sleep 999 & echo $! > orphan); exec sleep 999"
    queue.submit(f"test {{}} != 50 || {{ {last}; }}", "--array", "1-99")
    pid = queue.pid("b50", "running")
    queue("wait", "b99")
    queue("ctl", "freeze", "b50")
    assert is_frozen(pid)
    if machine.jobs()[pid]["cgroup"]:
        assert is_frozen(int(*lines(machine.work / "orphan")))


def test_a_compiler_at_the_very_start_of_a_job_is_inside_it(plain, queue):
    need_cgroups()
    plain.start_daemon(limit=1)
    queue.submit("governor run true; true", "--cpus", 1, "--array", "1-5")
    queue("wait")  # it would wait for two minutes for the CPU that its own job keeps


def test_an_admin_knows_a_job_by_its_owners_id_and_name(plain, users):
    plain.start_daemon(limit=0)
    own, other, id_ = Queue(plain, users[0]), Queue(plain, users[1]), f"{users[0]}/b1"
    own.submit(GATE, "--name", "trial")
    own.pid("b1", "queued")
    [job] = plain.json("queue")
    assert (job["id"], job["name"], job["pid"]) == (id_, "trial", None)
    assert other.listed()[id_]["name"] is None
    assert "not yours" in other.refusal("rm", id_)
    plain.governor("ctl", "thaw", id_)
    own.pid("b1", "running")
    assert [job["id"] for job in plain.json("queue")] == [id_]
    assert plain.governor("rm", id_).stdout == f"removed 1 job: {id_}\n"
    own("wait", "b1", status=125)
    for queue in (plain, own):
        assert [job["outcome"] for job in queue.json("history", id_)["jobs"]] == ["removed"]


def test_jobs_leave_no_zombies_under_an_init_that_reaps_nothing(plain):
    need_root()
    need_programs("unshare")
    init = """if True:
        import psutil, subprocess, time
        subprocess.run("governor submit --array 1-60 sh -c 'echo; sleep 0.0{}'", shell=True)
        subprocess.run(["governor", "wait"])
        print("zombies", sum(each.status() == "zombie" for each in psutil.process_iter()))
    """
    command = "unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "python", "-c", init
    assert int(plain.run(*command).stdout.split()[-1]) < 4


def test_the_history_has_every_try_and_can_be_asked_for_a_part(plain, queue):
    plain.start_daemon()
    queue.submit("sleep 0.3; false", "--retries", 2, "--name", "flaky")
    queue("wait", "b1", status=1)
    plain.governor("run", "true")
    queue("wait", queue.submit("true"))
    first, typed, last = until(lambda: len(jobs := queue.json("history")["jobs"]) == 3 and jobs)
    assert first["ran"] > 0.89 and first["waited"] < first["ended"] - first["started"] - 0.85
    for words, wanted in {
        "--limit 1": [last],
        "--limit 2": [typed, last],
        "--limit 9": [first, typed, last],
        "--failed --limit 1": [first],
        "flaky b2": [first, last],
    }.items():
        assert queue.json("history", *words.split())["jobs"] == wanted


def test_explain_takes_a_name_and_counts_brief_jobs(plain, queue):
    plain.start_daemon()
    queue("submit", "--name", "tiny", "--array", "1-30", "true")
    queue("wait")
    assert queue.json("explain", "tiny")["jobs"] == 30 == queue.json("explain")["jobs"]
    assert queue.json("explain", "b7")["jobs"] == 1


def test_a_job_that_lacks_memory_and_a_cpu_is_said_to_wait_for_memory(plain, queue):
    plain.start_daemon(limit=1)
    size = plain.ask("status")["memory_free"] * 2 // 3
    queue.submit("while :; do :; done", "--memory", size, "--array", "1-2")
    queue.pid("b2", "queued")
    until(lambda: "of memory" in queue.listed()["b2"]["reason"])


def test_with_a_read_only_spool_submit_and_wait_say_why_nothing_starts(plain, users):
    own, spool = Queue(plain, users[0]), plain.work / "spool"
    spool.mkdir(0o500)
    os.chown(spool, users[0], users[0])
    own.options["env"]["GOVERNOR_SPOOL"] = str(spool)
    said = plain.governor("submit", "true", **own.options).stderr
    assert "cannot start" in said and str(spool) in said
    waiting = plain.start("governor", "wait", stderr=subprocess.PIPE, **own.options)
    assert bytes(spool) in waiting.stderr.readline()
    spool.chmod(0o700)
    own("wait")
    assert plain.finish(waiting) == [0]
    own("ctl", "stop")
