import os
import signal
import sys

import psutil
import pytest

from governor.linux import sockets
from tests.conftest import need_cgroups, need_programs, need_root
from tests.machine import BURN, is_frozen, lines, makes_progress, until


def test_a_pipeline_finishes_at_a_limit_of_one(machine):
    machine.wrap("head", "gzip", "wc")
    machine.start_daemon(limit=1)
    result = machine.run("sh", "-c", "head -c 5000000 /dev/urandom | gzip | gzip -d | wc -c")
    assert result.stdout == "5000000\n"


def test_a_wrapped_make_that_calls_wrapped_compilers_finishes(machine):
    need_programs("make", "cc")
    for name in "abc":
        (machine.work / f"{name}.c").write_text(f"int {name};")
    machine.wrap("make", "cc")
    machine.start_daemon(limit=1)
    machine.run("make", "-j3", "a.o", "b.o", "c.o")
    assert len(list(machine.work.glob("*.o"))) == 3
    until(machine.is_clean)


def test_an_inner_job_has_the_outer_ones_place_and_a_cgroup_beside_it(machine):
    machine.start_daemon(limit=0)
    for name in ("next", "go"):
        os.mkfifo(machine.work / name)
    # One build, or shares would decide the order. Only its outer job ties the inner one to it.
    script = 'governor run sh -c "$0" & read line < next; governor run echo later; :'
    machine.start("sh", "-c", script, "read line < go; setsid governor run true; :")
    [outer] = until(machine.jobs)
    machine.ask("thaw", outer)
    (machine.work / "next").write_text("\n")
    [later] = until(lambda: machine.in_state("queued"))
    (machine.work / "go").write_text("\n")
    until(lambda: machine.in_state("queued")[1:] == [later])
    inner = machine.in_state("queued")[0]
    jobs = machine.jobs()
    assert jobs[inner]["build"] == jobs[outer]["build"]
    if machine.freezer == "cgroup":
        assert os.path.dirname(jobs[inner]["cgroup"]) == os.path.dirname(jobs[outer]["cgroup"])


def test_a_hold_or_removal_of_the_outer_job_applies_to_the_inner(machine):
    machine.start_daemon()
    outer = machine.submit(f"governor run sh -c ': > began; {BURN}'; :")
    until((machine.work / "began").exists)
    [inner] = set(machine.jobs()) - {outer.pid}
    machine.ask("freeze", outer)
    assert is_frozen(inner) and machine.state(inner) == "held"
    machine.ask("thaw", outer)
    assert makes_progress(inner)
    machine.ask("rm", outer)
    assert machine.jobs() == {}


LOCKERS = {
    "flock": "import fcntl; f = open('lock', 'w'); fcntl.flock(f, fcntl.LOCK_EX)",
    "posix": "import fcntl; f = open('lock', 'w'); fcntl.lockf(f, fcntl.LOCK_EX)",
    "ofd": "import fcntl; f = open('lock', 'w');"
    f"fcntl.fcntl(f, fcntl.F_OFD_SETLKW, fcntl.F_WRLCK.to_bytes(2, '{sys.byteorder}') + bytes(30))",
}


@pytest.mark.parametrize("kind", LOCKERS)
def test_a_frozen_job_is_thawed_when_something_waits_for_its_lock(machine, kind):
    machine.allow_freezing()
    machine.start_daemon()
    work = f"{LOCKERS[kind]}\nimport os\nopen('locked', 'w')\nwhile not os.path.exists('end'): pass"
    holder = machine.submit('python -c "$0"', work)
    until((machine.work / "locked").exists)
    machine.ask("thaw", machine.burner())
    machine.ask("set", limit=0)
    until(lambda: machine.state(holder) == "frozen" and is_frozen(holder.pid))
    (machine.work / "end").touch()
    machine.run("python", "-c", LOCKERS[kind])
    assert machine.finish(holder) == [0]


@pytest.mark.parametrize("ending", ["exits", "is killed while held"])
def test_a_server_that_a_job_leaves_behind_is_never_left_frozen(machine, ending):
    machine.start_daemon()
    job = machine.submit(
        f"setsid sh -c 'echo $$ > log; {BURN}' & until [ -e end ]; do sleep 0.01; done"
    )
    server = int(until(lambda: lines(machine.log))[0])
    if ending == "exits":
        (machine.work / "end").touch()
    else:
        machine.ask("freeze", job)
        assert is_frozen(server)
        job.send_signal(signal.SIGKILL)
    until(machine.is_clean)
    assert makes_progress(server)


def test_a_lock_that_a_whole_build_has_inherited_thaws_its_jobs_one_at_a_time(machine):
    machine.allow_freezing()
    machine.start_daemon()
    machine.ask("thaw", pinned := machine.burner())
    job = "governor run sh -c 'echo $$ >> log; until [ -e end ]; do :; done' &"
    build = machine.start("flock", "lock", "sh", "-c", f"{job} {job} {job} wait")
    until(lambda: len(lines(machine.log)) == 3)
    machine.ask("set", limit=0)
    until(lambda: len(machine.in_state("frozen")) == 3)
    pinned.kill()
    waiter = machine.start("flock", "lock", "true")
    until(lambda: len(machine.in_state("frozen")) < 3 and not machine.state(pinned))
    assert len(machine.in_state("frozen")) == 2
    (machine.work / "end").touch()
    assert machine.finish(build, waiter) == [0, 0]


def test_in_a_pid_namespace_a_scripts_lock_is_seen(plain):
    need_root()
    need_programs("flock", "unshare")
    plain.config.write_text("freeze_after = 0")
    holder = "exec 9> lock; flock 9; : > locked; until [ -e end ]; do :; done"
    script = f"""
        governor daemon -L 1000 --freezer signal --config {plain.config} &
        until governor ctl status; do sleep 0.1; done
        governor run sh -c '{BURN}' & pinned=$!
        until governor ctl thaw $pinned; do sleep 0.1; done
        governor run sh -c '{holder}' &
        until [ -e locked ]; do sleep 0.1; done
        governor ctl set -L 0
        until governor queue | grep frozen; do sleep 0.1; done
        : > end
        flock lock echo obtained
    """
    result = plain.run("unshare", "-pf", "--mount-proc", "--kill-child", "sh", "-c", script)
    assert result.stdout.endswith("obtained\n")


def test_a_job_runs_although_the_outer_one_was_frozen_as_its_shim_was_answered(plain):
    need_cgroups()
    plain.allow_freezing()
    daemon = plain.start_daemon()
    os.mkfifo(plain.work / "go")
    outer = plain.burner("(read line < go; exec governor run touch done) & echo $! > log")
    shim = psutil.Process(int(*lines(plain.log)))
    daemon.send_signal(signal.SIGSTOP)
    (plain.work / "go").write_text("\n")
    until(lambda: sockets.of(shim.pid) and shim.status() == psutil.STATUS_SLEEPING, "its request")
    shim.suspend()
    daemon.send_signal(signal.SIGCONT)
    until(lambda: plain.state(shim) == "running")
    plain.ask("thaw", shim)
    plain.ask("set", limit=0)
    until(lambda: is_frozen(outer.pid))
    shim.resume()
    until((plain.work / "done").exists)
    assert plain.state(outer) == "frozen"
