"""What shells and agents leave running: seeing it, and ending it but nothing else."""

import os
import re
import shlex
import shutil
import signal
import subprocess

import pytest

from governor.linux import proc
from tests.conftest import need_programs
from tests.machine import is_alive, lines, until
from tests.workspaces.conftest import Agent


def left_by(desk, folder, line, *servers):
    agent = desk.agent(folder)
    agent.call(line)
    pids = [desk.served(f"{folder}/{name}")[0] for name in servers]
    agent.leave()
    return agent.terminal, *pids


def test_what_an_agent_has_left_is_shown_and_ended_on_request(desk):
    desk.agent("web").call("serve live 1 &")
    line = "serve one 60 & nohup setsid serve two 40 & (trap '' TERM; serve three 1 unix; :) &"
    terminal, *pids = left_by(desk, "api", line, "one", "two", "three")
    live, _ = desk.served("web/live")
    until(lambda: desk.leftovers() >= set(pids))
    assert live not in desk.leftovers()
    assert "leftover of helper" in desk.governor("ps").stdout
    until(lambda: re.search(r"would free 1\d\d MiB", desk.governor("status").stdout))
    assert "rm --leftovers" in desk.governor("rm", "--all").stderr
    for answer in "ny":
        assert all(map(is_alive, pids))
        terminal.sendline("governor rm --leftovers; echo status=$?")
        terminal.expect(r"(?s)serve one 60.*End \d commands, with 1\d\d MiB\? ")
        terminal.sendline(answer)
        terminal.expect(f"status={int(answer == 'n')}")
    assert not any(map(is_alive, pids)) and is_alive(live)
    assert "nothing to end" in desk.governor("rm", "--leftovers").stdout


def test_an_orphan_is_not_lost_if_it_is_looked_at_in_the_middle_of_an_exec(desk):
    orphan = f"setsid {'env ' * 200} sleep 999 & echo $! >> ../log"
    desk.agent("api").call(f"for n in $(seq 20); do {orphan}; done")
    pids = set(map(int, lines(desk.machine.log)))
    until(lambda: all(proc.short_name(pid) == b"sleep" for pid in pids))
    until(lambda: len(pids & desk.commands().keys()) == 20)


def test_what_a_person_has_started_is_a_leftover_only_once_the_terminal_has_closed(installed):
    terminal = installed.terminal("api")
    terminal.sendline("nohup serve one 1 & setsid -f serve two 1")
    pids = {installed.served(f"api/{name}")[0] for name in ("one", "two")}
    assert not installed.leftovers()
    terminal.close()
    until(lambda: installed.leftovers() == pids)


def test_shared_protected_and_left_out_programs_stay(desk):
    need_programs("tmux", "ssh-agent")
    agent = desk.agent("api")
    agent.call("serve db 1 & LOAD=off serve off 1 & serve plain 1 & ssh-agent -a $PWD/agent > env")
    agent.call("tmux -S $PWD/tmux -f /dev/null new -d 'serve pane 1'")
    db, off, plain, pane = (desk.served(f"api/{n}")[0] for n in ("db", "off", "plain", "pane"))
    keys = int(re.search(r"PID=(\d+)", (desk.machine.work / "api/env").read_text())[1])
    assert "names several" in desk.governor("rm", "-w", "api", status=1).stderr  # and the pane's
    assert "is protected" in desk.governor("protect", db).stdout
    assert "stays, as it is protected" in desk.governor("rm", "--workspace", "helper@api").stdout
    assert not is_alive(plain) and agent.call("true")["status"] == 0
    agent.leave()
    until(lambda: "helper" not in [each["program"] for each in desk.commands().values()])
    desk.governor("rm", "--leftovers")
    assert all(map(is_alive, (db, off, pane, keys)))
    desk.governor("protect", "--undo", db)
    desk.governor("rm", "--leftovers")
    assert not is_alive(db) and all(map(is_alive, (off, pane, keys)))


def test_a_server_that_another_terminal_is_connected_to_stays(desk):
    other = desk.agent("web")
    _, tcp, unix = left_by(desk, "api", "serve tcp 1 & serve unix 1 unix &", "tcp", "unix")
    connect = (
        "import socket, time; u = socket.socket(socket.AF_UNIX); u.connect('../api/unix.socket'); "
        f"t = socket.create_connection(('127.0.0.1', {desk.served('api/tcp')[1]})); "
        "open('../log', 'w').close(); time.sleep(999)"
    )
    other.begin(f'python -c "{connect}"')
    until(lambda: desk.machine.log.exists() and desk.leftovers() == {tcp, unix})
    assert desk.governor("rm", "--leftovers").stdout.count("is connected to it") == 2
    desk.governor("rm", "--workspace", "web")
    assert other.result()["status"] == -signal.SIGTERM
    desk.governor("rm", "--leftovers")
    assert not (is_alive(tcp) or is_alive(unix))


def test_what_a_protected_command_needs_stays_with_it(shells):
    script = "trap 'kill $A' EXIT TERM; serve db 1 & A=$!; wait"
    line = f"serve piped 1 | tee log & bash -c {shlex.quote(script)} & serve plain 1 &"
    _, piped, db, plain = left_by(shells, "api", line, "piped", "db", "plain")
    for pid in (piped, db):
        shells.governor("protect", pid)
    until(lambda: plain in shells.leftovers())
    said = shells.governor("rm", "--leftovers").stdout
    assert re.search(r"tee .* stays", said) and "ended 1 command" in said
    assert is_alive(db) and not is_alive(plain)


