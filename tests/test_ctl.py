import signal

import psutil
import pytest

from tests.machine import is_alive, is_stopped, lines, until


def test_queue_and_status_as_json_and_as_tables(machine):
    machine.start_daemon("-M", "15m", "-T", "2.5", limit=0)
    job = machine.submit("true", "an argument")
    [listed] = machine.json("queue")
    assert (
        listed.items()
        >= {
            "id": job.pid,
            "pid": job.pid,
            "state": "queued",
            "reason": "the limit is 0",
            "build": job.pid,
        }.items()
    )
    assert listed["argv"] == ["/bin/sh", "-c", "true", "an argument"]
    assert listed["started"] == pytest.approx(psutil.Process(job.pid).create_time(), abs=2)
    status = machine.json("ctl", "status")
    expected = {
        "pid": machine.daemon.pid,
        "limit": 0,
        "max_time": 900,
        "interval": 2.5,
        "policy": "adaptive",
    }
    assert status.items() >= {**expected, "freezer": machine.freezer}.items()
    governor = f"{machine.prefix}/bin/governor"
    assert "sh -c true 'an argument'" in machine.terminal(governor, "queue").read()
    assert "1 queued" in machine.terminal(governor, "ctl", "status").read()


def test_move_puts_a_job_at_a_position(plain):
    plain.start_daemon(limit=0)
    a, b, c, d = (plain.marker(n).pid for n in range(4))
    for job, position, order in [
        (c, 1, [c, a, b, d]),
        (c, 99, [a, b, d, c]),
        (d, 2, [a, d, b, c]),
        (a, 3, [d, b, a, c]),
    ]:
        plain.governor("ctl", "move", job, position)
        assert plain.in_state("queued") == order


def test_a_whole_build_is_moved_held_and_removed(plain):
    plain.start_daemon(limit=0)
    other = plain.marker("other")
    build = plain.start("sh", "-c", "governor run true & governor run true & wait")
    until(lambda: len(plain.jobs()) == 3)
    plain.governor("ctl", "move", "--build", build.pid, 1)
    assert plain.in_state("queued")[2] == other.pid
    assert plain.json("ctl", "freeze", "--build", build.pid) == {"jobs": 2}
    assert plain.in_state("queued") == [other.pid]
    plain.governor("rm", "--build", build.pid)
    assert list(plain.jobs()) == [other.pid]


@pytest.mark.parametrize("state", ["queued", "held", "stopped"])
def test_a_removed_job_never_runs(machine, state):
    machine.start_daemon(limit=0)
    job = machine.marker("ran")
    if state == "held":
        machine.ask("freeze", job)
    elif state == "stopped":
        job.send_signal(signal.SIGSTOP)
        until(lambda: is_stopped(job.pid))
    machine.governor("rm", job.pid)
    assert machine.finish(job) == [125]
    assert lines(machine.log) == []


def test_a_removed_job_may_clean_up_and_what_ignores_that_is_killed(machine):
    machine.start_daemon()
    job = machine.burner(
        "sh -c 'trap \"\" TERM; echo $$ > child; exec sleep 1000' &"
        " trap 'echo cleaned > log; exit 3' TERM"
    )
    child = int(until(lambda: lines(machine.work / "child"))[0])
    machine.ask("freeze", job)
    machine.governor("rm", job.pid)
    assert machine.finish(job) == [3]
    assert lines(machine.log) == ["cleaned"]
    until(lambda: not is_alive(child))


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("rm 1", 1, "there is no job 1"),
        ("rm one", 2, "'one'"),
        ("rm", 2, "no job was named"),
        ("rm --build 1", 1, "there is no build 1"),
        ("ctl thaw 1", 1, "there is no job 1"),
        ("ctl freeze --user nonesuch", 1, "there is no user"),
        ("ctl move 1 1", 1, "there is no job 1"),
        ("ctl move 1 0", 2, "range"),
        ("ctl set", 2, "nothing to set"),
        ("ctl set -L -1", 2, "not a load"),
        ("ctl set -L nan", 2, "not a load"),
        ("ctl set -M forever", 2, "not a time"),
        ("ctl set -T 0", 2, "too short"),
        ("daemon -L many", 2, "not a load"),
        ("daemon --policy kind", 2, "adaptive"),
        ("daemon --config /nonesuch.toml", 1, "cannot read /nonesuch.toml"),
        ("qeueu", 2, "queue"),
    ],
)
def test_bad_input_gets_one_line(plain, arguments, status, cause):
    plain.start_daemon()
    assert cause in plain.refusal(*arguments.split(), status=status)


@pytest.mark.parametrize("command", ["ctl status", "ctl stop", "queue", "rm 1"])
def test_with_no_daemon_a_command_says_so(plain, command):
    assert "no daemon answers" in plain.refusal(*command.split())
