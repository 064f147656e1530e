"""What `governor install --user` costs on an idle desktop, with every helper of the daemon's.

A user that nothing else has keeps 300 processes asleep in a terminal. One more stands for a
browser and a status bar: it uses 1% of a core, starts two threads a second, and a program every 5.

Two more cases show whether the cost grows with what sleeps: 5,000 processes under `memory_limit`,
and a job that sleeps with 19,000 sockets open. In the last ones, a job computes all the time.
"""

import json
import os
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks import product, report
from benchmarks.report import Unavailable
from benchmarks.sandbox import sandbox

SETTLE_S = 20
MEASURE_S = 20
TARGET_PERCENT, BUSY_TARGET_PERCENT = 0.2, 1.0
FIRST_OWN_USER = 1_900_000_000
DESKTOP = """
import itertools, os, pty, subprocess, sys, threading, time
if pty.fork()[0]:
    os.wait()
sleepers = [subprocess.Popen(["sleep", "999"]) for _ in range(int(sys.argv[1]))]
for n in itertools.count():
    threading.Thread(target=time.sleep, args=[0.1]).start()
    end = time.process_time() + 0.005
    while time.process_time() < end: pass
    if n % 10 == 0:
        subprocess.run("true")
    time.sleep(0.5)
"""
SOCKETS = """
import resource, socket, time
resource.setrlimit(resource.RLIMIT_NOFILE, (20000, 20000))
held = [socket.socketpair() for _ in range(9500)]
time.sleep(999)
"""
STEADY = "held = b'x' * 2**28\nwhile True: pass"
CASES = {  # sleepers, the config, a job, and the command that starts it
    "300 sleepers": (300, "", "", ""),
    "5,000 sleepers, under a memory_limit": (5000, "memory_limit = '8G'", "", ""),
    "300 sleepers, and a job with 19,000 sockets": (300, "freeze_after = 1", SOCKETS, "run"),
    "300 sleepers, and a steady job": (300, "", STEADY, "run"),
    "300 sleepers, and a steady heavy job": (300, "", STEADY, "shell"),
    "300 sleepers, and a steady batch job": (300, "", STEADY, "submit"),
}


def cpu_s(processes: list[psutil.Process]) -> float:
    """Reads the scheduler's count, since the usual one has steps of 10 ms."""
    files = (file for p in processes for file in Path(f"/proc/{p.pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def measure(sleepers: int, config: str, job: str, command: str) -> list[str]:
    with sandbox() as box:
        governor, uid = product.install(box), FIRST_OWN_USER + os.getpid()
        spool = Path(box.env.pop("GOVERNOR_SPOOL"))
        for directory in (box.path, spool.parent):
            os.chown(directory, uid, uid)
        user = "setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"
        python = governor.command.with_name("python")
        desktop = box.spawn(*user, python, "-c", DESKTOP, str(sleepers), stdout=subprocess.DEVNULL)
        below = psutil.Process(desktop.pid).children
        box.wait_until(lambda: len(below(recursive=True)) > sleepers, "the sleepers")
        box.run(*user, governor.command, "install", "--user")
        Path(box.env["XDG_CONFIG_HOME"], "governor/config.toml").write_text(config)
        box.run(*user, governor.command, "ctl", "reload")
        if job:
            box.spawn(*user, governor.command, command, python, "-c", job)
        status = json.loads(box.run(*user, governor.command, "status", "--json"))
        daemon = psutil.Process(status["pid"])
        family = [daemon, *daemon.children(recursive=True)]
        time.sleep(SETTLE_S)
        before = cpu_s(family)
        time.sleep(MEASURE_S)
        percent = 100 * (cpu_s(family) - before) / MEASURE_S
        memory = sum(each.memory_full_info().pss for each in family) / 2**20
        return [
            status["watch"],
            report.against(
                percent, BUSY_TARGET_PERCENT if job == STEADY else TARGET_PERCENT, 2, "%"
            ),
            f"{memory:.0f} MiB",
        ]


def main(argv: list[str]) -> None:
    args = report.options(__doc__).parse_args(argv)
    if os.geteuid() != 0:
        raise Unavailable("it takes root to be a user of one's own")
    heads = ["", "hears of programs by", "share of a core", "memory"]
    rows = [[name, *measure(*case)] for name, case in CASES.items()]
    report.show("An idle desktop", heads, rows, args.markdown)


if __name__ == "__main__":
    report.launch(main)
