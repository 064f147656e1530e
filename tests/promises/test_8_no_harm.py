"""What works without governor works with it. The daemon has its default limit, of two CPUs."""

import os

import psutil
import pytest

from tests.conftest import need, need_programs
from tests.machine import BURN, lines, makes_progress, until

UNTIL_END = "until [ -e end ]; do :; done"
ECHO_SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 0))
open("port", "w").write(str(server.getsockname()[1]))
while True:
    with server.accept()[0] as client:
        sum(range(100_000))
        client.send(b"x")
"""
CLIENT = """
import socket
for _ in range(30):
    assert socket.create_connection(("127.0.0.1", int(open("port").read()))).recv(1) == b"x"
"""


@pytest.fixture
def two_cpus(machine):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    need(len(cpus) == 2, "needs two CPUs")
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    machine.start_daemon(limit=None)
    yield machine
    os.sched_setaffinity(0, before)


def start_make(machine, *recipes, jobs=8):
    """Run a build in a terminal of its own. Each recipe is a job."""
    need_programs("make")
    rules = [f"{n}:\n\t@governor run {recipe}\n" for n, recipe in enumerate(recipes)]
    makefile = machine.work / f"Makefile{len(machine.processes)}"
    makefile.write_text(f"all: {' '.join(map(str, range(len(recipes))))}\n{''.join(rules)}")
    return machine.start("make", f"-j{jobs}", "-f", makefile)


def assert_nothing_was_frozen(machine):
    assert {job["frozen"] for job in machine.ask("history") + machine.ask("queue")} == {0}


def test_test_suites_in_four_terminals_are_never_frozen(two_cpus):
    suite = f"({UNTIL_END}) & {UNTIL_END}; wait"
    jobs = [two_cpus.submit(suite) for _ in range(4)]
    until(lambda: min(job["ran"] for job in two_cpus.jobs().values() if job["ran"]) > 1.5)
    assert two_cpus.ask("status")["load"] > 2
    (two_cpus.work / "end").touch()
    assert two_cpus.finish(*jobs) == [0] * 4
    assert_nothing_was_frozen(two_cpus)


def test_a_server_answers_its_client_beside_endless_builds(two_cpus):
    for _ in range(8):
        start_make(two_cpus, *[f"sh -c '{BURN}'"] * 2)
    until(lambda: len(two_cpus.jobs()) == 16)
    two_cpus.start("governor", "run", "python", "-c", ECHO_SERVER)
    until(lambda: lines(two_cpus.work / "port"))
    two_cpus.governor("run", "python", "-c", CLIENT)
    assert_nothing_was_frozen(two_cpus)


def test_a_small_cargo_build_ends_while_a_test_suite_fills_the_cores(two_cpus):
    need_programs("cargo")
    (two_cpus.work / "Cargo.toml").write_text('[package]\nname = "a"\nversion = "0.1.0"\n')
    (two_cpus.work / "src").mkdir()
    (two_cpus.work / "src/main.rs").write_text("fn main() {}")
    two_cpus.burner(f"({BURN}) & :")
    until(lambda: two_cpus.ask("status")["load"] > 1.8)
    two_cpus.governor("shell", "cargo", "build", "--offline")
    assert max(job["waited"] for job in two_cpus.ask("history")) < 5
    assert_nothing_was_frozen(two_cpus)


@pytest.mark.parametrize("how", ["nice -n 19", "chrt --idle 0", "env"])
def test_other_work_does_not_shut_a_build_out(two_cpus, how):
    for _ in range(2):
        two_cpus.start(*how.split(), "sh", "-c", BURN)
    start_make(two_cpus, *[f"sh -c '{UNTIL_END}'"] * 2, jobs=2)
    until(lambda: len(two_cpus.in_state("running")) == 2)
    two_cpus.governor("run", "--timeout", 5, "true")


@pytest.mark.alone
@pytest.mark.parametrize("how", ["nice -n 19", "chrt --idle 0"])
def test_low_priority_work_is_not_load(plain, how):
    plain.start_daemon(limit=6)
    for _ in range(8):
        plain.start(*how.split(), "sh", "-c", BURN)
    jobs = [plain.burner() for _ in range(3)]
    until(lambda: plain.in_state("running") == [job.pid for job in jobs])


@pytest.mark.parametrize("other_work", [0, 2])
def test_a_brief_job_does_not_wait_behind_the_long_ones_of_its_build(two_cpus, other_work):
    for _ in range(other_work):
        two_cpus.start("sh", "-c", BURN)
    long = f"sh -c '{UNTIL_END}'"
    two_cpus.script("work/later", "until [ -e go ]; do sleep 0.01; done; governor run touch end")
    build = two_cpus.start("sh", "-c", f"governor run {long} & governor run {long} & ./later; wait")
    until(lambda: len(two_cpus.in_state("running")) == 2)
    (two_cpus.work / "go").touch()
    assert two_cpus.finish(build) == [0]


def test_typed_long_jobs_run_in_order_and_at_most_one_above_the_limit(two_cpus):
    terminal, pids = two_cpus.terminal(), []
    for _ in range(6):
        terminal.sendline(f"governor run sh -c '{BURN}' &")
        pids += until(lambda: set(two_cpus.jobs()) - set(pids))  # noqa: B023
    while pids:
        running = until(lambda: two_cpus.in_state("running"))
        assert running == pids[: len(running)] and len(running) <= 3
        psutil.Process(pids.pop(0)).kill()
        until(lambda: set(two_cpus.jobs()) == set(pids))
    assert_nothing_was_frozen(two_cpus)


def test_even_a_limit_of_zero_freezes_a_started_job_only_after_its_rules_freeze_after(machine):
    machine.start_daemon(config="[[rule]]\nprogram = 'bash'\nfreeze_after = '0.2s'")
    spared = machine.burner()
    ruled = machine.start("governor", "run", "bash", "-c", BURN)
    until(lambda: machine.state(ruled) == "running")
    machine.ask("set", limit=0)
    until(lambda: machine.state(ruled) == "frozen")
    assert machine.jobs()[ruled.pid]["ran"] >= 0.2
    assert machine.state(spared) == "running" and makes_progress(spared.pid)


def test_a_job_that_listens_is_not_frozen_even_after_freeze_after(machine):
    machine.start_daemon(config="freeze_after = '1s'")
    server = "import socket; s = socket.create_server(('127.0.0.1', 0))\nwhile True: pass"
    listening = machine.submit('exec python -c "$0"', server)
    other = machine.burner()
    machine.ask("set", limit=0)
    until(lambda: machine.state(other) == "frozen")
    assert machine.state(listening) == "running"
