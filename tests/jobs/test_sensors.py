import json
import os
import time

import pytest

from governor.core.job import Job, State
from governor.core.settings import Settings
from governor.core.values import Amount
from governor.jobs.job_processes import JobProcesses
from governor.jobs.job_usage import JobUsage
from governor.jobs.placement import Placements
from governor.jobs.sensors import Sensors, missing
from governor.linux import cgroup_limits, proc
from governor.memory import headroom
from governor.policy.model import MACHINE
from governor.workspaces.commands import Commands
from tests.conftest import need, need_root
from tests.machine import BURN, lines, until


@pytest.fixture
def fake_proc(tmp_path):
    (tmp_path / "loadavg").write_text("1.50 1.00 0.50 1/200 999\n")
    (tmp_path / "meminfo").write_text("MemTotal: 1000 kB\nMemFree: 1 kB\nMemAvailable: 600 kB\n")
    return tmp_path


def test_a_machine_without_psi_is_measured_and_says_what_it_lacks(fake_proc):
    sensors = Sensors(JobProcesses(), Placements(), Commands(), fake_proc)
    sensors.settings = Settings(memory_reserve=Amount(fraction=0.1))
    sample = sensors.sample(now=100)
    assert (sample.load_average, sample.others, sample.io_pressure) == (1.5, 0, 0)
    assert sample.free == {MACHINE: 500 * 1024}
    assert "no PSI" in missing(fake_proc)["psi=1"]


def test_pressure_is_the_recent_rate_and_not_the_lagging_average(fake_proc):
    (fake_proc / "pressure").mkdir()
    sensors = Sensors(JobProcesses(), Placements(), Commands(), fake_proc)
    readings = []
    for now, total in ((100, 0), (101, 500_000), (102, 500_000)):
        rows = (
            f"{kind} avg10=20.00 avg60=0.00 avg300=0.00 total={total}\n"
            for kind in ("some", "full")
        )
        (fake_proc / "pressure/io").write_text("".join(rows))
        readings.append(sensors.sample(now).io_pressure)
    assert readings == [0.2, 0.5, 0]


def test_stalls_from_swapping_are_not_taken_for_thrashing_once_swap_is_full(fake_proc):
    (fake_proc / "pressure").mkdir()
    line = "avg10=80.00 avg60=0.00 avg300=0.00 total=1\n"
    (fake_proc / "pressure/memory").write_text(f"some {line}full {line}")
    (fake_proc / "swaps").touch()
    sensors, found = Sensors(JobProcesses(), Placements(), Commands(), fake_proc), []
    for now, swap in ((100, 99999), (101, 0), (109, 0), (111, 0)):
        figures = f"MemTotal: 9000 kB\nMemAvailable: 900 kB\nSwapFree: {swap} kB\n"
        (fake_proc / "meminfo").write_text(figures)
        found.append(sensors.sample(now).headroom[0].thrashes)
    assert found == [False, False, False, True]


def test_the_zfs_cache_above_its_minimum_counts_as_free(fake_proc):
    (fake_proc / "spl/kstat/zfs").mkdir(parents=True)
    (fake_proc / "spl/kstat/zfs/arcstats").write_text(
        "name        type data\nc_min       4    1000\nsize        4    9000\nl2_size     4    77\n"
    )
    sample = Sensors(JobProcesses(), Placements(), Commands(), fake_proc).sample(now=100)
    assert sample.available_memory == 600 * 1024 + 8000


def test_the_hosts_zfs_cache_is_not_a_containers(fake_proc):
    """As under LXC, where meminfo is the container's own, on another file system."""
    (fake_proc / "spl/kstat/zfs").mkdir(parents=True)
    (fake_proc / "spl/kstat/zfs/arcstats").write_text(f"c_min 4 0\nsize 4 {2**50}\n")
    (fake_proc / "meminfo").unlink()
    (fake_proc / "meminfo").symlink_to("/proc/meminfo")
    memory = headroom.read(fake_proc)
    assert 0 < memory.available <= memory.total


