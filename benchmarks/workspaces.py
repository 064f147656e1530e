"""Workspaces: a favoured build's share, and the time that `hook`, `ps` and `rm --leftovers` take.

Four governed shells each run `make -j8` on real C++ for 40 s, and the first has `--weight 4`. Its
share is its compilers' part of the CPU time in `governor history`. The commands are timed beside a
bare Python and `ps aux`, with few commands and with many.
"""

import json
import statistics
import subprocess
import sys
import time
from collections import Counter

from benchmarks import product, report, workload
from benchmarks.product import Governor
from benchmarks.sandbox import Command, Sandbox, sandbox
from benchmarks.terminals import open_terminal, press_enter

WEIGHT, OTHERS, SECONDS, SOURCES = 4, 3, 40, 200
HOOK_TARGET_MS = 40
EVENT = json.dumps({"hook_event_name": "PostToolUse", "tool_response": "x" * 30_000}).encode()


def share(box: Sandbox, governor: Governor, weight: float) -> float:
    terminals = []
    for number in range(1 + OTHERS):
        (directory := box.path / f"project{number}").mkdir()
        commands = [workload.write_source(directory, n) for n in range(SOURCES)]
        workload.write_makefile(directory, commands)
        shell = governor.command, "shell", "--name", directory.name, "--"
        terminals.append(open_terminal(box, directory, ["make", "-j8"], inside=shell))
    governor("ctl", "set", "--workspace", "project0", "--weight", str(weight))
    for terminal in terminals:
        press_enter(terminal)
    time.sleep(SECONDS)
    used = Counter()
    for job in json.loads(governor("history", "--json"))["jobs"]:
        used[job["folder"]] += job["cpu"]
    return used[str(box.path / "project0")] / used.total()


def milliseconds(box: Sandbox, *command: Command, runs: int = 15) -> float:
    times = []
    for _ in range(runs):
        began = time.monotonic()
        process = box.spawn(*command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        process.communicate(EVENT)
        times.append(1000 * (time.monotonic() - began))
        box.check(process)
    return statistics.median(times)


def times(box: Sandbox, governor: Governor, count: int) -> list[str]:
    box.spawn(governor.command, "shell", "--", "sleep", "999")
    loop = f"for n in $(seq {count}); do sleep 999 & done >/dev/null"
    box.run(governor.command, "shell", "--", "sh", "-c", loop)
    box.wait_until(lambda: f"{count} leftovers" in governor("ps"), "the leftovers")
    python = milliseconds(box, sys.executable, "-c", "pass")
    hook = milliseconds(box, governor.command, "hook")
    ours, theirs = (
        milliseconds(box, *each, runs=5) for each in ([governor.command, "ps"], ["ps", "aux"])
    )
    removal = milliseconds(box, governor.command, "rm", "--leftovers", runs=1)
    return [
        f"{count:,}",
        f"{report.against(hook, HOOK_TARGET_MS, 0, ' ms')}, {hook / python:.1f} Python start-ups",
        f"{ours:.0f} ms, {ours / theirs:.0f} times `ps aux`",
        f"{removal:.0f} ms",
    ]


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    product.add_freezer_option(parser)
    args = parser.parse_args(argv)
    workload.need("c++", "g++")
    rows = []
    for count in (10, 2000):
        with sandbox(args.freezer) as box, (governor := product.install(box)).daemon():
            rows.append(times(box, governor, count))
    header = ["leftovers", "hook", "ps", "rm --leftovers"]
    report.show(f"Commands ({report.conditions(args.freezer)})", header, rows, args.markdown)
    rows = []
    for weight in (1, WEIGHT):
        with sandbox(args.freezer) as box, (governor := Governor(box)).daemon():
            got, due = share(box, governor, weight), weight / (weight + OTHERS)
        rows.append([str(weight), f"{due:.0%}", f"{got:.0%}"])
    report.show("A build beside three others", ["weight", "due", "got"], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
