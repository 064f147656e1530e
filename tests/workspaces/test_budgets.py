"""A workspace's budget, its hold, and protecting a command."""

import re

import psutil
import pytest

from tests.machine import BURN, is_alive, is_frozen, lines, makes_progress, until

WAIT = "until [ -e end ]; do :; done"


def pid_in(desk, path):
    return int(until(lambda: lines(desk.machine.work / path))[0])


@pytest.mark.parametrize("by", ["shell", "set", "config"])
def test_a_tool_that_passes_the_budget_is_ended_and_nothing_else_is(shells, by):
    if by == "config":
        shells.machine.config.write_text('[[budget]]\nper = "workspace"\nmemory = "200M"')
    api, web = shells.agent("api", "--max-memory 200M" * (by == "shell")), shells.agent("web")
    if by == "set":
        assert (
            "at most 200 MiB"
            in shells.governor("ctl", "set", "-w", "api", "--max-memory", "200M").stdout
        )
    api.call("serve one 20 &")
    server, _ = shells.served("api/one")
    web.begin("touch other.end; grow other 150 100")
    leak = api.call("grow leak 900 200")
    assert leak["status"] and re.search(r"ended by governor.* budget of 200 MiB", leak["told"])
    assert (web.result()["status"], is_alive(server)) == (0, True)
    after = api.call("touch small.end; grow small 60")
    assert (after["status"], after["told"]) == (0, "")
    assert not any(
        each["frozen"] for each in shells.machine.ask("history") if "other" in each["argv"]
    )


def test_a_terminal_can_be_given_a_budget_and_lose_it(installed):
    agent = installed.agent("api")
    assert agent.call("governor ctl set --workspace . --max-memory 100M")["status"] == 0
    assert "budget of 100 MiB" in agent.call("governor shell -- grow leak 300 200")["told"]
    installed.governor("ctl", "set", "-w", "api", "--max-memory", "none")
    assert agent.call("touch big.end; grow big 200")["status"] == 0


def test_a_tool_that_passes_the_budget_between_two_readings_is_ended(shells):
    agent = shells.agent("api", "--max-memory 40M")
    burst = agent.call("""python -c 'import time; x = b"x" * 2**26; time.sleep(99)'""")
    assert "budget of 40 MiB" in burst["told"]


def test_a_budget_below_what_is_held_is_refused(shells):
    shells.agent("api").call("serve one 100 &")
    shells.served("api/one")
    until(lambda: shells.ps()["helper@api"]["memory"] > 100 * 2**20)
    assert "already" in shells.machine.refusal("ctl", "set", "-w", "api", "--max-memory", "50M")


def test_jobs_take_turns_within_a_budget_of_memory(shells):
    api, web = shells.agent("api", "--max-memory 300M"), shells.agent("web")
    api.call("for n in 1 2; do BUSY=1 governor run --memory 200M grow $n 180 & done")
    until(lambda: len(shells.machine.jobs()) == 2)
    [waiting] = shells.machine.in_state("queued")
    assert "in its workspace's budget" in shells.machine.jobs()[waiting]["reason"]
    assert web.call("governor run --memory 200M true")["told"] == ""
    api.call("touch 1.end 2.end")
    until(lambda: not shells.machine.jobs())
    assert sorted(lines(shells.machine.work / "api/log")) == ["1", "2"]


def test_a_budget_of_cpus_limits_what_starts_and_outlasts_the_daemon(shells):
    machine, api, web = shells.machine, shells.agent("api", "--max-cpus 1"), shells.agent("web")
    states = lambda: sorted(job["state"] for job in machine.jobs().values())  # noqa: E731
    api.call(f"for n in 1 2 3 4; do governor run cc -c '{WAIT}' & done")
    until(lambda: states() == ["queued"] * 3 + ["running"])
    assert "has a budget of 1 CPU" in shells.governor("queue").stdout
    assert web.call("cc -c 'sleep 0.2; :'")["told"] == ""
    shells.governor("ctl", "set", "-w", "api", "--max-cpus", 2, "--weight", 3)
    until(lambda: states() == ["queued"] * 2 + ["running"] * 2)
    shells.restart_daemon()
    listed = until(lambda: shells.ps().get("helper@api"))
    assert (listed["max_cpus"], listed["weight"]) == (2, 3)
    assert states() == ["queued"] * 2 + ["running"] * 2
    api.call("touch end")
    until(lambda: not states())


