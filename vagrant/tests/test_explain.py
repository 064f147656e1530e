"""What only a real kernel and the real service show: Yama, and the unit's restrictions."""

import pytest
from guest import COMPILE, until

AGENT = b"""
import socket, subprocess, sys
ours, theirs = socket.socketpair()
command = subprocess.Popen(["bash", "-c", sys.argv[1]], stderr=theirs, start_new_session=True)
print(ours.recv(999).decode(), flush=True)
subprocess.run(["governor", "ctl", "set", "-L", "1"])
command.wait()
"""


@pytest.fixture
def yama(guest):
    before = guest.run("cat /proc/sys/kernel/yama/ptrace_scope").strip()
    guest.run("echo 1 > /proc/sys/kernel/yama/ptrace_scope")
    yield
    guest.run(f"echo {before} > /proc/sys/kernel/yama/ptrace_scope")


def test_under_yama_the_notice_reaches_the_socket_of_an_agents_command(guest, no_root_daemon, yama):
    login = guest.log_in()
    guest.write("/tmp/agent.py", AGENT)
    guest.run("chmod 644 /tmp/agent.py")
    command = f"LOAD=verbose governor shell -L 0 -- python3 /tmp/agent.py '{COMPILE}; :'"
    assert "it is not hung" in login.run(command, seconds=300)


def test_the_service_answers_a_user_who_may_have_no_unix_socket(guest):
    guest.configure(limit=0)
    own, other = guest.log_in("user1"), guest.log_in("user2")
    own.queue_job("mine")
    other.queue_job("theirs")
    sandbox = "systemd-run --quiet --pipe --uid=user1 -p RestrictAddressFamilies=AF_INET"
    listed = until(lambda: guest.run(f"{sandbox} $(command -v governor) queue"), "the queue")
    assert "mine" in listed and "user2" in listed and "theirs" not in listed
