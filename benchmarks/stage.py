"""Plays one scene under one peer and measures it. `storms` describes the figures."""

import math
import os
import select
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import workload
from benchmarks.meter import Meter
from benchmarks.peers import Launch, Peer
from benchmarks.sandbox import Sandbox, sandbox
from benchmarks.scenes import Kind, Scene, Terminal
from benchmarks.terminals import Process, open_terminal, press_enter

SAMPLE_S = 0.05  # often enough for a plot, and too seldom to be load itself
OVERTIME_S = 12  # past the ideal; keeps a peer that stalls from holding up the table


@dataclass
class Run:
    figures: dict[str, float]
    timed_out: bool
    load: list[tuple[float, int]]  # seconds from the start, and tasks runnable then


@dataclass
class Window:
    """A terminal on the stage."""

    terminal: Terminal
    process: Process
    began: float = math.inf
    ended: float = math.inf


def play(scene: Scene, peer: Peer, freezer: str) -> Run:
    workload.need("make", "make")
    with sandbox(freezer) as box, peer(box, workload.build_work(box)) as launch:
        cores = len(box.cpus)
        windows = [_prepare(box, launch, n, t) for n, t in enumerate(scene.terminals)]
        foreground = [window for window in windows if window.terminal.foreground]
        keys_log = None if foreground else workload.start_editor(box)

        meter = Meter(box)
        began = time.monotonic()
        load = _perform(box, windows, scene.idle_s + scene.cpu_s / cores + OVERTIME_S)
        ended = time.monotonic()
        idle, others = meter.read()

        timed_out = any(window.ended == math.inf for window in windows)
        jobs = workload.read_log(box.path / "jobs.log")
        keys = workload.read_log(keys_log) if keys_log else []
        work = jobs + workload.read_log(box.path / "ungoverned.log")
        cpu_s = scene.cpu_s if timed_out else sum(piece.cpu for piece in work)
        ideal = scene.idle_s + (cpu_s + sum(key.cpu for key in keys)) / cores
        figures = {
            "time": (ended - began) / ideal,
            "started": workload.most_at_once(jobs),
            "idle": idle,
            "others": others,
        }
        if keys:
            figures["key"] = workload.slowdown(keys)
            figures["key95"] = workload.slowdown_p95(keys)
        if foreground:
            figures["fg"] = max(
                (min(w.ended, ended) - w.began) / (w.terminal.jobs * w.terminal.cpu_s)
                for w in foreground
            )
        return Run(figures, timed_out, load)


def _prepare(box: Sandbox, launch: Launch, number: int, terminal: Terminal) -> Window:
    directory = box.path / f"terminal{number}"
    directory.mkdir()
    program = f"{launch.job} ../jobs.log"
    if terminal.kind is Kind.UNGOVERNED:
        program = "foreground ../ungoverned.log"
    if terminal.kind is Kind.COMPILE:
        workload.need("c++", "g++")
        tasks = [f"exec {workload.write_source(directory, n)}" for n in range(terminal.jobs)]
    else:
        tasks = terminal.jobs * [f"job {terminal.wait_s} {terminal.cpu_s} {terminal.width}"]
    commands = [f"{program} {task}" for task in tasks]
    workload.write_makefile(directory, commands)
    (directory / "jobs.sh").write_text("\n".join(commands) + "\n")
    command = ("sh", "-e", "jobs.sh") if terminal.foreground else launch.build
    if terminal.kind is Kind.UNGOVERNED:
        return Window(terminal, open_terminal(box, directory, command))
    return Window(terminal, open_terminal(box, directory, command, launch.lowered, launch.shell))


def _perform(box: Sandbox, windows: list[Window], timeout_s: float) -> list[tuple[float, int]]:
    """Starts each terminal on its cue, and samples the load until all end or time is up."""
    due = sorted(windows, key=lambda window: window.terminal.after_s)
    running: dict[int, Window] = {}
    load = []
    began = time.monotonic()
    while (due or running) and (elapsed := time.monotonic() - began) < timeout_s:
        while due and due[0].terminal.after_s <= elapsed:
            window = due.pop(0)
            window.began = time.monotonic()
            press_enter(window.process)
            running[os.pidfd_open(window.process.pid)] = window
        load.append((time.monotonic() - began, _runnable()))
        for pidfd in select.select(list(running), [], [], SAMPLE_S)[0]:
            window = running.pop(pidfd)
            window.ended = time.monotonic()
            os.close(pidfd)
            box.check(window.process)
    for pidfd in running:
        os.close(pidfd)
    return load


def _runnable() -> int:
    """Tasks that want a core now, less the one that asks."""
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
