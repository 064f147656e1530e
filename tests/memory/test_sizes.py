"""A job's size is what it really holds."""

import signal

import pytest

from benchmarks.workload import PROGRAMS
from tests.machine import until

MIB = 2**20
COPY_ON_WRITE = """
import os, time
held = bytearray(b"x") * 150 * 2**20
for _ in range(6):
    if not os.fork():
        time.sleep(0.5)
        for start in range(0, len(held), 2**20):
            held[start : start + 2**20 : 4096] = bytes(256)
            time.sleep(0.01)
        break
time.sleep(999)
"""


@pytest.mark.parametrize(
    ("program", "size"), [("real/pool.py 300 8", 300), ("fits/lazy_free.py 150 6", 150)]
)
def test_shared_pages_count_once_and_lazily_freed_ones_not_at_all(machine, program, size):
    machine.start_daemon()
    name, *arguments = program.split()
    machine.governor("run", "--max-memory", "500M", "python", PROGRAMS / name, *arguments)
    [entry] = until(lambda: machine.ask("history"))
    assert 0.9 * size * MIB < entry["peak_memory"] < 500 * MIB


def test_growth_by_copy_on_write_is_seen_in_time(machine):
    machine.start_daemon()
    limited = "run", "--max-memory", "400M", "python", "-c", COPY_ON_WRITE
    ended = machine.governor(*limited, status=-signal.SIGTERM)
    assert "its limit was 400 MiB" in ended.stderr
    assert until(lambda: machine.ask("history"))[0]["peak_memory"] < 700 * MIB  # of 1,050
