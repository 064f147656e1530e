"""A program that grows, and what the tests of promise 9 do with it."""

import psutil

from tests.machine import is_frozen, lines, until

MIB = 2**20
# grow NAME MIB [MIB_PER_S]: holds that much until the file NAME.end exists. Options are variables.
GROW = """#!/usr/bin/env python
import os, signal, socket, sys, time
name, size, rate = sys.argv[1], int(sys.argv[2]), float((sys.argv[3:] or [400])[0])
option = os.environ.get
if option("LISTEN"):
    server = socket.create_server(("127.0.0.1", 0))
if option("ON_TERM"):
    signal.signal(signal.SIGTERM, lambda *_: eval(option("ON_TERM")))
open(f"{name}.pid", "w").write(f"{os.getpid()} ")
for _ in range(int(option("FORKS", 0))):
    if not os.fork():
        open(f"{name}.pid", "a").write(f"{os.getpid()} ")
        break
held = []
for _ in range(size):
    held.append(b"x" * 2**20)
    time.sleep(1 / rate)
open("log", "a").write(f"{name} ")
while not os.path.exists(f"{name}.end"):
    sum(range(10**5)) if option("BUSY") else time.sleep(0.05)
"""
LEAK = "./grow leak 900"


def start(machine, limit="300M", after="0.5s", more=""):
    machine.script("work/grow", "").write_text(GROW)
    config = f"end_runaway_after = '{after}'\n{more}"
    machine.start_daemon(config=f"memory_limit = '{limit}'\n{config}" if limit else config)


def shell(machine, script, **options):
    return machine.start("governor", "shell", "sh", "-c", script, **options)


def pid_of(machine, name):
    return int(until(lambda: lines(machine.work / f"{name}.pid"))[0])


def let_end(machine, *names):
    for name in names:
        (machine.work / f"{name}.end").touch()


def ended_for_memory(machine):
    return [entry for entry in machine.ask("history") if entry["outcome"] == "out of memory"]


def await_runaway(machine, name="leak"):
    pid = pid_of(machine, name)
    until(lambda: machine.jobs().get(pid, {}).get("cause") and is_frozen(pid), "a runaway")
    return pid


def size_of(pid):
    return psutil.Process(pid).memory_info().rss
