"""A notice reaches a process's stderr, its terminal and its owner's desktop, and harms none."""

import asyncio
import fcntl
import os
import socket
import struct
import subprocess
from contextlib import suppress

import jeepney
import pytest
from jeepney.io.blocking import open_dbus_connection

from governor.linux import proc, streams
from governor.report import messenger
from governor.report.notices import Notices
from tests.conftest import need_programs
from tests.machine import PATIENCE_S, children, until

LINE = "a\x1b[2J <b>&\nb"
SHOWN = "governor: a\\x1b[2J <b>&\\nb"
FULL_SCREEN = "python -c 'import tty; tty.setraw(0); print(6 * 7); open(0).read(1)'"


@pytest.fixture(autouse=True)
def no_desktop(monkeypatch):
    monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)


def tell(way, pid, uid=None, line=LINE):
    async def main():
        await getattr(Notices({}), way)(proc.find(pid), uid or os.geteuid(), line)

    asyncio.run(main())


def socket_pair():
    return [end.detach() for end in socket.socketpair()]


@pytest.mark.parametrize("make", [os.pipe, socket_pair])
def test_a_pipe_or_socket_gets_one_line_of_text_and_keeps_its_flags(plain, make):
    ours, theirs = make()
    flags = fcntl.fcntl(theirs, fcntl.F_GETFL)
    tell("to_stderr", plain.start("sleep", "99", stderr=theirs).pid)
    assert fcntl.fcntl(theirs, fcntl.F_GETFL) == flags
    os.set_blocking(ours, False)
    assert os.read(ours, 999).decode() == SHOWN + "\n"


def test_a_file_gets_nothing(plain):
    with plain.log.open("w") as file:
        tell("to_stderr", plain.start("sleep", "99", stderr=file).pid)
    assert plain.log.read_text() == ""


@pytest.mark.parametrize("make", [os.pipe, socket_pair])
@pytest.mark.parametrize("is_full", [True, False])
def test_a_full_or_broken_stream_holds_nobody_up(plain, make, is_full):
    ours, theirs = make()
    os.set_blocking(theirs, False)
    with suppress(BlockingIOError):
        while is_full:
            os.write(theirs, bytes(4096))
    os.set_blocking(theirs, True)
    if not is_full:
        os.close(ours)
    process = proc.find(plain.start("sleep", "99", stderr=theirs).pid)
    code = "import sys; from governor.linux import proc, streams; p = proc.find(int(sys.argv[1]))"
    plain.run("python", "-c", f"{code}; streams.write(streams.borrow(p, 2), p, 'x')", process.pid)
    assert proc.find(process.pid)


def test_a_pipe_is_reached_without_the_right_to_trace(plain):
    process = plain.start("sleep", "99", stderr=subprocess.PIPE)
    stream = streams.reopen(proc.find(process.pid), 2)
    os.write(stream, b"x\n")
    os.close(stream)
    assert process.stderr.readline() == b"x\n"


def test_root_writes_as_the_owner(plain, users):
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    tell("to_stderr", plain.start("sleep", "99", stderr=theirs, uid=users[0]).pid, users[0])
    _, [(_, _, sender)], _, _ = ours.recvmsg(999, 99, socket.MSG_DONTWAIT)
    assert struct.unpack("iII", sender)[1:] == (users[0], users[0])


def test_a_process_that_is_not_the_users_own_gets_nothing(plain, users):
    process = plain.start("sleep", "99", stderr=subprocess.PIPE, uid=users[1])
    tell("to_stderr", process.pid, users[0])
    process.kill()
    assert process.stderr.read() == b""


def sleeper_in(terminal):
    return until(lambda: children(terminal.pid, lambda each: each.name == "sleep", True))[0].pid


@pytest.mark.parametrize("command", ["sleep 99", "setsid -w sleep 99 &>/dev/null </dev/null &"])
def test_the_owner_is_told_on_the_terminal_that_the_command_came_from(plain, command):
    terminal = plain.terminal()
    terminal.sendline(command)
    tell("to_owner", sleeper_in(terminal))
    terminal.expect_exact(SHOWN)


def test_root_tells_a_user_on_their_own_terminal(plain, users):
    terminal = plain.terminal()
    become = f"setpriv --reuid {users[0]} --regid {users[0]} --clear-groups"
    terminal.sendline(f"chown {users[0]} $(tty); {become} sleep 99")
    tell("to_owner", sleeper_in(terminal), users[0])
    terminal.expect_exact(SHOWN)


def test_no_other_device_is_opened_in_the_search_for_a_terminal(plain, monkeypatch):
    """Opening a device can have an effect, and for a job under `sudo` root would do it."""
    terminal, other = plain.terminal(), plain.terminal()
    opened, real_open = [], os.open
    terminal.sendline(f"sleep 99 2>{proc.link(other.pid, 'fd/0')}")
    process = proc.find(sleeper_in(terminal))

    def spy(path, flags):
        if flags & os.O_WRONLY:
            opened.append(os.stat(path).st_rdev)
        return real_open(path, flags)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", spy)
        os.close(streams.open_terminal(process))
    assert opened == [process.terminal]


@pytest.mark.parametrize("way", ["to_owner", "to_stderr"])
@pytest.mark.parametrize("program", [FULL_SCREEN, f'bash -c "{FULL_SCREEN}; :"'])
def test_nothing_is_written_over_a_full_screen_program(plain, way, program):
    terminal = plain.terminal()
    terminal.sendline(f"sleep 99 & {program}")
    terminal.expect(r"42\n")
    tell(way, sleeper_in(terminal))
    terminal.send("q")
    terminal.expect("ready> ")
    assert "governor:" not in terminal.before


@pytest.mark.parametrize(
    ("offers", "body"), [(["body-markup"], "a &lt;b&gt;&amp;\\n"), (["body"], "a <b>&\\n")]
)
def test_the_desktop_gets_a_notification_without_markup(plain, monkeypatch, offers, body):
    need_programs("dbus-daemon")
    address = f"unix:path={plain.work}/bus"
    options = ("--session", f"--address={address}", "--print-address")
    plain.start("dbus-daemon", *options, stdout=subprocess.PIPE).stdout.readline()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(plain.work))

    def serve(bus):
        while True:
            call = bus.receive(timeout=PATIENCE_S)
            member = call.header.fields[jeepney.HeaderFields.member]
            if member == "GetCapabilities":
                bus.send(jeepney.new_method_return(call, "as", (offers,)))
            elif member == "Notify":
                bus.send(jeepney.new_method_return(call, "u", (1,)))
                return call.body[4]

    async def main(bus):
        process = proc.find(plain.start("sleep", "99").pid)
        sending = Notices({}).to_owner(process, os.geteuid(), "a <b>&\n")
        return (await asyncio.gather(asyncio.to_thread(serve, bus), sending))[0]

    with open_dbus_connection(address) as bus:
        bus.send_and_get_reply(jeepney.message_bus.RequestName(messenger.NOTIFICATIONS))
        assert asyncio.run(main(bus)) == body
