"""Sweeps of short batch jobs, beside `xargs -P`, task-spooler and GNU parallel, on two CPUs.

A time runs from the start of the submission until the tool's own way to wait has returned, and is
the median of several runs that take turns. Each run has a new queue, and so a new runner. If we are
root, the commands run as `nobody`, and there is a column for root's daemon too.
"""

import os
import pwd
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import peers, product, report, workload
from benchmarks.product import Governor
from benchmarks.sandbox import CORES, Sandbox, sandbox

TSP_MOST = 900  # it blocks when its queue is full
WORDS = [f"word{n}" for n in range(500)]


@dataclass
class Sweep:
    title: str
    count: int
    command: str  # `{}` is the job's number
    way: str = "array"  # how governor is given the jobs
    prepare: Callable[[Sandbox], None] = lambda box: None


def write_texts(box: Sandbox, count: int) -> None:
    chance = random.Random(0)
    for number in range(1, count + 1):
        (box.path / f"{number}.txt").write_text(" ".join(chance.choices(WORDS, k=1000)))


def sweeps(scale: float) -> list[Sweep]:
    few, files, many = (max(round(count * scale), 2) for count in (200, 3000, 5000))
    texts = partial(write_texts, count=files)
    return [
        Sweep(f"{few} of `true`, `--array`", few, "true"),
        Sweep("the same, `--file`", few, "true", "file"),
        Sweep("the same, a loop of `submit`", few, "true", "loop"),
        Sweep(f"{many:,} of `true`, `--array`", many, "true"),
        Sweep(f"gzip of {files:,} files of 8 kB, `--array`", files, "gzip {}.txt", "array", texts),
        Sweep(f"{few} of 0.5 s, `--array`", few, "WORK work.log job 0 0.5 1"),
    ]


def lines_of(box: Sandbox, sweep: Sweep, prefix: str = "") -> None:
    commands = (sweep.command.replace("{}", str(n)) for n in range(1, sweep.count + 1))
    (box.path / "jobs").write_text("".join(f"{prefix}{each}\n" for each in commands))


def xargs(box: Sandbox, sweep: Sweep) -> str:
    return f"seq {sweep.count} | xargs -P{CORES} -I{{}} {sweep.command}"


def task_spooler(box: Sandbox, sweep: Sweep) -> str | None:
    lines_of(box, sweep, workload.need("tsp", "task-spooler") + " ")
    box.env |= {"TS_SOCKET": str(box.path / "tsp.socket"), "TS_SLOTS": str(CORES)}
    waits = (f"tsp -w {sweep.count - n}" for n in range(1, CORES + 1))
    return "; ".join(["sh jobs", *waits]) if sweep.count <= TSP_MOST else None


def parallel(box: Sandbox, sweep: Sweep) -> str:
    lines_of(box, sweep)
    return f"{peers.gnu_parallel(box)} -j{CORES} -a jobs"


def governor(command: Path, daemon: str, box: Sandbox, sweep: Sweep) -> str:
    if daemon != "new":
        user = box.user
        box.user = None if daemon == "root's" else user
        if daemon == "root's":  # its spool must not be in a directory of the user's
            os.chown(box.env["XDG_RUNTIME_DIR"], 0, 0)
            os.chmod(box.env["XDG_RUNTIME_DIR"], 0o755)
            state, box.env["XDG_STATE_HOME"] = box.env["XDG_STATE_HOME"], str(box.path / "root")
        Governor(box, command).start()
        if daemon == "root's":
            box.env["XDG_STATE_HOME"] = state
        box.user = user
    lines_of(box, sweep, f"{command} submit " * (sweep.way == "loop"))
    submit = {
        "array": f"{command} submit --array 1-{sweep.count} {sweep.command}",
        "file": f"{command} submit --file jobs",
        "loop": "sh jobs",
    }
    return f"{submit[sweep.way]} && {command} wait"


def measure(tool: Callable[[Sandbox, Sweep], str | None], sweep: Sweep) -> float | None:
    with sandbox() as box:
        work = str(workload.build_work(box))
        sweep = replace(sweep, command=sweep.command.replace("WORK", work))
        sweep.prepare(box)
        if os.geteuid() == 0:
            for path in box.path.iterdir():
                os.chown(path, pwd.getpwnam("nobody").pw_uid, -1)
            box.hand_to(pwd.getpwnam("nobody"))
        if (script := tool(box, sweep)) is None:
            return None
        began = time.monotonic()
        process = box.spawn("sh", "-c", script)
        process.wait()  # with a timeout it would poll, and blur the time
        took = time.monotonic() - began
        box.check(process)
        return took


def history_rows(command: Path, few: int, many: int) -> list[list[str]]:
    """Time `history` with a few and with many stored jobs, which were removed before they ran."""
    asks, times = (["history", "b50"], ["history", "--limit", "1"]), []
    for count in (few, many):
        with sandbox() as box:
            (ours := Governor(box, command)).start("-L", "0")
            ours("submit", "--array", f"1-{count}", "true")
            ours("rm", "--all")

            def seconds(ask: list[str], ours: Governor = ours) -> float:
                began = time.monotonic()
                ours(*ask)
                return time.monotonic() - began

            times.append([statistics.median(seconds(ask) for _ in range(9)) for ask in asks])
    return [
        [
            f"`{' '.join(ask)}`",
            f"{1000 * a:.0f} ms",
            f"{1000 * b:.0f} ms",
            report.against(b / a, 1.5),
        ]
        for ask, a, b in zip(asks, *times, strict=True)
    ]


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("--scale", type=float, default=1, help="times the numbers of jobs")
    parser.add_argument("--runs", type=report.count, default=5, help="of a sweep that is quick")
    parser.add_argument("--only", default="", help="the sweeps with this in their title")
    parser.add_argument("--peers", nargs="*", default=["xargs", "task-spooler", "parallel"])
    args = parser.parse_args(argv)
    with sandbox() as home:
        home.path.chmod(0o755)
        command = product.install(home).command
        known = {"xargs": xargs, "task-spooler": task_spooler, "parallel": parallel}
        tools = {name: known[name] for name in args.peers}
        for daemon in ("own", *["root's"] * (os.geteuid() == 0), "new"):
            tools[f"governor, {daemon} daemon"] = partial(governor, command, daemon)
        rows = []
        for sweep in (each for each in sweeps(args.scale) if args.only in each.title):
            times: dict[str, list[float]] = {name: [] for name in tools}
            for _ in range(args.runs):
                for name, tool in tools.items():
                    is_slow = sum(times[name]) > 8
                    if not is_slow and (took := measure(tool, sweep)) is not None:
                        times[name].append(took)
            cells = (f"{statistics.median(each):.2f} s" if each else "-" for each in times.values())
            rows.append([sweep.title, *cells])
            print(*rows[-1], sep="  ", file=sys.stderr)
        report.show("Sweeps", ["", *tools], rows, args.markdown)
        if not args.only or args.only == "history":
            few, many = 100, max(round(50_000 * args.scale), 100)
            header = ["", f"{few} stored jobs", f"{many:,}", "ratio"]
            report.show("History", header, history_rows(command, few, many), args.markdown)


if __name__ == "__main__":
    report.launch(main)
