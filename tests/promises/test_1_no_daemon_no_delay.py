import signal
import socket

import psutil
import pytest

from governor.shim import protocol, rescue
from tests.machine import PATIENCE_S, lines, until


def test_with_no_daemon_the_program_runs(plain):
    plain.wrap("echo")
    assert plain.governor("run", "echo", "hello").stdout == "hello\n"
    assert plain.run(plain.shims / "echo", "hello").stdout == "hello\n"
    assert plain.is_clean()


def test_a_dead_daemons_socket_is_no_daemon(machine):
    machine.start_daemon(limit=0)
    machine.kill_daemon()
    assert machine.governor("run", "echo", "hello").stdout == "hello\n"


def test_with_a_hung_daemon_the_program_runs_and_the_daemon_is_replaced(plain):
    plain.start_daemon("--policy", "classic", limit=77).send_signal(signal.SIGSTOP)
    assert plain.governor("run", "echo", "hello", patience=2).stdout == "hello\n"
    assert plain.finish(plain.daemon) == [-signal.SIGKILL]
    until(lambda: plain.governor("ctl", "status", status=None).returncode == 0)
    assert plain.ask("status").items() >= {"policy": "classic", "limit": 77}.items()
    assert until(plain.is_clean)


def test_a_daemon_that_answers_its_guardian_is_left_alone(plain):
    plain.start_daemon()
    guardian = psutil.Process(plain.ask("status")["guardian"])
    until(guardian.children)
    read_before = guardian.io_counters().read_count
    assert rescue.call_guardian(bytes(plain.spool))
    until(lambda: guardian.io_counters().read_count >= read_before + 2)  # the call and the answer
    assert plain.ask("status")["pid"] == plain.daemon.pid


@pytest.fixture
def answers(plain):
    """Stands in for the daemon, giving each connection the next answer."""
    plain.spool.mkdir()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(plain.spool / "msgsock"))
        listener.listen()
        listener.settimeout(PATIENCE_S)

        def give(*messages):
            for message in messages:
                with listener.accept()[0] as connection:
                    assert protocol.Request.decode(connection.recv(65536)).argv[0] == b"/bin/sh"
                    if message:
                        connection.send(message)

        yield give


@pytest.mark.parametrize("first", [protocol.encode_answer(protocol.POLL, b""), None, b"nonsense"])
def test_a_request_is_sent_again_until_it_is_answered(plain, answers, first):
    job = plain.start("governor", "run", "/bin/sh", "-c", "echo ran >> log")
    answers(first, first, protocol.encode_answer(protocol.RUN, b"0"))
    assert plain.finish(job) == [0]
    assert lines(plain.log) == ["ran"]


def test_terminate_means_that_the_program_never_runs(plain, answers):
    job = plain.start("governor", "run", "/bin/sh", "-c", "echo ran >> log")
    answers(protocol.encode_answer(protocol.TERMINATE, b"no"))
    assert plain.finish(job) == [125]
    assert lines(plain.log) == []
    assert plain.is_clean()


def test_with_a_hung_daemon_a_shell_runs_its_command(plain):
    plain.start_daemon(limit=0).send_signal(signal.SIGSTOP)
    hasty = "from governor import __main__; from governor.api import api;"
    hasty += "api.TIMEOUT_S = 0.2; __main__.main()"
    result = plain.run("python", "-c", hasty, "shell", "--wrap", "echo", "echo", "hello")
    assert result.stdout == "hello\n" and "running ungoverned" in result.stderr