def test_what_is_protected_while_the_question_is_open_stays(shells):
    terminal, pid = left_by(shells, "api", "serve db 1 &", "db")
    until(shells.leftovers)
    terminal.sendline("governor rm --leftovers")
    terminal.expect("y/N")
    shells.governor("protect", pid)
    terminal.sendline("y")
    terminal.expect("nothing to end")
    assert is_alive(pid)


@pytest.mark.parametrize("line", ["timeout 99 aider", "governor run aider"])
def test_an_agent_with_no_terminal_is_neither_held_nor_ended(shells, line):
    shutil.copy(shells.bin / "helper", shells.bin / "aider")
    agent = Agent(shells.terminal("api"), f"cat | governor shell --name api -- {line} | cat")
    assert agent.call("sleep 0.3")["status"] == 0
    shells.governor("ctl", "freeze", "-w", "api")
    shells.governor("rm", "-w", "api")
    assert agent.call("true")["status"] == 0


def test_a_tmux_server_is_not_held_and_not_ended_with_a_job(desk):
    need_programs("tmux")
    agent, tmux = desk.agent("api"), "tmux -S $PWD/tmux -f /dev/null"
    agent.call(f"{tmux} new -d 'sleep 999'; sleep 0.3")
    desk.governor("ctl", "freeze", "-w", "helper@api")
    assert agent.call(f"LOAD=off {tmux} ls")["status"] == 0
    desk.governor("ctl", "thaw", "-w", "helper@api")
    inner = tmux.replace("/tmux", "/inner")
    agent.call(f"governor run sh -c '{inner} new -d sleep 999; serve one 1' &")
    until((desk.machine.work / "api/one").exists)
    desk.governor("rm", "-w", "helper@api")
    assert not is_alive(int(lines(desk.machine.work / "api/one")[0]))
    assert agent.call(f"{inner} ls")["status"] == 0


def test_a_persons_server_is_not_taken_for_an_agents_in_another_terminal(installed):
    exports = "export " + " ".join(f"SETTING{n}=1" for n in range(12))
    (theirs := installed.terminal("api")).sendline(exports)
    agent = Agent(theirs, "helper")
    for folder in ("web", "api"):
        installed.terminal(folder).sendline(f"{exports}; sleep 0.2; setsid -f serve one 1")
        installed.served(f"{folder}/one")
    agent.leave()
    until(lambda: "helper@api" not in installed.ps())
    assert not installed.leftovers()


def test_a_server_that_wipes_its_environment_and_detaches_is_found(desk):
    need_programs("cc")
    source = """#include <string.h>
        #include <unistd.h>
        int main(int n, char **words, char **variables) {
            usleep(30000);
            while (*variables) memset(*variables, 0, strlen(*variables)), variables++;
            return daemon(1, 0) + pause();
        }"""
    wiper = desk.bin / "wiper"
    subprocess.run(["/usr/bin/cc", "-xc", "-", "-o", wiper], input=source, text=True, check=True)
    agent = desk.agent("api")
    found = lambda: [each for each in desk.commands().values() if each["program"] == "wiper"]  # noqa: E731
    until(lambda: agent.call("wiper &") and found())  # on a busy machine a try can be missed
    assert found()[0]["agent"] == "helper"


def test_clean_up_ends_only_that_shells_own(shells):
    _, theirs = left_by(shells, "web", "serve one 1 &", "one")
    script = (
        "setsid -f serve one 1; until [ -e one ]; do sleep 0.01; done; sleep 999 & echo $! > log"
    )
    done = shells.governor("shell", "--clean-up", "sh", "-c", f"{script}; exit 3", status=3)
    assert "cleaned up 2 commands" in done.stderr
    ours = int(lines(shells.machine.work / "one")[0]), int(lines(shells.machine.log)[0])
    assert not any(map(is_alive, ours))
    assert shells.leftovers() == {theirs}  # though this shell has started another daemon


def test_what_a_named_job_has_left_is_found(shells):
    agent = shells.agent("api")
    wait = "until [ -e one ]; do sleep 0.01; done; sleep 0.3"
    agent.call(f"governor run sh -c 'serve one 1 & {wait}'")
    pid, _ = shells.served("api/one")
    agent.leave()
    until(lambda: shells.leftovers() == {pid})


def test_leftovers_and_protection_outlast_the_daemon(shells):
    machine = shells.machine
    machine.start_daemon()
    _, one, two = left_by(
        shells,
        "api",
        "env -i $(type -p python serve) one 1 & serve two 1 & sleep 0.5",
        "one",
        "two",
    )
    shells.governor("protect", two)
    machine.kill_daemon()
    machine.start_daemon()
    until(lambda: shells.commands().keys() >= {one, two})
    assert shells.leftovers() == {one} and shells.commands()[two]["protected"]


def test_a_message_about_memory_says_what_leftovers_hold(shells):
    shells.machine.config.write_text("memory_limit = '400M'")
    other = shells.agent("web")
    _, pid = left_by(shells, "api", "serve one 100 &", "one")
    until(shells.leftovers)
    told = other.call("grow leak 900 200")["told"]
    assert re.search(r"`governor rm --leftovers` would free 1\d\d MiB", told)
    assert is_alive(pid)
    os.kill(pid, signal.SIGKILL)
    until(lambda: not shells.leftovers())
