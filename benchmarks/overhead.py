"""What the governor adds to one command, with a daemon running and the machine idle.

It measures a wheel installed in a new venv. The commands take turns, and each figure is a median
from spawn to exit. Calls are made back to back and then a second apart, because joining a cgroup
is slower on a kernel that has been idle; the join is also timed alone. Each call has a new Unix
session, so it is always the first job of its terminal.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

from benchmarks import report
from benchmarks.product import install
from benchmarks.sandbox import Command, Sandbox, sandbox

TARGET_RATIO = 1.5
TARGET_ANSWER_MS = 150
ANSWER_ROUNDS = 15
BASELINES = {"wrapped true": "python -IS -c pass", "governor run true": "python -c pass"}
JOIN = """
import os, sys, time
began = time.perf_counter()
os.mkdir(sys.argv[1])
os.write(os.open(sys.argv[1] + "/cgroup.procs", os.O_WRONLY), b"0")
print(time.perf_counter() - began)
"""

Probe = Callable[[], float]


def time_command(box: Sandbox, *command: Command) -> float:
    """Uses the barest way to start a program, since its cost would flatter the ratios."""
    silence = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    began = time.perf_counter()
    pid = os.posix_spawn(command[0], command, box.env, file_actions=silence, setsid=True)
    _, status = os.waitpid(pid, 0)
    took = time.perf_counter() - began
    if status:
        raise box.failure(f"{command[0]} ended with status {os.waitstatus_to_exitcode(status)}")
    return took


def time_join(box: Sandbox) -> float:
    """Uses a new process with one thread, like a shim. Moving one with more is far slower."""
    assert box.cgroup
    cgroup = box.cgroup / "join"
    took = float(box.run(sys.executable, "-ISc", JOIN, cgroup))
    cgroup.rmdir()
    return took


def medians_ms(probes: dict[str, Probe], rounds: int, pause_s: float = 0) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in probes}
    for _ in range(rounds):
        for name, probe in probes.items():
            time.sleep(pause_s)
            times[name].append(probe())
    return {name: 1000 * statistics.median(taken) for name, taken in times.items()}


def cells(name: str, ms: dict[str, float]) -> list[str]:
    ratio = (
        report.against(ms[name] / ms[BASELINES[name]], TARGET_RATIO) if name in BASELINES else ""
    )
    return [f"{ms[name]:.2f} ms", ratio]


def main(argv: list[str]) -> None:
    parser = report.options(__doc__)
    parser.add_argument("--rounds", type=report.count, default=200, help="back to back")
    parser.add_argument("--slow-rounds", type=report.count, default=7, help="a second apart")
    args = parser.parse_args(argv)

    with sandbox() as box:
        governor = install(box)
        shim = governor.wrap("true")
        shim_python = shim.read_text().removeprefix("#!").split()[0]
        timed = partial(partial, time_command, box)
        starts = {
            "python -IS -c pass": timed(shim_python, "-IS", "-c", "pass"),
            "wrapped true": timed(shim),
            "python -c pass": timed(governor.command.with_name("python"), "-c", "pass"),
            "governor run true": timed(governor.command, "run", "true"),
        }
        if box.cgroup:
            starts["making and joining a cgroup"] = partial(time_join, box)
        questions = {
            "governor queue": timed(governor.command, "queue"),
            "governor ctl status": timed(governor.command, "ctl", "status"),
        }
        with governor.daemon():
            freezer = governor.status()["freezer"]
            paces = medians_ms(starts, args.rounds), medians_ms(starts, args.slow_rounds, 1)
            answers = medians_ms(questions, ANSWER_ROUNDS)

    report.show(
        f"Starting a command (freezer: {freezer})",
        ["", "back to back", "ratio", "a second apart", "ratio"],
        [[name, *(cell for ms in paces for cell in cells(name, ms))] for name in starts],
        args.markdown,
    )
    rows = [[name, report.against(ms, TARGET_ANSWER_MS, 0, " ms")] for name, ms in answers.items()]
    report.show("Asking the daemon", ["", "time"], rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
