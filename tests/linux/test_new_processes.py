import os
import subprocess

import pytest

from governor.linux.new_processes import NewProcesses


@pytest.mark.parametrize("pause", [0, 99])
def test_a_process_is_found_once(pause):
    new = NewProcesses()
    assert os.getpid() in new.find(now=0)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in new.find(1, pause)
        assert {os.getpid(), child.pid}.isdisjoint(new.find(2, pause) + new.find(3, 0))
