import itertools
import json
import random
import shutil
import signal
from contextlib import closing, suppress
from pathlib import Path

import pytest

from governor.core.errors import Problem
from tests.machine import (
    ROOMY,
    Machine,
    is_alive,
    is_frozen,
    is_stopped,
    lines,
    makes_progress,
    until,
)

WORK = "echo $0 >> log; while [ ! -e end ]; do :; done"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_every_job_keeps_its_state_and_its_place(machine, number):
    machine.start_daemon()
    running, held = machine.submit("sleep 1000"), machine.burner()
    machine.ask("freeze", held)
    frozen = machine.frozen_job()
    queued = [machine.marker(n) for n in range(4)]
    machine.ask("freeze", queued.pop())
    before = {pid: (job["state"], job["argv"]) for pid, job in machine.jobs().items()}
    guardian = machine.ask("status")["guardian"]

    machine.kill_daemon(number)
    machine.start_daemon(limit=0)

    assert {pid: (job["state"], job["argv"]) for pid, job in machine.jobs().items()} == before
    assert machine.in_state("queued") == [job.pid for job in queued]
    until(lambda: not is_alive(guardian), "the old guardian to go")
    assert is_frozen(held.pid) and is_frozen(frozen.pid) and not is_frozen(running.pid)
    machine.ask("set", limit=ROOMY)
    assert machine.finish(*queued) == [0, 0, 0]
    assert makes_progress(frozen.pid)


def test_a_move_survives_a_restart(plain):
    plain.start_daemon(limit=0)
    first, second, third = (plain.marker(n).pid for n in range(3))
    plain.governor("ctl", "move", third, 2)
    plain.kill_daemon()
    plain.start_daemon(limit=0)
    assert plain.in_state("queued") == [first, third, second]


def edited(change):
    def edit(content):
        record = json.loads(content)
        change(record)
        return json.dumps(record).encode()

    return edit


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda text: text[:40],
        lambda _: b"\xff\0[",
        edited(lambda r: r.update(version=99)),
    ],
    ids=["empty", "cut off", "garbage", "newer"],
)
def test_a_record_that_cannot_be_read_loses_no_job(machine, damage):
    machine.start_daemon()
    frozen = machine.frozen_job()
    queued = [machine.marker(n) for n in range(3)]
    machine.kill_daemon()
    for job in (frozen, queued[1]):
        [record] = machine.spool.glob(f"jobs/{job.pid}-*")
        record.write_bytes(damage(record.read_bytes()))
    machine.start_daemon(limit=0)
    assert makes_progress(frozen.pid)
    until(lambda: machine.in_state("queued") == [job.pid for job in queued])
    assert machine.errors().count("cannot use the record") == 2


@pytest.mark.parametrize("stale", ["an earlier boot", "a reused pid"])
def test_a_stale_record_touches_nobody(plain, stale):
    plain.freezer = "signal"
    plain.start_daemon()
    job = plain.burner()
    plain.ask("freeze", job)
    [path] = plain.spool.glob("jobs/*")
    record = json.loads(path.read_text())
    plain.ask("stop")
    plain.finish(plain.daemon)
    job.send_signal(signal.SIGSTOP)  # the bystander that now has the pid
    until(lambda: is_stopped(job.pid))
    if stale == "an earlier boot":
        record["boot"] = "another"
    else:
        start = record["job"]["start"] = record["job"]["start"] - 1
        record["job"]["stopped_by_us"] = [[job.pid, start]]
        path = path.with_name(f"{job.pid}-{start}")
    path.write_text(json.dumps(record))
    plain.start_daemon()
    assert plain.jobs() == {}
    assert is_stopped(job.pid)
    assert plain.is_clean()


def test_a_stepped_clock_neither_releases_nor_reorders(plain):
    """The daemon's date jumps by a day at every look."""
    stepping = (
        "import itertools, time; real, days = time.time, itertools.count();"
        "time.time = lambda: real() + 86400 * next(days);"
        "from governor.__main__ import main; main()"
    )
    plain.start_daemon("-T", 0.01, limit=0, command=("python", "-c", stepping))
    jobs = [plain.marker(n).pid for n in range(3)]
    plain.kill_daemon()
    plain.start_daemon("-T", 0.01, limit=0, command=("python", "-c", stepping))
    assert plain.in_state("queued") == jobs


