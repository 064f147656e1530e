"""Memory, with real processes. `memory_limit` or a cgroup sets the room."""

import json
import shlex
import subprocess
from itertools import accumulate
from pathlib import Path

import psutil
import pytest

from tests.conftest import need_programs
from tests.machine import BURN, lines, until

MIB = 2**20
GROW = """
import sys, time
held = []
for _ in range(int(sys.argv[1]) // 10):
    held.append(b"x" * 10 * 2**20)
    sum(range(200_000))
"""


def holding(size, then="time.sleep(999)"):
    return f"import os, time\nheld = b'x' * {size} * 2**20\nopen('log', 'a').write('held ')\n{then}"


def start_with_room(machine, mebibytes):
    machine.start_daemon(config=f"memory_limit = '{mebibytes}M'")


def start_python(machine, script, *arguments, options=(), **more):
    return machine.start("governor", "run", *options, "python", "-c", script, *arguments, **more)


def run_until_measured(machine, script, size):
    job = start_python(machine, script)
    until(lambda: lines(machine.log))  # it can reach the size before it has written this
    until(lambda: machine.jobs().get(job.pid, {}).get("peak_memory", 0) > size * MIB)
    machine.kill(job)


@pytest.fixture
def cap(memory_cgroup):
    return memory_cgroup(400)


def test_after_a_big_run_tiny_jobs_of_the_program_all_run_together(machine):
    start_with_room(machine, 500)
    run_until_measured(machine, holding(400), 400)
    jobs = [start_python(machine, "import time; time.sleep(999)", n) for n in range(16)]
    until(lambda: len(machine.in_state("running")) == len(jobs))
    assert max(job["waited"] for job in machine.jobs().values()) < 5


@pytest.mark.parametrize("known_by", ["program", "command"])
def test_jobs_that_begin_with_a_short_sleep_still_take_turns(machine, known_by):
    start_with_room(machine, 800)
    note = "open('log', 'a').write('{} ')".format
    work = f"time.sleep(0.2)\n{note(1)}{GROW}sum(range(10**7))\ndel held\n{note(-1)}"
    script = f"import time; {work}"
    assert machine.finish(start_python(machine, script, 300, 0)) == [0]
    jobs = [start_python(machine, script, 300, n * (known_by == "program")) for n in range(1, 7)]
    assert machine.finish(*jobs) == [0] * 6
    assert max(accumulate(map(int, lines(machine.log)))) <= 3  # one may start as another ends


def test_a_job_that_holds_memory_and_polls_gets_the_tiny_jobs_that_it_waits_for(machine):
    start_with_room(machine, 500)
    run_until_measured(machine, holding(400), 400)
    polling = "while not os.path.exists('done'): sum(range(100_000)); time.sleep(0.03)"
    holder = start_python(machine, holding(300, polling))
    until(lambda: len(lines(machine.log)) == 2)
    machine.governor("run", "--timeout", 5, "/bin/true")
    machine.governor("run", "--timeout", 5, "python", "-c", "open('done', 'w')")
    assert machine.finish(holder) == [0]


def test_pages_that_forked_workers_share_count_once(machine):
    machine.start_daemon()
    workers = "for _ in range(20):\n if not os.fork(): time.sleep(999)\nwhile True: pass"
    job = start_python(machine, holding(100, workers))
    until(lambda: len(psutil.Process(job.pid).children()) == 20)
    cpu = machine.jobs()[job.pid]["cpu"]
    until(lambda: machine.jobs()[job.pid]["cpu"] > cpu + 1)
    assert 100 * MIB < machine.jobs()[job.pid]["peak_memory"] < 150 * MIB


def test_what_a_jobs_processes_do_not_share_adds_up(machine):
    machine.start_daemon()
    job = machine.submit('python -c "$0" & python -c "$0" & wait', holding(100))
    assert until(lambda: machine.jobs()[job.pid]["peak_memory"] > 200 * MIB)


def test_a_mapped_file_is_not_need(plain):
    plain.start_daemon()
    (plain.work / "big").write_bytes(b"x" * 100 * MIB)
    mapping = "import mmap; m = mmap.mmap(os.open('big', os.O_RDWR), 0); m.find(b'y')"
    job = start_python(plain, f"import os; {mapping}\n{holding(1, 'while True: pass')}")
    until(lambda: lines(plain.log) and plain.jobs()[job.pid]["cpu"] > 0.3)
    assert 0 < plain.jobs()[job.pid]["peak_memory"] < 50 * MIB