@pytest.mark.parametrize(
    ("device", "stored", "taken", "usable"),
    [("sda2", 0, 0, 1000), ("zram0", 0, 0, 1000), ("zram0", 936, 250, 750), ("zram0", 936, 999, 1)],
    ids=["disk", "unused zram", "zram", "zram that cannot compress"],
)
def test_swap_counts_for_the_memory_that_it_would_free(tmp_path, device, stored, taken, usable):
    root, stats = tmp_path / "proc", tmp_path / "sys/block/zram0"
    root.mkdir(), stats.mkdir(parents=True)
    (root / "meminfo").write_text(
        f"MemTotal: 9 kB\nSwapTotal: {1500 << 10} kB\nSwapFree: {1000 << 10} kB\n"
    )
    (root / "swaps").write_text(f"Filename\n/dev/{device} partition\t{1500 << 10}\t{500 << 10}\t9")
    (stats / "mm_stat").write_text(f"{stored << 20} 1 {taken << 20} 0 0")
    assert headroom.read(root).swap == pytest.approx(usable << 20, abs=2)


@pytest.mark.parametrize(
    ("files", "left"),
    [
        ({"swap.max": "max", "swap.current": 5}, float("inf")),
        ({"swap.max": 30, "swap.current": 5}, 25),
        (
            {"memsw.limit_in_bytes": 130, "memsw.usage_in_bytes": 65}
            | {"limit_in_bytes": 100, "usage_in_bytes": 60},
            25,
        ),
    ],
    ids=["unlimited", "v2", "v1"],
)
def test_a_cgroup_may_have_less_swap_than_the_machine(tmp_path, files, left):
    for name, content in files.items():
        (tmp_path / f"memory.{name}").write_text(str(content))
    assert cgroup_limits.swap_left(str(tmp_path)) == left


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
    memory = cgroup_limits.memory(str(tmp_path))
    assert (memory.used, memory.free, memory.hard_limit) == (400, 950 - 400, None)


def test_time_in_which_a_job_is_starved_of_cpu_does_not_count_as_a_pause_in_its_growth(plain):
    def pin():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    script = f"({BURN}) & chrt --idle 0 sh -c 'echo $$ > log; {BURN}'"
    plain.start("sh", "-c", script, before=pin)
    starved, began = proc.find(int(until(lambda: lines(plain.log))[0])), time.monotonic()
    order = {"build": 1, "seniority": (1, 1), "since": began, "state": State.RUNNING}
    job = Job(pid=starved.pid, start=starved.start, uid=os.getuid(), argv=["sh"], **order)
    usage = JobUsage(JobProcesses(), Placements(), Commands())
    usage.processes.track(job)
    usage.set_running(job, True, began)
    readings = [usage.read(began + tenths / 10, stalled=0)[job] for tenths in range(1, 21)]
    assert readings[-1].trend.clock < 0.5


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


def test_a_shells_daemon_does_not_take_its_limit_from_that_shells_affinity(plain):
    need(len(os.sched_getaffinity(0)) > 1, "needs two CPUs")
    shell = ("governor", "shell", "governor", "ctl", "status", "--json")
    pinned = plain.run("taskset", "-c", min(os.sched_getaffinity(0)), *shell)
    assert json.loads(pinned.stdout)["limit"] == json.loads(plain.run(*shell).stdout)["limit"]


def test_pinned_jobs_wait_for_their_own_cpus_and_leave_the_others_to_the_rest(plain):
    need(len(os.sched_getaffinity(0)) > 1, "needs two CPUs")
    plain.start_daemon()
    pin = {"before": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    plain.burner(f"({BURN}) & ({BURN}) & :", **pin)
    second = plain.burner(**pin)
    assert plain.jobs()[second.pid]["reason"] == "the CPUs that it may use are busy"
    assert plain.finish(plain.marker("free")) == [0]


def test_the_hosts_load_is_not_a_containers(plain):
    """As under LXC: the CPU list is the container's own, and /proc/loadavg the host's."""
    need_root()
    need(len(os.sched_getaffinity(0)) > 1, "needs two CPUs")
    ours = min(os.sched_getaffinity(0))
    (plain.work / "online").write_text(f"{ours}\n")
    (plain.work / "loadavg").write_text("60.00 60.00 60.00 61/900 999\n")
    mounts = "mount -B online /sys/devices/system/cpu/online && mount -B loadavg /proc/loadavg"
    plain.start_daemon(
        limit=None,
        command=("unshare", "-m", "sh", "-c", f'{mounts} && exec governor "$@"', "sh"),
        before=lambda: os.sched_setaffinity(0, [ours]),
    )
    plain.ask("thaw", plain.burner(before=lambda: os.sched_setaffinity(0, [ours])))
    until(lambda: next(iter(plain.jobs().values()))["ran"] > 0.5)
    assert plain.ask("status")["load"] < 4
