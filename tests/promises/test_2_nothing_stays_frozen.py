import fcntl
import os
import shutil
import signal
import subprocess

import pytest

from governor.linux import sockets
from tests.conftest import need_cgroups, need_programs, need_root
from tests.machine import BURN, is_alive, is_frozen, kill_together, lines, makes_progress, until


@pytest.fixture
def stranded(machine):
    """A frozen job, a held one and a queued one. Call it to see that all three run to the end."""

    def strand(grace):
        machine.start_daemon("--grace", grace)
        held = machine.burner()
        machine.ask("freeze", held)
        frozen = machine.frozen_job()
        queued = machine.marker("queued")

        def all_run():
            assert machine.finish(queued) == [0]
            assert makes_progress(held.pid) and makes_progress(frozen.pid)
            assert lines(machine.log) == ["queued"]
            until(machine.is_clean)
            return True

        return all_run

    return strand


def guardian(machine):
    return machine.ask("status")["guardian"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_the_guardian_thaws_everything_when_the_daemon_dies_or_hangs(machine, stranded, number):
    all_run = stranded(grace=0.2)
    pid = guardian(machine)
    machine.daemon.send_signal(number)
    assert all_run()
    until(lambda: not is_alive(pid))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_guardian_is_replaced(machine, stranded, number):
    all_run = stranded(grace=0.2)
    _, first, understudy = machine.daemon_and_helpers()
    first.send_signal(number)
    until(lambda: guardian(machine) != first.pid and not is_alive(understudy.pid))
    machine.kill_daemon()
    assert all_run()


def test_term_to_both_daemon_and_guardian_ends_the_grace(machine, stranded):
    all_run = stranded(grace="1h")
    os.kill(guardian(machine), signal.SIGTERM)
    machine.kill_daemon(signal.SIGTERM)
    assert all_run()


def test_the_guardian_needs_no_spool(machine, stranded):
    all_run = stranded(grace=0.2)
    machine.daemon.send_signal(signal.SIGSTOP)
    shutil.rmtree(machine.spool)
    machine.kill_daemon()
    assert all_run()


def test_jobs_are_thawed_after_all_that_is_called_governor_is_killed(machine, stranded):
    all_run = stranded(grace=0.2)
    helpers = machine.daemon_and_helpers()
    named = [each for each in helpers if "governor" in " ".join(each.cmdline())]
    assert len(named) == 2
    kill_together(named)
    assert all_run()
    until(lambda: not any(is_alive(each.pid) for each in helpers))


def test_jobs_are_thawed_if_the_daemon_takes_longer_to_die_than_its_guardian(machine, stranded):
    all_run = stranded(grace=0.2)
    daemon, first, understudy = machine.daemon_and_helpers()
    daemon.suspend()  # as one that is waiting for a disk when SIGKILL comes
    pauses = understudy.num_ctx_switches().voluntary
    first.kill()
    until(lambda: understudy.num_ctx_switches().voluntary > pauses + 5, "it to keep looking")
    machine.kill_daemon()
    assert all_run()


def test_a_dying_daemon_that_still_has_the_lock_is_not_taken_for_a_new_one(machine, stranded):
    all_run = stranded(grace=0.2)
    daemon, first, _ = machine.daemon_and_helpers()
    daemon.suspend()
    first.suspend()
    machine.kill_daemon()
    with open(machine.spool / "lock") as lock:  # it has the daemon's pid in it
        fcntl.flock(lock, fcntl.LOCK_EX)
        first.resume()
        assert all_run()


@pytest.mark.parametrize("command", ["ctl thaw --all", "run true", "queue", "--version"])
def test_with_every_helper_killed_any_command_frees_the_jobs(machine, stranded, command):
    all_run = stranded(grace="1h")
    kill_together(machine.daemon_and_helpers())
    machine.governor(*command.split(), status=None)
    assert all_run()


def test_within_the_grace_a_command_leaves_the_queue_to_the_next_daemon(machine):
    machine.start_daemon("--grace", "1h", limit=0)
    job = machine.marker("ran")
    machine.daemon_and_helpers()
    machine.kill_daemon()
    machine.governor("run", "true")
    machine.refusal("queue")
    machine.start_daemon(limit=0)
    assert machine.state(job) == "queued"


def test_stop_thaws_everything_and_leaves_no_process(machine, stranded):
    all_run = stranded(grace="1h")
    pid = guardian(machine)
    machine.governor("ctl", "stop")
    assert machine.finish(machine.daemon) == [0]
    assert all_run()
    assert not is_alive(pid)


def test_a_guardian_keeps_off_another_daemons_jobs(machine):
    machine.start_daemon(limit=0)
    ours = machine.marker("ours")
    other = {"GOVERNOR_SPOOL": str(machine.directory / "other")}
    daemon = machine.start("governor", "daemon", "-L", 0, "--grace", 0, env=other)
    until(lambda: machine.governor("ctl", "status", env=other, status=None).returncode == 0)
    theirs = machine.start("governor", "run", "true", env=other)
    until(lambda: machine.json("queue", env=other))
    daemon.kill()
    assert machine.finish(theirs) == [0]
    assert machine.state(ours) == "queued"
    assert machine.freezer == "signal" or os.path.isdir(machine.jobs()[ours.pid]["cgroup"])


@pytest.mark.parametrize("policy", ["adaptive", "classic"])
def test_after_the_longest_wait_a_job_runs_unless_it_is_held(machine, policy):
    machine.start_daemon("--policy", policy, "-T", 0.1, limit=0)
    held, first, second = (machine.marker(name) for name in ("held", "first", "second"))
    machine.ask("freeze", held)
    machine.governor("ctl", "set", "-M", 0.1)
    assert machine.finish(first, second) == [0, 0]
    assert sorted(lines(machine.log)) == ["first", "second"]
    assert machine.state(held) == "held"


def test_a_deleted_spool_is_made_again(machine):
    machine.start_daemon(limit=0)
    job = machine.marker("ran")
    machine.daemon.send_signal(signal.SIGSTOP)
    shutil.rmtree(machine.spool)
    machine.daemon.send_signal(signal.SIGCONT)
    until(lambda: list(machine.spool.glob("jobs/[0-9]*")))
    machine.kill_daemon()
    machine.start_daemon(limit=0)
    assert machine.in_state("queued") == [job.pid]


@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_a_spool_that_takes_no_records_strands_nothing(machine, trouble):
    need_root()
    machine.spool.mkdir()
    machine.run("mount", "-t", "tmpfs", "-o", "size=256k,mode=755", "tmpfs", machine.spool)
    mounts = [machine.spool]
    try:
        machine.start_daemon(limit=0)
        before = machine.marker("before")
        if trouble == "full":
            machine.run("sh", "-c", f"cat /dev/zero > {machine.spool}/filler", status=1)
        else:
            machine.run(
                "mount", "--bind", "-o", "ro", machine.spool / "jobs", machine.spool / "jobs"
            )
            mounts.insert(0, machine.spool / "jobs")
        assert machine.finish(machine.marker("after")) == [0]
        assert machine.state(before) == "queued"
        machine.ask("thaw", before)
        assert machine.finish(before) == [0]
        assert lines(machine.log) == ["after", "before"]
    finally:
        for mount in mounts:
            machine.run("umount", "--lazy", mount)


def test_a_job_thawed_behind_our_back_is_frozen_again(machine):
    machine.start_daemon()
    job = machine.burner()
    machine.ask("freeze", job)
    if machine.freezer == "cgroup":
        with open(f"{machine.jobs()[job.pid]['cgroup']}/cgroup.freeze", "w") as file:
            file.write("0")
    else:
        job.send_signal(signal.SIGCONT)
    until(lambda: is_frozen(job.pid))
    machine.ask("thaw", job)
    assert makes_progress(job.pid)


def test_a_cgroup_that_was_removed_does_not_stall_the_rest(plain):
    need_cgroups()
    plain.start_daemon(limit=0)
    first, second = plain.marker("first"), plain.marker("second")
    (plain.cgroup / "cgroup.procs").write_text(str(first.pid))
    os.rmdir(plain.jobs()[first.pid]["cgroup"])
    plain.ask("set", limit=1000)
    assert plain.finish(first, second) == [0, 0]
    until(plain.is_clean)


def test_a_task_that_will_not_freeze_does_not_stall_the_rest(plain):
    need_root()
    need_cgroups()
    need_programs("mkfs.ext4", "fsfreeze")
    disk, image = plain.work / "disk", plain.work / "image"
    disk.mkdir()
    plain.run("truncate", "-s", "8M", image)
    plain.run("/sbin/mkfs.ext4", "-q", image)
    plain.run("mount", "-o", "loop", image, disk)
    plain.run("/sbin/fsfreeze", "--freeze", disk)  # a write now sleeps uninterruptibly
    try:
        plain.start_daemon()
        stuck = plain.submit("echo written > disk/file")
        until(lambda: "State:\tD" in open(f"/proc/{stuck.pid}/status").read())  # noqa: SIM115
        assert "when it leaves the kernel" in plain.refusal("ctl", "freeze", stuck.pid)
        assert plain.finish(plain.marker("other")) == [0]
    finally:
        plain.run("/sbin/fsfreeze", "--unfreeze", disk)
        plain.run("umount", "--lazy", disk)
    until(lambda: is_frozen(stuck.pid))


def test_a_shim_that_dies_before_it_is_answered_leaves_no_cgroup(plain):
    need_cgroups()
    plain.start_daemon(limit=0).send_signal(signal.SIGSTOP)
    job = plain.start("governor", "run", "true")
    until(lambda: sockets.of(job.pid))
    job.kill()
    job.wait()
    plain.daemon.send_signal(signal.SIGCONT)
    assert not plain.jobs() and until(plain.is_clean)


def test_a_daemon_that_a_job_has_started_does_not_freeze_itself(machine):
    machine.start_daemon()
    daemon = f"governor daemon --freezer {machine.freezer}"
    job = machine.submit(f"until [ -e go ]; do sleep 0.01; done; {daemon} & {BURN}")
    machine.kill_daemon()
    (machine.work / "go").touch()
    until(lambda: machine.governor("ctl", "status", status=None).returncode == 0)
    machine.ask("freeze", job)
    machine.ask("thaw", job)
    assert makes_progress(job.pid)


def test_the_longest_wait_overrides_a_rules_quota_under_classic(plain):
    plain.start_daemon("--policy", "classic", "-M", 0.1, "-T", 0.1, config="[[rule]]\nat_once = 1")
    plain.submit("sleep 1000")
    assert plain.finish(plain.marker("second")) == [0]


def test_a_shim_in_a_pid_namespace_leaves_no_cgroup(plain):
    need_root()
    need_cgroups()
    plain.start_daemon(limit=0)
    job = plain.start(
        "unshare",
        "-pf",
        "--mount-proc",
        "governor",
        "run",
        "cat",
        "/proc/self/cgroup",
        stdout=subprocess.PIPE,
        text=True,
    )
    [listed] = until(plain.jobs).values()
    plain.ask("thaw", listed["id"])
    assert os.path.basename(listed["cgroup"]) in job.communicate()[0]
    until(plain.is_clean)