def test_a_commands_size_outlives_the_spool_and_its_arguments_are_not_kept(plain):
    script = holding(300, "while True: pass  # s3cret")
    plain.start_daemon()
    run_until_measured(plain, script, 300)
    plain.ask("stop")
    plain.finish(plain.daemon)
    subprocess.run(["rm", "-r", plain.spool], check=True)
    stored = (plain.state_directory / "estimates").read_text()
    assert "s3cret" not in stored and json.loads(stored)["version"] == 1

    start_with_room(plain, 400)
    first = start_python(plain, script)
    until(lambda: plain.state(first))
    second = start_python(plain, script)
    assert until(lambda: plain.state(second)) == "queued"
    assert plain.jobs()[second.pid]["reason"].startswith("needs 3")
    first.kill()
    until(lambda: plain.state(second) == "running")


def test_stated_needs_replace_the_estimate_and_too_much_runs_alone(machine):
    machine.start_daemon(limit=40)
    small = machine.burner()
    huge = machine.start("governor", "run", "--memory", "999T", "sh", "-c", BURN)
    wide = machine.start("governor", "run", "--cpus=40", "sh", "-c", BURN)
    until(lambda: len(machine.in_state("queued")) == 2)
    assert "needs 40 CPUs" in machine.jobs()[wide.pid]["reason"]
    assert "of memory" in machine.jobs()[huge.pid]["reason"]
    machine.kill(wide)
    small.kill()
    until(lambda: machine.state(huge) == "running")
    assert machine.state(machine.start("governor", "run", "true")) != "running"
    until(lambda: machine.in_state("queued"))


def test_a_job_does_not_wait_for_what_the_job_around_it_has_stated(machine):
    machine.start_daemon(limit=2)
    inner = ("governor", "run", "--timeout", 5, "true")
    machine.governor(
        "run", "--memory", "999T", "--cpus", 9, "sh", "-c", '"$@"; exit $?', "sh", *inner
    )


def test_jobs_that_grow_far_past_their_estimate_finish_one_at_a_time(machine, cap):
    machine.start_daemon()
    for _ in range(3):
        machine.governor("run", "python", "-c", "pass")
    jobs = [start_python(machine, GROW, 200, n, cgroups=[cap]) for n in range(4)]
    assert machine.finish(*jobs) == [0] * 4


@pytest.mark.parametrize("how", ["run", "shell", "submit"])
def test_with_memory_to_spare_the_oom_killers_choice_is_left_to_it(plain, how):
    plain.start_daemon()
    plain.start("governor", how, "sh", "-c", BURN)
    [pid] = until(lambda: [pid for pid, job in plain.jobs().items() if job["cpu"] > 0.2])
    assert lines(Path(f"/proc/{pid}/oom_score_adj")) == lines(Path("/proc/self/oom_score_adj"))


def test_history_says_so_if_the_oom_killer_takes_a_job(machine, cap):
    machine.start_daemon("--policy", "classic", "-T", "0.05")
    slowly = GROW.replace("sum(range(200_000))", "time.sleep(0.05)")  # it measures once a second
    job = machine.submit('python -c "$0" 900; exit 1', slowly, cgroups=[cap])
    assert machine.finish(job) == [1]
    [entry] = until(lambda: machine.ask("history"))
    assert (entry["outcome"], entry["cause"]) == ("out of memory", "")


def test_a_build_that_the_oom_killer_ends_finishes_governed(machine, cap):
    need_programs("make")
    # In one piece, huge pages could fill so small a limit between two readings.
    grow = shlex.quote(f"{GROW}time.sleep(0.5)")
    hog = machine.script("bin/hog", f"exec python -c {grow} 220")
    machine.env["PATH"] += f":{hog.parent}"
    (machine.work / "Makefile").write_text("all: a b c d\na b c d:\n\thog\n")
    assert "Killed" in machine.run("make", "-j4", cgroups=[cap], status=2).stderr
    machine.start_daemon()
    machine.wrap("hog")
    assert machine.run("make", "-j4", cgroups=[cap], patience=2).stderr == ""