def test_an_owner_cannot_raise_the_budget_of_the_config(shells):
    shells.machine.config.write_text('[[budget]]\nper = "workspace"\ncpus = 2\nmemory = "1G"')
    shells.agent("api", "--max-cpus 8 --max-memory 500M")
    listed = shells.ps()["helper@api"]
    assert (listed["max_cpus"], listed["max_memory"]) == (2, 500 * 2**20)
    shells.machine.config.write_text("")
    shells.governor("ctl", "reload")
    assert shells.ps()["helper@api"]["max_cpus"] == 8


def test_the_batch_queue_is_a_workspace(plain):
    plain.start_daemon()
    plain.governor("ctl", "set", "--workspace", "batch", "--max-cpus", 1)
    plain.governor("submit", "--array", "1-3", "sh", "-c", WAIT)
    until(lambda: "budget of 1 CPU" in plain.governor("queue", "--all").stdout)
    [running] = until(lambda: plain.in_state("running"))
    plain.governor("ctl", "freeze", "--workspace", "batch")
    assert {job["state"] for job in plain.json("queue")} == {"held"}
    plain.governor("ctl", "thaw", "--workspace", "batch")
    makes_progress(running)
    assert "removed 3" in plain.governor("rm", "--workspace", "batch").stdout


@pytest.mark.parametrize("thaw", [("--workspace", "api"), ("--all",)])
def test_a_hold_covers_commands_and_new_ones_but_not_the_agent(desk, thaw):
    machine, api, web = desk.machine, desk.agent("api"), desk.agent("web")
    api.call("serve one 1 &")
    web.call("serve two 1 &")
    (ours, _), (theirs, _) = desk.served("api/one"), desk.served("web/two")
    desk.governor("ctl", "freeze", "--workspace", "api")
    assert is_frozen(ours) and not is_frozen(theirs)
    assert api.call("BUSY=1 grow new 1 & governor run touch ran &")["status"] == 0
    until(lambda: len(machine.in_state("held")) == 3)
    assert desk.ps()["helper@api"]["held"] and not (machine.work / "api/ran").exists()
    desk.governor("ctl", "thaw", *thaw)
    until((machine.work / "api/ran").exists)
    makes_progress(pid_in(desk, "api/new.pid"))
    assert not is_frozen(ours) and api.call("sleep 0.5")["told"] == ""


def test_a_hold_outlasts_the_daemon_and_leaves_the_prompt_alone(shells):
    terminal = shells.terminal("api")
    terminal.sendline("governor shell --name api -- bash --norc")
    terminal.sendline(f"setsid -f sh -c 'echo $$ > pid; {BURN}'")
    pid = pid_in(shells, "api/pid")
    shells.governor("ctl", "freeze", "-w", "api")
    shells.restart_daemon()
    assert is_frozen(pid) and shells.ps()["api"]["held"]
    terminal.sendline("governor ctl thaw -w .")
    makes_progress(pid)


def test_a_protected_command_does_not_pay_and_the_next_grower_does(shells):
    agent = shells.agent("api", "--max-memory 400M")
    agent.call("mkfifo go; FORKS=1 sh -c 'echo $$ > db; read line < go; exec grow db 150 60' &")
    database = pid_in(shells, "api/db")
    until(lambda: shells.governor("protect", database, status=None).returncode == 0)
    agent.call("echo > go")
    until(lambda: psutil.Process(database).memory_info().rss > 40 * 2**20)
    assert "budget of 400 MiB" in agent.call("grow test 400 60")["told"]
    until(lambda: lines(shells.machine.work / "api/log") == ["db", "db"])
    [_, worker] = lines(shells.machine.work / "api/db.pid")
    assert shells.machine.json("protect", worker)["id"] == database


def test_protecting_a_frozen_runaway_lets_it_go_on(shells):
    shells.machine.config.write_text("end_runaway_after = 'never'")
    shells.agent("api", "--max-memory 100M").call("grow notebook 200 &")
    pid = pid_in(shells, "api/notebook.pid")
    until(lambda: is_frozen(pid))
    shells.governor("protect", pid)
    until(lambda: lines(shells.machine.work / "api/log") == ["notebook"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("shell --max-memory 5 true", "has no unit"),
        ("shell --max-memory 1M true", "leaves no memory"),
        ("shell --max-cpus 0 true", "not a number of CPUs"),
        ("shell --name w1 true", "already means"),
        ("ctl set --weight 2", "give --workspace"),
        ("ctl set -w a --weight 0.5", "use --max-cpus"),
        ("ctl freeze -w a --all", "either"),
        ("rm --leftovers 12", "only one of"),
    ],
)
def test_a_wrong_command_line_is_refused_with_its_cause(plain, words, cause):
    assert cause in plain.refusal(*words.split(), status=2)
