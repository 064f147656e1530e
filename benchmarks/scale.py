"""Thousands of waiting jobs, with the usual soft limit of 1,024 descriptors.

Real shims queue behind `-L 0`, once all in one process group, as under make, and once each in its
own, as under ninja. Admission is the time from starting a shim until it says `queued`. The restart
is from `kill -9` until a new daemon lists every job in the same order. The limit is then lifted,
and a job is lost unless it runs exactly once and succeeds.
"""

import resource
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks import report, workload
from benchmarks.product import Governor
from benchmarks.report import MB, against
from benchmarks.sandbox import PATIENCE_S, Sandbox, sandbox
from benchmarks.terminals import Process, start_jobs

SOFT_DESCRIPTORS = 1024
ADMISSIONS = 21
WAITING_S = 5  # the CPU clock ticks at 10 ms, so this resolves 0.2%
TARGET_JOB_MB = 5
TARGET_DAEMON_MB = 100
TARGET_CPU_PERCENT = 2
TARGET_ADMISSION_RATIO = 2
TARGET_QUEUE_S = TARGET_RESTART_S = 2


@contextmanager
def usual_descriptor_limit() -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(SOFT_DESCRIPTORS, hard), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def admission_ms(box: Sandbox, shim: Path) -> float:
    times = []
    for _ in range(ADMISSIONS):
        began = time.monotonic()
        with box.spawn(shim, env=box.env | {"LOAD": "verbose"}, stderr=subprocess.PIPE) as probe:
            try:
                said = probe.stderr.readline()
                times.append(time.monotonic() - began)
            finally:
                probe.kill()
        if said != b"queued\n":
            raise box.failure(f"at -L 0 a shim said {said!r}, not `queued`")
    return 1000 * statistics.median(times)


def submit(box: Sandbox, shim: Path, jobs: int, one_group: bool) -> Process:
    """Starts them all in one terminal. Each job's own log shows how many times it ran."""
    (box.path / "ran").mkdir()
    (box.path / "statuses").touch()
    return start_jobs(box, jobs, shim, "ran/{n}", "job", "0", "0", "1", one_group=one_group)


def count_lost(box: Sandbox, jobs: int) -> int:
    statuses = map(str.split, (box.path / "statuses").read_text().splitlines())
    succeeded = [n for n, status in statuses if status == "0"]
    return jobs - sum(len(workload.read_log(box.path / "ran" / n)) == 1 for n in succeeded)


def measure(jobs: int, one_group: bool) -> dict[str, str]:
    with usual_descriptor_limit(), sandbox() as box:
        governor = Governor(box)
        shim = governor.wrap(workload.build_work(box).name)
        daemon = governor.start("-L", "0")
        empty_ms = admission_ms(box, shim)

        terminal = submit(box, shim, jobs, one_group)
        box.wait_until(lambda: len(governor.queue()) == jobs, f"{jobs} jobs to queue", 0.5)
        order = [job["pid"] for job in governor.queue()]
        job_mb = statistics.mean(psutil.Process(pid).memory_full_info().pss for pid in order) / MB
        process = psutil.Process(daemon.pid)
        cpu = process.cpu_percent(WAITING_S)
        full_ms = admission_ms(box, shim)

        began = time.monotonic()
        governor("queue")
        queue_s = time.monotonic() - began
        daemon_mb = process.memory_info().rss / MB

        began = time.monotonic()
        daemon.kill()
        daemon.wait()
        governor.start("-L", "0")
        box.wait_until(lambda: [j["pid"] for j in governor.queue()] == order, "the same queue")
        restart_s = time.monotonic() - began

        began = time.monotonic()
        governor("ctl", "set", "-L", str(len(box.cpus)))
        with suppress(subprocess.TimeoutExpired):
            terminal.wait(PATIENCE_S)
        drain_s = time.monotonic() - began
        lost = count_lost(box, jobs)
        governor("ctl", "stop")

    return {
        "jobs lost": against(lost, 0, 0),
        "memory (PSS) of a waiting job": against(job_mb, TARGET_JOB_MB, 1, " MB"),
        "memory (RSS) of the daemon": against(daemon_mb, TARGET_DAEMON_MB, 0, " MB"),
        "daemon's share of a core": against(cpu, TARGET_CPU_PERCENT, 1, "%"),
        "admission, empty queue": f"{empty_ms:.1f} ms",
        "admission, full queue": f"{full_ms:.1f} ms",
        "admission, full over empty": against(full_ms / empty_ms, TARGET_ADMISSION_RATIO),
        "governor queue": against(queue_s, TARGET_QUEUE_S, 2, " s"),
        "restart": against(restart_s, TARGET_RESTART_S, 2, " s"),
        "running them all": f"{drain_s:.1f} s",
    }


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("--jobs", type=report.count, default=2000, metavar="N")
    args = parser.parse_args(argv)
    if (needed := args.jobs * TARGET_JOB_MB * MB) > psutil.virtual_memory().available:
        raise report.Unavailable(
            f"{args.jobs:,} jobs may need {needed / MB:,.0f} MB, more than is free; "
            "run `python -m benchmarks.scale` with a smaller --jobs"
        )
    shared, apart = measure(args.jobs, one_group=True), measure(args.jobs, one_group=False)
    report.show(
        f"{args.jobs:,} waiting jobs",
        ["", "one process group", "a group each"],
        [[name, shared[name], apart[name]] for name in shared],
        args.markdown,
    )


if __name__ == "__main__":
    report.launch(main)
