"""The batch queue, beside task-spooler and, if they are on PATH, gflow and pueue.

Each tool is given two CPUs and its own way to queue many commands: a file for the governor, an
array for gflow, and a loop for the others. For the long queue the CPUs are kept full,
or the jobs are held back. Memory is the proportional set size of all the tool's processes.

`benchmarks.sweeps` times the running of jobs.
"""

import shlex
import shutil
import socket
import statistics
import subprocess
import sys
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
LOOP_S = 3.0  # a tool that needs longer for the long queue is measured on what it took by then
SETTLE_S = 1.0
TARGETS = {"submit": 4, "file": 2, "memory": 100, "list": 1}

Many = Callable[[list[str], int], list[Command]]  # gives the command that queues another, N times


@dataclass
class Tool:
    many: Many | None = None
    submit: list[Command] | None = None
    listing: list[Command] | None = None
    pause: list[Command] | None = None


def from_file(box: Sandbox, *reader: Command) -> Many:
    def many(command: list[str], count: int) -> list[Command]:
        (box.path / "jobs").write_text(count * f"{shlex.join(command)}\n")
        return [*reader, "jobs"]

    return many


def governor(box: Sandbox) -> Tool:
    command = Governor(box).command
    return Tool(
        from_file(box, command, "submit", "--file"),
        [command, "submit"],
        [command, "queue"],
        [command, "ctl", "set", "-L", "0"],
    )


def task_spooler(box: Sandbox) -> Tool:
    tsp = workload.need("tsp", "task-spooler")
    box.env |= {"TS_SOCKET": str(box.path / "tsp.socket"), "TS_SLOTS": str(len(box.cpus))}
    return Tool(None, [tsp], [tsp])


def gflow(box: Sandbox) -> Tool:
    if not all(map(shutil.which, ("gflowd", "gbatch", "gqueue", "tmux"))):
        raise report.Unavailable("it needs tmux, and `pipx install runqd`")
    box.env.pop("TMUX", None)
    box.env["TMUX_TMPDIR"] = str(box.path)
    # A login shell would reset PATH, on which a job finds the command that reports its end.
    (box.path / ".tmux.conf").write_text("set -g default-command 'bash --norc'\n")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    box.run("gflowd", "init", "--yes", "--host", "127.0.0.1", "--port", str(port))
    box.spawn("gflowd")
    box.wait_until(lambda: box.spawn("gqueue").wait() == 0, "gflowd to answer")
    array = "gbatch", "--max-concurrent", str(len(box.cpus)), "--array"
    return Tool(
        lambda command, count: [*array, f"1-{count}", *command],
        ["gbatch", "--begin", "now+1h"],  # it has no limit on all jobs together
        ["gqueue"],
    )


def pueue(box: Sandbox) -> Tool:
    client, daemon = shutil.which("pueue"), shutil.which("pueued")
    if not (client and daemon):
        raise report.Unavailable("it is not on PATH; `cargo install pueue` installs it")
    box.spawn(daemon)
    slots = client, "parallel", str(len(box.cpus))
    box.wait_until(lambda: box.spawn(*slots).wait() == 0, "pueued to answer")
    return Tool(None, [client, "add", "--"], [client, "status"])


TOOLS = {
    "task-spooler": task_spooler,
    "governor": governor,
    "gflow": gflow,
    "pueue": pueue,
}


def seconds(box: Sandbox, *command: Command) -> float:
    began = time.monotonic()
    process = box.spawn(*command, stdout=subprocess.DEVNULL)
    process.wait()  # with a timeout it would poll, and blur the time
    took = time.monotonic() - began
    box.check(process)
    return took


def start_submitting(
    box: Sandbox, tool: Tool, command: list[str], count: int
) -> "subprocess.Popen[bytes]":
    """Queue a command many times. A loop adds a line to the file `taken` for each."""
    if tool.many:
        return box.spawn(*tool.many(command, count), stdout=subprocess.DEVNULL)
    (box.path / "taken").write_text("")
    line = shlex.join(map(str, [*tool.submit, *command]))
    (box.path / "jobs").write_text(count * f"{line} >/dev/null && echo >>taken\n")
    return box.spawn("sh", "jobs")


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
        submit, python = [*tool.submit, "sleep", "3600"], [sys.executable, "-c", "pass"]
        pairs = [(seconds(box, *submit), seconds(box, *python)) for _ in range(SUBMITS)]
        later, bare = map(statistics.median, zip(*pairs, strict=True))
        began = time.monotonic()
        submitting = start_submitting(box, tool, ["sleep", "3600"], count)
        with suppress(subprocess.TimeoutExpired):  # task-spooler blocks when its queue is full
            submitting.wait(None if tool.many else LOOP_S)
        took = time.monotonic() - began
        if tool.many:
            taken = 0 if submitting.returncode else count
        else:
            submitting.kill()
            taken = len((box.path / "taken").read_text())
        time.sleep(SETTLE_S)
        memory = memory_mb(box)
        listing = statistics.median(seconds(box, *tool.listing) for _ in range(3))
    if not taken:
        figures = 1000 * first, 1000 * later
        return [*(f"{ms:.0f} ms" for ms in figures), f"{later / bare:.1f}x", "refused", "-", "-"]
    part = "" if taken == count else f", for only {taken:,}"
    return [
        against(1000 * first, None, 0, " ms"),
        against(1000 * later, None, 0, " ms"),
        against(later / bare, targets.get("submit"), 1, "x"),
        against(took, targets.get("file"), 2, " s") + part,
        against(memory, targets.get("memory"), 0, " MB") + part,
        against(listing, targets.get("list"), 2, " s") + part,
    ]


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("--lines", type=report.count, default=10_000, metavar="N", help="that wait")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    args = parser.parse_args(argv)
    columns = {}
    for name in (name for name in TOOLS if name in args.tools):
        try:
            columns[name] = long_queue(
                TOOLS[name], args.lines, TARGETS if name == "governor" else {}
            )
        except report.Unavailable as error:
            report.note(f"{name}: not measured: {error}")
    if not columns:
        raise report.Unavailable("no tool could be measured")
    names = [
        "the first submit, which starts the daemon",
        "a later submit",
        "  over a bare Python start",
        f"submitting {args.lines:,} lines",
        "memory while they wait",
        "listing the queue",
    ]
    rows = zip(names, *columns.values(), strict=True)
    report.show("The batch queue", ["", *columns], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
