import os
import subprocess

import pytest

from governor.linux.new_processes import NewProcesses


@pytest.mark.parametrize("scan_every", [0, 99])
def test_a_process_is_found_once(scan_every):
    new = NewProcesses()
    assert os.getpid() in new.find(now=0)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in new.find(1, scan_every)
        assert {os.getpid(), child.pid}.isdisjoint(new.find(2, scan_every) + new.find(3, 0))
