import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from governor.linux import proc
from governor.workspaces import desktop
from tests.conftest import need_programs, need_root
from tests.machine import lines, until

# It connects to its first argument, and starts the second, which must write a pid to `pid`.
PROGRAM = """
import os, pty, socket, subprocess, sys, time
link = socket.socket(socket.AF_UNIX)
link.connect(sys.argv[1])
sleep = "import os, signal; print(os.getpid(), file=open('pid', 'w')); signal.pause()"
helper = [sys.executable, "-c", sleep]
exec(sys.argv[2])
time.sleep(999)
"""
ITSELF = "print(os.getpid(), file=open('pid', 'w'), flush=True)"


@pytest.fixture
def judge():
    """Starts a program that is connected to a server of ours, and says whether `pid` is in use."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def end(program):
            for process in [*psutil.Process(program.pid).children(recursive=True), program]:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)

        def judge(address, then, *arguments, prefix=()):
            (path := directory / address).parent.mkdir(exist_ok=True)
            server = stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
            for name in ("make", "cc", "governor"):
                shutil.copy("/usr/bin/timeout", directory / name)
            argv = [*prefix, sys.executable, "-c", PROGRAM, path, then, *arguments]
            program = subprocess.Popen(argv, cwd=directory, stdin=subprocess.DEVNULL)
            stack.callback(end, stack.enter_context(program))
            stack.enter_context(server.accept()[0])
            process = proc.find(int(until(lambda: lines(directory / "pid"))[0]))
            # This test holds the server's end, so the ancestors stop below it.
            above = list(proc.ancestors(process))
            return desktop.is_on_desktop(
                process, above[: [p.pid for p in above].index(os.getpid())]
            )

        yield judge


@pytest.mark.parametrize("address", [".X11-unix/X4071", "wayland-1", "pipewire-0", "pulse/native"])
def test_a_program_that_is_connected_to_the_display_or_sound_server_is_in_use(judge, address):
    assert judge(address, ITSELF)


@pytest.mark.parametrize("address", ["bus", "wayland-0.lock", "postgres"])
def test_another_connection_does_not_count(judge, address):
    assert not judge(address, ITSELF)


@pytest.mark.parametrize("options", ["", "start_new_session=True"])
def test_its_helpers_are_in_use(judge, options):
    assert judge("wayland-0", f"subprocess.run(helper, {options})")


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run(['./make', '999', *helper])",
        "subprocess.run(['./cc', '999', *helper])",
        "subprocess.run(['./governor', '999', *helper])",
        "subprocess.run(['sh', '-c', '\"$@\"; :', 'sh', *helper])",
        "pty.fork()[0] or os.execvp('timeout', ['timeout', '999', *helper])",
        "pty.fork()[0] or os.execvp('setsid', ['setsid', '-fw', *helper])",
    ],
    ids=["build", "compiler", "governed shell", "shell", "terminal", "detached in a terminal"],
)
def test_its_builds_and_commands_are_not(judge, start):
    assert not judge("wayland-0", start)


def test_a_headless_browser_is_not_in_use_although_it_has_sound(judge):
    assert not judge("pulse/native", "subprocess.run(helper)", "--headless=new")


def test_a_program_in_a_sandbox_with_no_network_is_in_use(judge):
    need_root()
    need_programs("unshare")
    assert judge("wayland-0", ITSELF, prefix=["unshare", "--net"])


def test_a_display_that_ssh_forwards_counts(judge):
    for display in range(4000, 4100):
        with suppress(OSError), socket.create_server(("127.0.0.1", 6000 + display)) as server:
            then = f"x11 = socket.create_connection({server.getsockname()}); {ITSELF}"
            assert judge("bus", then, prefix=["env", f"DISPLAY=localhost:{display}.0"])
            return
    pytest.fail("no port was free")


def test_a_display_that_only_tests_see_does_not_count(judge, tmp_path, request):
    stand_in = subprocess.Popen([shutil.copy("/bin/sleep", tmp_path / "Xvfb"), "999"])
    request.addfinalizer(stand_in.wait)
    request.addfinalizer(stand_in.kill)
    display = 10**6 + stand_in.pid  # no real server has this number
    with open(f"/tmp/.X{display}-lock", "x") as lock:
        request.addfinalizer(Path(lock.name).unlink)
        lock.write(f"{stand_in.pid:10}\n")
    assert not judge(f".X11-unix/X{display}", ITSELF)
