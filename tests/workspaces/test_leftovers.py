"""What shells and agents leave running: seeing it, and ending it but nothing else."""

import os
import re
import signal

from tests.conftest import need_programs
from tests.machine import is_alive, lines, until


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
