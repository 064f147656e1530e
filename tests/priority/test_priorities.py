"""With autogroups. The same under systemd's scopes is tested in the VM."""

import os
import signal
from pathlib import Path

import pytest

from governor.jobs.placement import Placements
from tests.conftest import need
from tests.machine import BURN, kill_together, until

CPUS = len(os.sched_getaffinity(0))
LISTEN = "import socket, time; s = socket.create_server(('127.0.0.1', 0)); time.sleep(999)"
TYPIST = "import time\nwhile True: sum(range(500_000)); time.sleep(0.05)"

pytestmark = pytest.mark.alone  # jobs do not give way to lasting load


@pytest.fixture(autouse=True)
def autogroups():
    need(Placements().cgroups(os.getpid()).autogroups, "autogroups do not apply here")


def nice_of(process):
    return int(Path(f"/proc/{getattr(process, 'pid', process)}/autogroup").read_text().split()[-1])


def terminal_with_a_job(machine, beside=":", **options):
    """Return a session's leader, which outlives its job, and that job's pid."""
    known = set(machine.jobs())
    script = f"{beside} & governor run sh -c '{BURN}'; exec sleep 999"
    leader = machine.start("sh", "-c", script, **options)
    [job] = until(lambda: set(machine.in_state("running")) - known)
    return leader, job


def test_a_job_whose_session_is_lowered_keeps_its_nice_value(plain):
    plain.start_daemon()
    leader, job = terminal_with_a_job(plain)
    until(lambda: nice_of(leader) == 19)
    assert os.getpriority(os.PRIO_PROCESS, job) == os.nice(0)


def assert_stays_normal(machine, leader):
    """By the time that a later session has been lowered and restored, this one has been seen."""
    later = machine.start("sh", "-c", f"governor run sh -c '{BURN}'; exec sleep 999")
    until(lambda: nice_of(later) == 19)
    assert nice_of(leader) == 0


def test_a_terminal_is_lowered_while_it_has_jobs(machine):
    machine.start_daemon()
    leader, job = terminal_with_a_job(machine)
    until(lambda: nice_of(leader) == 19)
    assert machine.json("ctl", "status")["priority"] == "autogroup"
    os.kill(job, signal.SIGKILL)
    until(lambda: nice_of(leader) == 0)


def test_a_user_needs_no_root_for_several_terminals(plain, users):
    plain.spool = plain.work / "spool"
    plain.env["GOVERNOR_SPOOL"] = str(plain.spool)
    plain.start_daemon(uid=users[0])
    leaders = [terminal_with_a_job(plain, uid=users[0])[0] for _ in range(3)]
    until(lambda: [nice_of(leader) for leader in leaders] == [19] * 3)
    plain.kill_daemon()
    until(lambda: [nice_of(leader) for leader in leaders] == [0] * 3)


@pytest.mark.parametrize("ending", ["stop", "kill", "hang", "kill both", "turn off"])
def test_the_priority_is_restored_however_governing_ends(plain, ending):
    plain.start_daemon("--grace", "1h")
    leader, _ = terminal_with_a_job(plain)
    until(lambda: nice_of(leader) == 19)
    if ending == "stop":
        plain.ask("stop")
    elif ending == "turn off":
        plain.config.write_text("low_priority = false")
        plain.ask("reload")
        assert plain.ask("status")["priority"] == "off"
    elif ending == "kill both":
        kill_together(plain.daemon_and_helpers())
        plain.governor("ctl", "thaw", "--all")
    else:
        plain.daemon.send_signal(signal.SIGKILL if ending == "kill" else signal.SIGSTOP)
    until(lambda: nice_of(leader) == 0)


def test_jobs_compete_with_lasting_work_until_it_has_passed(plain):
    plain.start_daemon()
    leader, _ = terminal_with_a_job(plain)
    until(lambda: nice_of(leader) == 19)
    loops = [plain.start("sh", "-c", BURN) for _ in range(CPUS)]
    until(lambda: nice_of(leader) == 0)
    for loop in loops:
        loop.kill()
    until(lambda: nice_of(leader) == 19)


def test_jobs_do_not_give_way_to_work_that_was_there_first(plain):
    for _ in range(CPUS):
        plain.start("nice", "-n", 19, "sh", "-c", BURN)
    plain.start_daemon()
    leader, job = terminal_with_a_job(plain)
    until(lambda: nice_of(leader) != 0 or plain.jobs()[job]["ran"] > 1)
    assert nice_of(leader) == 0


@pytest.mark.parametrize("bystander", [LISTEN, TYPIST], ids=["a server", "an editor"])
def test_a_terminal_with_a_bystander_keeps_its_priority(plain, bystander):
    plain.start_daemon()
    (plain.work / "bystander.py").write_text(bystander)
    leader, job = terminal_with_a_job(plain, beside="python bystander.py")
    until(lambda: plain.jobs()[job]["ran"] > 2 and nice_of(leader) == 0)
    assert os.getpriority(os.PRIO_PROCESS, job) >= 10  # since nothing else lowers it
    assert_stays_normal(plain, leader)


def test_a_prompt_that_is_in_use_is_a_bystander_but_a_shell_that_waits_is_not(plain):
    plain.start_daemon()
    terminal = plain.terminal()
    terminal.sendline(f"governor run sh -c '{BURN}' &")
    until(lambda: plain.in_state("running"))
    assert_stays_normal(plain, terminal)
    terminal.sendline("fg")
    until(lambda: nice_of(terminal) == 19)


def test_a_priority_that_the_user_chose_stays(plain):
    plain.start_daemon()
    choose = "until echo 5 > /proc/self/autogroup; do sleep 0.1; done"
    leader = plain.start("sh", "-c", f"{choose}; governor run sh -c '{BURN}'; exec sleep 999")
    until(lambda: plain.in_state("running") and next(iter(plain.jobs().values()))["ran"] > 0.5)
    plain.ask("stop")
    assert nice_of(leader) == 5
