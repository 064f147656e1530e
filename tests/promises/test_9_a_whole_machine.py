"""Promise 9 where a whole machine runs out of memory: in a guest of 1 GiB, without root."""

import shlex
from textwrap import dedent

import pytest

from benchmarks import guest
from benchmarks.report import Unavailable
from tests.conftest import need

RUN = "user governor-run python3"
LEAK = f"{RUN} $PROGRAMS/leak.py 2000 200"
KILLED, TERMINATED = 128 + 9, 128 + 15

pytestmark = pytest.mark.xdist_group("guest")  # so that it is booted once


def python(script):
    return f"-c {shlex.quote(dedent(script))}"


@pytest.fixture(scope="module")
def booted(prefix):
    try:
        with guest.boot() as machine:
            machine.add_user(prefix / "bin")
            machine.run("export GOVERNOR_SPOOL=/dev/shm/spool; user governor daemon >/dev/null &")
            machine.run("until [ -e $GOVERNOR_SPOOL/list ]; do sleep 0.2; done")
            yield machine
    except Unavailable as reason:
        need(False, str(reason))


@pytest.fixture
def small(booted):
    booted.run("cleanup=:")
    yield booted
    booted.run('eval "$cleanup"; swapoff -a')
    assert "Traceback" not in booted.run("cat $GOVERNOR_SPOOL/errors")


def start_editor(machine, mebibytes):
    """Start a program that is no job. The shell's $editor is its pid."""
    machine.run(
        f"python3 $PROGRAMS/leak.py {mebibytes} 1 {mebibytes} >editor.out & editor=$!\n"
        'cleanup="$cleanup; kill $editor; wait $editor; rm editor.out"\n'
        "until [ -s editor.out ]; do sleep 0.1; done"
    )


def assert_only_the_leak_dies(machine):
    status, said = machine.attempt(LEAK)
    machine.run("kill -0 $editor")
    assert status == KILLED and "is frozen. It had grown to" in said, said


def test_memory_that_the_kernel_finds_only_under_pressure_can_be_used(small):
    assert "is frozen" in small.run(f"{RUN} $PROGRAMS/fits/huge_pages.py 500 600")


def test_a_leak_dies_and_not_a_bigger_editor(small):
    start_editor(small, 550)
    assert_only_the_leak_dies(small)


def test_a_leak_is_caught_where_memavailable_is_too_high(small):
    pin = """
        import os
        open("/run/pinned/file", "w").close()
        for number in range(200_000):
            os.link("/run/pinned/file", f"/run/pinned/{number:0255}")
    """
    small.run("mkdir /run/pinned; mount -t tmpfs -o nr_inodes=0 none /run/pinned")
    small.run(f"cleanup='umount /run/pinned'; python3 {python(pin)}")
    assert int(small.run("grep SReclaimable /proc/meminfo").split()[1]) > 130 * 1024
    start_editor(small, 450)
    assert small.attempt(LEAK)[0] == KILLED
    small.run("kill -0 $editor")


def test_a_leak_swaps_out_its_own_pages_and_not_the_editors(small):
    small.run(f"swapon {guest.SWAP}")
    start_editor(small, 400)
    assert_only_the_leak_dies(small)
    assert int(small.run("grep VmSwap /proc/$editor/status").split()[1]) < 10 * 1024


def test_memory_high_goes_for_good_once_it_does_not_help(small):
    grow = """
        import itertools, time
        cgroup = open("/proc/self/cgroup").read().strip().removeprefix("0::")
        held, limits = [], []
        while len(held) < 840:
            held.append(b"x" * 2**20)
            limits.append(open(f"/sys/fs/cgroup{cgroup}/memory.high").read() != "max\\n")
            time.sleep(0.003)
        print(*(is_set for is_set, _ in itertools.groupby(limits)))
    """
    small.run(f"swapon {guest.SWAP}; sysctl -q vm.swappiness=0; cleanup='sysctl vm.swappiness=60'")
    assert small.run(f"{RUN} {python(grow)}").splitlines()[-1] == "False True False"


def test_where_the_kernel_would_kill_a_whole_cgroup_only_the_leak_is_ended(small):
    small.run(
        "pod=/sys/fs/cgroup/pod; mkdir $pod; chown nobody $pod $pod/cgroup.procs\n"
        "echo 200M >$pod/memory.max; echo 1 >$pod/memory.oom.group"
    )
    inside = f"echo 0 >$pod/cgroup.procs; {LEAK}; echo status $?"
    assert small.run(f"({inside})").endswith(f"status {TERMINATED}")


def test_a_file_in_a_tmpfs_counts_as_its_writers_memory(small):
    write = """
        import time
        with open("/dev/shm/big", "wb") as file:
            for _ in range(300):
                file.write(bytes(2**20))
                time.sleep(0.01)
    """
    small.run("cleanup='rm /dev/shm/big'")
    status, said = small.attempt(f"user governor run --max-memory 50M python3 {python(write)}")
    assert status == TERMINATED and "its limit was 50 MiB" in said


def test_a_user_can_undo_roots_aim(small):
    aim = """
        import subprocess
        from governor.linux import proc
        from governor.memory import oom_score
        undo = "read go; cat /proc/$$/oom_score_adj; echo 0 >/proc/$$/oom_score_adj"
        job = subprocess.Popen(["sh", "-c", undo], user="nobody", stdin=subprocess.PIPE)
        oom_score.raise_for([(job.pid, proc.find(job.pid).start, 0)])
        job.communicate(b"\\n")
        raise SystemExit(job.returncode)
    """
    assert int(small.run(f"python3 {python(aim)}")) > 0


def test_memory_in_a_balloon_can_be_used(small):
    small.shrink_to(520)
    try:
        assert "is frozen" in small.run(f"{RUN} $PROGRAMS/grow.py 550 200 0")
    finally:
        small.shrink_to(guest.MEMORY_MIB)
