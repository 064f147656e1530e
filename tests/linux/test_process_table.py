import os
import subprocess

from governor.linux.process_table import ProcessTable, Reader


def test_each_reader_is_told_of_a_process_once_whoever_finds_it():
    table = ProcessTable()
    first, second = Reader(table), Reader(table)
    assert os.getpid() in first.new(now=0, scan_every=0)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in first.new(now=1)
        assert {os.getpid(), child.pid} <= set(second.new(now=1))
        assert child.pid not in first.new(now=2, scan_every=0) + second.new(now=2)
    assert child.pid not in table.all(now=3)
