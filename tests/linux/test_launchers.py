import os
import subprocess

import pytest

from governor.linux import launchers, proc


@pytest.mark.parametrize(
    ("env", "task"),
    [({"PMI_RANK": "3", "LOCAL_RANK": "1"}, "LOCAL_RANK=1 PMI_RANK=3"), ({"MY_PMI_RANK": "3"}, "")],
)
def test_a_process_below_a_rank_belongs_to_that_rank(env, task):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    script = "/bin/sh -c 'echo $$; read line'; :"
    with subprocess.Popen(["/bin/sh", "-c", script], env=env, **pipes) as rank:
        process = proc.find(int(rank.stdout.readline()))
        found = launchers.rank_of(process, list(proc.ancestors(process)))
    assert found == (os.getpid() if task else 0, task)


def test_what_a_child_has_written_counts_once_it_has_ended():
    before = proc.written(os.getpid())
    subprocess.run(["head", "-c", "2000000", "/dev/zero"], stdout=subprocess.DEVNULL, check=True)
    assert proc.written(os.getpid()) - before >= 2000000
