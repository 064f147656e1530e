"""Work beside a leak, and big jobs that must all finish, under a `memory_limit` of 1200 MiB.

beside a leak  A tool grows to 300 MiB and then computes for a second. Its time is given over its
               time alone, in the same governed shell. A leak that keeps growing has reached
               400 MiB when the tool starts. A frozen one has taken all the room, and is set
               to stay frozen for 30 s.
all finish     The jobs of a scene start together, in one governed shell, and are not known
               beforehand. The second round has the first one's estimates.
"""

import json
import shutil
import sys
import time
from pathlib import Path

import psutil

from benchmarks import report, workload
from benchmarks.product import Governor, add_freezer_option
from benchmarks.report import against
from benchmarks.sandbox import Sandbox, sandbox

LIMIT_MIB = 1200
CONFIG = f"memory_limit = '{LIMIT_MIB}M'"
GROW = f"{sys.executable} {workload.PROGRAMS / 'grow.py'}"
TOOL = f"{GROW} 300 9999 1"
TARGET = 1.2
LEAK_CAP_MIB = 2000
HEAD_START_MIB = 400
RATES = (2, 60, 1000)  # MiB a second
# The slowest leak takes its head start at once, and all have a cap.
LEAK = """import os, socket, sys, time
rate, held = float(sys.argv[1]), []
server = socket.create_server(("127.0.0.1", 0)) if sys.argv[2:] else None
open("leak.pid", "w").write(str(os.getpid()))
for size in range({cap}):
    due = time.monotonic() + 1 / (rate if size >= {head_start} else max(rate, 300))
    held.append(b"x" * 2**20)
    time.sleep(max(due - time.monotonic(), 0))
"""
KINDS = {
    "heavy": "{python} leak.py {rate}",
    "named": "{governor} run {python} leak.py {rate}",
    "batch": "{governor} submit {python} leak.py {rate}; sleep 999",
    "server": "{python} leak.py {rate} listen",
}
SCENES = {
    "two compiles that each grow for 20 s to 2/3 of it": 2 * ["./cc {grow} 790 40 0"],
    "six test runs, of which two fit": 6 * ["{python} {grow} 500 500 1"],
    "26 workers of 150 MiB": 26 * ["{python} {grow} 150 300 0.1"],
}


def timed(product: Governor, script: str) -> float:
    """Return the seconds that a script takes, without starting the shell that it runs in."""
    measure = f"began=$(date +%s%N); {script} && echo $(($(date +%s%N) - began))"
    return int(product("shell", "sh", "-c", measure)) / 1e9


def beside_a_leak(freezer: str, kind: str, rate: int, frozen: bool) -> float:
    config = CONFIG + "\nend_runaway_after = '30s'" * frozen
    with sandbox(freezer) as box, (product := Governor(box)).daemon(config=config):
        alone = timed(product, f"{TOOL} first")
        head_start = LIMIT_MIB - 100 if frozen else HEAD_START_MIB
        (box.path / "leak.py").write_text(LEAK.format(cap=LEAK_CAP_MIB, head_start=head_start))
        leak = KINDS[kind].format(python=sys.executable, governor=product.command, rate=rate)
        box.spawn(product.command, "shell", "sh", "-c", leak)
        pid_file = box.path / "leak.pid"
        box.wait_until(lambda: pid_file.exists() and pid_file.read_text(), "the leak")
        process = psutil.Process(int(pid_file.read_text()))
        box.wait_until(lambda: process.memory_info().rss > head_start * 2**20, "it to grow")
        if frozen:
            box.wait_until(lambda: any(job["cause"] for job in product.queue()), "it to be frozen")
        ratio = timed(product, f"{TOOL} second") / alone
        if process.is_running():
            process.kill()
        return ratio


def round_of(box: Sandbox, product: Governor, commands: list[str]) -> list[str]:
    names = {"python": sys.executable, "grow": workload.PROGRAMS / "grow.py"}
    script = "".join(
        f"({command.format(**names)} {number} && echo) & "
        for number, command in enumerate(commands)
    )
    known = {entry["pid"] for entry in json.loads(product("history", "--json"))["jobs"]}
    began, peak = time.monotonic(), 0
    with (box.path / "done").open("w") as done:
        shell = box.spawn(product.command, "shell", "sh", "-c", f"{script}wait", stdout=done)
    while shell.poll() is None:
        peak = max(peak, held_below(shell.pid))
        time.sleep(0.05)
    lost = len(commands) - len((box.path / "done").read_text().splitlines())
    jobs = [j for j in json.loads(product("history", "--json"))["jobs"] if j["pid"] not in known]
    return [
        f"{against(lost, 0, 0)} of {len(commands)}",
        str(sum(job["frozen"] > 0 for job in jobs)),
        f"{peak / 2**20:,.0f} MiB",
        f"{time.monotonic() - began:.1f} s",
    ]


def held_below(pid: int) -> int:
    total = 0
    try:
        for child in psutil.Process(pid).children(recursive=True):
            usage = child.memory_info()
            total += usage.rss - usage.shared
    except psutil.NoSuchProcess:
        pass
    return total


def all_finish(freezer: str, scene: str) -> list[list[str]]:
    with sandbox(freezer) as box, (product := Governor(box)).daemon(config=CONFIG):
        shutil.copy(Path(sys.executable).resolve(), box.path / "cc")  # a compiler, by its name
        rounds = ("first", "second")
        return [[scene, name, *round_of(box, product, SCENES[scene])] for name in rounds]


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("--part", choices=["leaks", "finish"], help="default: both")
    add_freezer_option(parser)
    args = parser.parse_args(argv)
    if psutil.virtual_memory().available < 2 * LEAK_CAP_MIB * 2**20:
        raise report.Unavailable(f"it needs {2 * LEAK_CAP_MIB:,} MiB of free memory")
    conditions = report.conditions(args.freezer)
    if args.part != "finish":
        cases = [*((rate, False) for rate in RATES), (RATES[1], True)]
        rows = [
            [kind, *(against(beside_a_leak(args.freezer, kind, *case), TARGET) for case in cases)]
            for kind in KINDS
        ]
        header = ["the leak is", *(f"{rate} MiB/s" for rate in RATES), "frozen"]
        report.show(f"A tool's time beside a leak ({conditions})", header, rows, args.markdown)
    if args.part != "leaks":
        rows = [row for scene in SCENES for row in all_finish(args.freezer, scene)]
        header = ["scene", "round", "lost", "frozen", "peak", "time"]
        report.show(f"Jobs that do not fit together ({conditions})", header, rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
