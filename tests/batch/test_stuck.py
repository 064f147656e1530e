"""Nothing that goes wrong with one job or one command stops the rest of the queue."""

import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.batch.conftest import GATE
from tests.conftest import need_cgroups, need_programs, need_root
from tests.machine import PATIENCE_S, ROOMY, is_frozen, is_stopped, lines, until

# Stands for any command that is caught inside a transaction.
LOCKER = """if True:
    import os, time
    from governor.batch.store import directory, lock_holders, store
    lock_holders.accept_nudges()
    with store.opened(directory.Directory()) as jobs, jobs.transaction():
        open("locked", "w").close()
        while not os.path.exists("unlock"):
            time.sleep(0.01)
    time.sleep(1000)
"""


@pytest.mark.parametrize("number", [signal.SIGTSTP, signal.SIGSTOP], ids=["Ctrl-Z", "SIGSTOP"])
def test_a_stopped_command_gives_up_the_store_and_stays_stopped(plain, queue, number):
    plain.start_daemon()
    queue("wait", queue.submit("true"))
    locker = plain.start("python", "-c", LOCKER, start_new_session=False, process_group=0)
    until((plain.work / "locked").exists)
    locker.send_signal(number)
    until(lambda: number == signal.SIGTSTP or is_stopped(locker.pid))
    (plain.work / "unlock").touch()
    queue("wait", queue.submit("true"))
    until(lambda: is_stopped(locker.pid))


def test_a_job_that_is_held_inside_a_command_gives_up_the_store(machine, queue):
    machine.start_daemon()
    queue("submit", "python", "-c", LOCKER)
    until((machine.work / "locked").exists)
    [pid] = machine.jobs()
    machine.ask("freeze", pid)
    (machine.work / "unlock").touch()
    queue("wait", queue.submit("true"))
    until(lambda: is_frozen(pid))
    assert machine.state(pid) == "held"


def test_a_stopped_runner_is_continued(plain, queue):
    plain.start_daemon()
    queue.submit(GATE)
    os.kill(runner := queue.runner(), signal.SIGSTOP)
    queue("wait", queue.submit("true"))
    assert queue.runners() == [runner]


def test_a_frozen_runner_is_replaced_and_leaves_when_it_is_thawed(plain, queue):
    need_cgroups()
    plain.start_daemon()
    queue.submit(GATE)
    queue.pid("b1", "running")
    (frozen := plain.cgroup / "frozen").mkdir()
    (frozen / "cgroup.procs").write_text(str(runner := queue.runner()))
    with closing(sqlite3.connect(queue.directory.database, PATIENCE_S)) as connection:
        connection.execute("BEGIN EXCLUSIVE")  # no daemon could thaw this cgroup to free a lock
        (frozen / "cgroup.freeze").write_text("1")
        until(lambda: is_frozen(runner))
    queue("wait", queue.submit("true"))
    (frozen / "cgroup.freeze").write_text("0")
    until(lambda: not lines(frozen / "cgroup.procs"))


def test_jobs_that_wait_for_a_rule_do_not_block_the_rest(plain, queue):
    plain.start_daemon(config="[[rule]]\nprogram = 'sh'\nat_once = 1")
    queue.submit_lines(*[GATE] * 100)
    queue("wait", queue("submit", "true").strip())
    assert len([job for job in queue.listed().values() if job["pid"]]) == 1


def test_a_small_job_passes_big_ones_that_wait_for_memory(plain, queue):
    plain.start_daemon()
    (plain.work / "jobs").write_text("sleep 1000\n" * 30)
    queue("submit", "--memory", plain.ask("status")["memory_free"] * 2 // 3, "--file", "jobs")
    queue("wait", queue.submit("true", "--memory", "10M"))
    until(lambda: "memory" in queue.listed()["b4"]["reason"])


def test_jobs_that_an_admin_holds_do_not_block_the_rest(plain, queue):
    plain.start_daemon(limit=0)
    ids = queue.submit_lines(*["true"] * 5)
    plain.ask("freeze", *(queue.pid(id_, "queued") for id_ in ids[:4]))
    plain.ask("set", limit=ROOMY)
    queue("wait", "b5")


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE submissions SET options = 'x' WHERE id = 2",
        "UPDATE submissions SET context = x'ff' WHERE id = 2",
        "DELETE FROM submissions WHERE id = 2",
        "UPDATE jobs SET command = 7 WHERE id = 2",
        "UPDATE jobs SET state = 'qveued' WHERE id = 2",
        "UPDATE jobs SET state = 'failed', result = '{' WHERE id = 2",
    ],
)
def test_a_damaged_row_fails_alone(plain, queue, damage):
    plain.start_daemon()
    lock = queue.take_post()
    for n in range(3):
        queue.submit(f"echo {n} >> log")
    with closing(sqlite3.connect(queue.directory.database)) as connection, connection:
        connection.execute(damage)
    os.close(lock)
    assert "b2 failed: its record in the store is damaged" in queue.refusal("wait")
    assert sorted(lines(plain.log)) == ["0", "2"]
    assert queue.json("clean") == {"jobs": 3}


