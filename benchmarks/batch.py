"""The batch queue, beside task-spooler and, if it is on PATH, pueue.

Each tool is given two CPUs and its own way to queue a file of commands: `submit --file` for the
governor, and a loop for the others. For the long queue the CPUs are kept full, or the limit is 0.
Memory is the proportional set size of all the tool's processes, daemon included.

The ideal for the short jobs is their CPU time divided by the CPUs. Their time runs from the start
of the submission to the end of the last job.
"""

import shlex
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from benchmarks import report, workload
from benchmarks.product import Governor
from benchmarks.report import MB, against
from benchmarks.sandbox import Command, Sandbox, sandbox

SUBMITS = 15
JOB_S = 0.5
LOOP_S = 5.0  # a tool that needs longer for the long queue is measured on what it took by then
SETTLE_S = 1.0
TARGETS = {"submit": 150, "file": 2, "memory": 100, "list": 1, "ratio": 1.08}


@dataclass
class Tool:
    submit: list[Command]
    listing: list[Command]
    submit_file: list[Command] | None = None
    pause: list[Command] | None = None


def governor(box: Sandbox) -> Tool:
    command = Governor(box).command
    return Tool(
        [command, "submit"],
        [command, "queue"],
        [command, "submit", "--file"],
        [command, "ctl", "set", "-L", "0"],
    )


def task_spooler(box: Sandbox) -> Tool:
    tsp = workload.need("tsp", "task-spooler")
    box.env |= {"TS_SOCKET": str(box.path / "tsp.socket"), "TS_SLOTS": str(len(box.cpus))}
    return Tool([tsp], [tsp])


def pueue(box: Sandbox) -> Tool:
    client, daemon = shutil.which("pueue"), shutil.which("pueued")
    if not (client and daemon):
        raise report.Unavailable("it is not on PATH; `cargo install pueue` installs it")
    box.spawn(daemon)
    slots = client, "parallel", str(len(box.cpus))
    box.wait_until(lambda: box.spawn(*slots).wait() == 0, "pueued to answer")
    return Tool([client, "add", "--"], [client, "status"])


TOOLS = {"governor": governor, "task-spooler": task_spooler, "pueue": pueue}


def seconds(box: Sandbox, *command: Command) -> float:
    began = time.monotonic()
    process = box.spawn(*command, stdout=subprocess.DEVNULL)
    process.wait()  # with a timeout it would poll, and blur the time
    took = time.monotonic() - began
    box.check(process)
    return took


def submit_all(box: Sandbox, tool: Tool, command: list[str], count: int, patience: float) -> int:
    """Queues a command many times, and returns how many were taken in that time."""
    if tool.submit_file:
        (box.path / "jobs").write_text(count * f"{shlex.join(command)}\n")
        seconds(box, *tool.submit_file, "jobs")
        return count
    (box.path / "taken").write_text("")
    line = shlex.join(map(str, [*tool.submit, *command]))
    (box.path / "jobs").write_text(count * f"{line} >/dev/null && echo >>taken\n")
    loop = box.spawn("sh", "jobs")
    with suppress(subprocess.TimeoutExpired):  # task-spooler blocks when its queue is full
        loop.wait(patience)
    loop.kill()
    return len((box.path / "taken").read_text())


def memory_mb(box: Sandbox) -> float:
    total = 0
    for process in box.processes():
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / MB


def long_queue(make: Callable[[Sandbox], Tool], count: int, targets: dict[str, float]) -> list[str]:
    with sandbox() as box:
        tool = make(box)
        first = seconds(box, *tool.submit, "true")
        if tool.pause:
            seconds(box, *tool.pause)
        each = [seconds(box, *tool.submit, "sleep", "3600") for _ in range(SUBMITS)]
        began = time.monotonic()
        taken = submit_all(box, tool, ["sleep", "3600"], count, LOOP_S)
        took = time.monotonic() - began
        time.sleep(SETTLE_S)
        memory = memory_mb(box)
        listing = statistics.median(seconds(box, *tool.listing) for _ in range(3))
    part = "" if taken == count else f", for only {taken:,}"
    return [
        against(1000 * first, None, 0, " ms"),
        against(1000 * statistics.median(each), targets.get("submit"), 0, " ms"),
        against(took, targets.get("file"), 2, " s") + part,
        against(memory, targets.get("memory"), 0, " MB") + part,
        against(listing, targets.get("list"), 2, " s") + part,
    ]


def short_jobs(make: Callable[[Sandbox], Tool], count: int, targets: dict[str, float]) -> str:
    with sandbox() as box:
        tool, log = make(box), box.path / "work.log"
        command = [str(workload.build_work(box)), str(log), "job", "0", str(JOB_S), "1"]
        ideal = count * JOB_S / len(box.cpus)
        began = time.monotonic()
        submit_all(box, tool, command, count, ideal)
        while len(pieces := workload.read_log(log)) < count:
            if time.monotonic() - began > 2 * ideal + 10:
                raise box.failure(f"only {len(pieces)} of {count} jobs ran")
            time.sleep(JOB_S)
    return against(
        (max(piece.end for piece in pieces) - began) / ideal, targets.get("ratio"), 3, "x"
    )


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("--lines", type=report.count, default=10_000, metavar="N", help="that wait")
    parser.add_argument("--jobs", type=report.count, default=200, metavar="N", help="that run")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    args = parser.parse_args(argv)
    columns = {}
    for name in args.tools:
        make, targets = TOOLS[name], TARGETS if name == "governor" else {}
        try:
            figures = long_queue(make, args.lines, targets)
            columns[name] = [*figures, short_jobs(make, args.jobs, targets)]
        except report.Unavailable as error:
            report.note(f"{name}: not measured: {error}")
    if not columns:
        raise report.Unavailable("no tool could be measured")
    names = [
        "the first submit, which starts the daemon",
        "a later submit",
        f"submitting {args.lines:,} lines",
        "memory while they wait",
        "listing the queue",
        f"{args.jobs} jobs of {JOB_S} s, over the ideal",
    ]
    rows = zip(names, *columns.values(), strict=True)
    report.show("The batch queue", ["", *columns], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