class Story:
    """Takes jobs through every transition, and remembers what the daemon has confirmed."""

    def __init__(self, machine):
        self.machine = machine
        self.jobs = {}
        self.held = set()
        self.doomed = set()
        self.removed = set()

    def submit(self, name, script="echo $0 >> log"):
        job = self.jobs[name] = self.machine.start("governor", "run", "sh", "-c", script, name)
        until(lambda: self.machine.state(job) or job.poll() is not None)

    def hold(self, name):
        self.machine.ask("freeze", self.jobs[name])
        self.held.add(name)

    def thaw(self, name):
        self.held.discard(name)
        self.machine.ask("thaw", self.jobs[name])

    def remove(self, name):
        self.held.discard(name)
        self.doomed.add(name)
        self.machine.ask("rm", self.jobs[name])
        self.removed.add(name)

    def tell(self):
        machine = self.machine
        self.submit("pinned", WORK)
        self.thaw("pinned")
        self.submit("long", WORK)
        # It asks the daemon, which on a small machine can die while "long" waits for memory.
        until(lambda: machine.jobs() and len(lines(machine.log)) == 2)
        machine.ask("set", limit=0)
        until(lambda: machine.state(self.jobs["long"]) == "frozen")
        self.hold("pinned")
        for name in ("first", "second", "unwanted"):
            self.submit(name)
        self.hold("second")
        self.remove("unwanted")
        machine.ask("set", limit=ROOMY)
        until(lambda: not machine.state(self.jobs["first"]))
        self.thaw("pinned")
        self.thaw("second")
        until(lambda: not machine.state(self.jobs["second"]))

    def check_restart(self):
        self.machine.start_daemon(limit=0)
        for name in self.held:
            assert self.machine.state(self.jobs[name]) == "held"
        queued = self.machine.in_state("queued")
        assert queued == [job.pid for job in self.jobs.values() if job.pid in queued]

    def check_ending(self):
        (self.machine.work / "end").touch()
        statuses = dict(zip(self.jobs, self.machine.finish(*self.jobs.values()), strict=True))
        ran = [name for name, status in statuses.items() if status == 0]
        assert set(self.jobs) - self.doomed <= set(ran)
        assert all(statuses[name] == 125 for name in self.removed)
        assert sorted(lines(self.machine.log)) == sorted(ran)
        until(self.machine.is_clean, "no cgroup or record")


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("restart", [True, False], ids=["restart", "no restart"])
def test_the_daemon_may_be_killed_at_any_step(machine, restart):
    crasher = shutil.copy(Path(__file__).parent.parent / "crashing_daemon.py", machine.directory)
    for step in itertools.count(1):
        with closing(Machine(machine.prefix, machine.freezer)) as fresh:
            print("step", step)
            fresh.allow_freezing()
            fresh.start_daemon("--grace", "1h" if restart else 0, command=("python", crasher, step))
            story = Story(fresh)
            with suppress(Problem):
                story.tell()
                break
            assert fresh.finish(fresh.daemon) == [-signal.SIGKILL]
            if restart:
                story.check_restart()
                fresh.ask("thaw", everything=True)
            story.check_ending()
    assert step > 20


@pytest.mark.parametrize("seed", [1, 2])
def test_chaos(machine, seed):
    chance = random.Random(seed)
    story = Story(machine)
    machine.start_daemon(limit=0)
    for turn in range(60):
        act = chance.choice(["submit"] * 4 + ["hold", "hold", "thaw", "remove", "restart", "limit"])
        waiting = [
            name for name, job in story.jobs.items() if machine.state(job) in ("queued", "held")
        ]
        if act == "submit":
            story.submit(
                f"job{turn}", chance.choice(["echo $0 >> log", WORK.replace(":;", "sleep 0.1;")])
            )
        elif act == "restart":
            machine.kill_daemon(chance.choice([signal.SIGKILL, signal.SIGTERM]))
            story.check_restart()
        elif act == "limit":
            machine.ask("set", limit=ROOMY)
            machine.ask("set", limit=0)
        elif waiting:
            name = chance.choice(waiting)
            if act != "remove" or name not in lines(machine.log):
                getattr(story, act)(name)
    machine.ask("thaw", everything=True)
    story.check_ending()