def test_a_damaged_store_is_named_and_a_new_one_keeps_the_old_logs(plain, queue):
    plain.start_daemon()
    queue.submit(f"echo old; {GATE}")
    until(lambda: queue("log", "b1"))
    with queue.directory.database.open("r+b") as file:
        file.write(b"garbage" * 100)
    assert "jobs.db is damaged" in queue.refusal("submit", "true")
    queue.directory.database.rename(plain.work / "damaged")
    assert queue.submit("true") == "b2"
    queue("wait")
    assert queue.directory.output(1).read_text() == "old\n"


def test_rm_and_clean_free_a_disk_that_a_job_has_filled(plain, queue):
    need_root()
    need_programs("unshare", "mount")
    plain.start_daemon()
    script = f"""
        set -e; mkdir disk; mount -t tmpfs -o size=4m tmpfs disk; export XDG_STATE_HOME=$PWD/disk
        governor submit sh -c '{GATE}; exec yes'
        yes true | head -500 | governor submit --after b1 --file - > /dev/null
        : > go; until [ $(stat -f -c %a disk) = 0 ]; do sleep 0.02; done
        governor submit true || echo refused
        governor rm --all; governor clean
        governor wait $(governor submit true)
    """
    assert plain.run("unshare", "--mount", "sh", "-c", script).stdout.splitlines() == [
        "b1",
        "refused",
        "removed 501 jobs: b1-b501",
        "deleted 501 jobs: b1-b501",
    ]


def test_wait_does_not_hang_if_the_runner_cannot_work(plain, queue):
    plain.start_daemon()
    lock = queue.take_post()
    queue.submit("true")
    [post] = queue.directory.posts()
    post.pipe.unlink()
    post.pipe.mkdir()
    os.close(lock)
    assert "keeps failing" in queue.refusal("wait")
    assert "IsADirectoryError" in queue.directory.errors.read_text()
    until(lambda: not post.is_attended())
    queue.directory.errors.unlink()


@pytest.mark.parametrize("deleted", ["", "lib"], ids=["with its Python", "the package"])
def test_wait_gives_up_on_a_runner_whose_install_was_deleted(plain, queue, deleted):
    plain.start_daemon(limit=0)
    copy = shutil.copytree(plain.prefix, plain.directory / "copy", symlinks=True)
    lock = queue.take_post()
    queue.submit("true")
    os.close(lock)
    command = (copy / "bin/python", "-m", "governor", "wait")
    wait = plain.start(*command, stderr=subprocess.PIPE, text=True)
    queue.runner()  # before another command can start one
    queue.pid("b1", "queued")
    shutil.rmtree(copy / deleted)
    os.kill(queue.runner(), signal.SIGKILL)
    [line] = wait.communicate(timeout=PATIENCE_S)[1].splitlines()
    assert wait.returncode == 1 and ("keeps failing" if deleted else "No such file") in line
    plain.ask("set", limit=ROOMY)
    queue("wait", "b1")
    queue.directory.errors.unlink()


def test_a_job_that_gets_its_place_on_a_full_disk_starts_when_there_is_room(plain, queue):
    need_root()
    need_programs("unshare", "mount")
    plain.start_daemon(limit=0)
    script = """
        mkdir disk; mount -t tmpfs -o size=1m tmpfs disk; export XDG_STATE_HOME=$PWD/disk
        governor submit true
        until governor queue | grep -q 'limit is 0'; do sleep 0.02; done
        cat /dev/zero > disk/filler 2> /dev/null
        governor ctl set -L 9
        while governor queue | grep -q 'limit is 0\\|running'; do sleep 0.02; done
        rm disk/filler; governor wait
    """
    plain.run("unshare", "--mount", "sh", "-c", script)
