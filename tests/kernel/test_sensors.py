import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from governor.core.policy.model import MACHINE
from governor.core.values import Reserve
from governor.kernel import cgroup_limits
from governor.kernel.job_processes import JobProcesses
from governor.kernel.sensors import Sensors
from tests.conftest import need, need_programs
from tests.machine import BURN, until


@pytest.fixture
def fake_proc(tmp_path):
    (tmp_path / "loadavg").write_text("1.50 1.00 0.50 1/200 999\n")
    (tmp_path / "meminfo").write_text("MemTotal: 1000 kB\nMemFree: 1 kB\nMemAvailable: 600 kB\n")
    return tmp_path


def test_a_machine_without_psi_is_measured_and_says_what_it_lacks(fake_proc):
    sensors = Sensors(JobProcesses(), fake_proc)
    sample = sensors.sample([], Reserve(fraction=0.1), now=100)
    assert (sample.load_average, sample.others, sample.io_pressure) == (1.5, 0, 0)
    assert sample.free == {MACHINE: 500 * 1024}
    assert "no PSI" in sensors.missing()[0]


def test_pressure_is_the_recent_rate_and_not_the_lagging_average(fake_proc):
    (fake_proc / "pressure").mkdir()
    sensors = Sensors(JobProcesses(), fake_proc)
    readings = []
    for now, total in ((100, 0), (101, 500_000), (102, 500_000)):
        lines = (
            f"{kind} avg10=20.00 avg60=0.00 avg300=0.00 total={total}\n"
            for kind in ("some", "full")
        )
        (fake_proc / "pressure/io").write_text("".join(lines))
        readings.append(sensors.sample([], Reserve(), now).io_pressure)
    assert readings == [0.2, 0.5, 0]


def test_a_v2_cgroups_limits_are_read(tmp_path):
    files = {
        "cpu.max": "150000 100000",
        "memory.max": "max",
        "memory.high": "1000",
        "memory.current": "700",
    }
    for name, content in {
        **files,
        "memory.stat": "anon 400\nactive_file 100\ninactive_file 200\n",
    }.items():
        (tmp_path / name).write_text(content)
    assert cgroup_limits.cpu_quota(tmp_path) == 1.5
    assert cgroup_limits.memory_free(str(tmp_path)) == 950 - 400


@pytest.fixture
def confined(plain):
    """Makes a cgroup with a limit, on whichever hierarchy has the controller."""
    made = []

    def confine(controller, v1, v2):
        hierarchy = cgroup_limits.Hierarchy(controller)
        # On v2 only the root, or a cgroup with no process in it, passes controllers on.
        parent = os.environ.get("TEST_LIMITS_IN") or hierarchy.directory_of(os.getpid())
        directory = Path(parent or "/nonexistent", f"limit-{plain.directory.name}")
        need(os.access(directory.parent / "cgroup.procs", os.W_OK), "needs a cgroup to write to")
        directory.mkdir()
        made.append(directory)
        name, value = v1 if hierarchy.controller else v2
        need((directory / name).exists(), f"needs the {controller.decode()} controller")
        (directory / name).write_text(value)
        for swap in directory.glob("memory.swap*"):
            if swap.name in ("memory.swappiness", "memory.swap.max"):
                swap.write_text("0")
        return directory

    yield confine

    def is_removed(top):
        for directory, _, _ in os.walk(top, topdown=False):
            for pid in Path(directory, "cgroup.procs").read_text().split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            with suppress(OSError):
                os.rmdir(directory)
        return not top.exists()

    for top in made:
        until(lambda top=top: is_removed(top))


def test_the_limit_defaults_to_the_cpus_that_affinity_allows(plain):
    cpu = min(os.sched_getaffinity(0))
    plain.start_daemon(limit=None, before=lambda: os.sched_setaffinity(0, [cpu]))
    assert plain.ask("status")["limit"] == 1


def test_work_on_cpus_that_are_not_ours_is_not_load(plain):
    need(len(os.sched_getaffinity(0)) > 1, "needs two CPUs")
    ours, other, *_ = sorted(os.sched_getaffinity(0))
    plain.start_daemon(limit=None, before=lambda: os.sched_setaffinity(0, [ours]))
    for _ in range(6):
        plain.start("sh", "-c", BURN, before=lambda: os.sched_setaffinity(0, [other]))
    plain.ask("thaw", plain.burner(before=lambda: os.sched_setaffinity(0, [ours])))
    until(lambda: next(iter(plain.jobs().values()))["ran"] > 0.5)
    assert plain.ask("status")["load"] < 4


def test_the_limit_defaults_to_the_cpu_quota(plain, confined):
    quota = confined(b"cpu", ("cpu.cfs_quota_us", "50000"), ("cpu.max", "50000 100000"))
    plain.start_daemon(limit=None, cgroups=[quota])
    assert plain.ask("status")["limit"] == 0.5


def test_a_build_that_the_oom_killer_ends_finishes_governed(machine, confined):
    need_programs("make")
    size = str(400 * 2**20)
    cap = confined(b"memory", ("memory.limit_in_bytes", size), ("memory.max", size))
    hog = machine.script(
        "bin/hog", "exec python -c 'import time; x = b\"x\" * 220 * 2**20; time.sleep(0.5)'"
    )
    machine.env["PATH"] += f":{hog.parent}"
    (machine.work / "Makefile").write_text("all: a b c d\na b c d:\n\thog\n")
    assert "Killed" in machine.run("make", "-j4", cgroups=[cap], status=2).stderr
    machine.start_daemon()
    machine.wrap("hog")
    assert machine.run("make", "-j4", cgroups=[cap], patience=2).stderr == ""
