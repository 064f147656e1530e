"""Inside an agent's sandbox: all is read-only, with its own pids and no Unix sockets."""

import asyncio
import errno
import json
import os
import socket
import struct
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from governor.api import answers
from governor.api.answer_files import LEAST_REST_S, AnswerFiles
from tests.conftest import need, need_programs
from tests.machine import PATIENCE_S, until

SYS_SOCKET = {"x86_64": (41, 42), "aarch64": (198, 203)}.get(os.uname().machine)  # and connect
LOAD, IF_EQUAL, RETURN, ALLOW, FAIL = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
WALLS = "--ro-bind / / --dev /dev --proc /proc --unshare-user --unshare-pid --as-pid-1"


def seccomp_filter(call):
    steps = [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 3, SYS_SOCKET[call == "connect"]), (LOAD, 0, 0, 16)]
    steps += [(IF_EQUAL, 0, call == "socket", socket.AF_UNIX)]
    steps += [(RETURN, 0, 0, FAIL | errno.EPERM), (RETURN, 0, 0, ALLOW)]
    return b"".join(struct.pack("HBBI", *step) for step in steps)


@pytest.fixture
def sandbox(plain):
    """Returns a command line's first words, given the system call that is to fail."""
    need_programs("bwrap")
    need(SYS_SOCKET, "needs x86-64 or AArch64")
    works = plain.run("bwrap", *WALLS.split(), "true", status=None).returncode == 0
    need(works, "needs user namespaces")

    def words(call="socket", more=""):
        (plain.directory / "filter").write_bytes(seccomp_filter(call))
        script = f'bwrap {WALLS} {more} --seccomp 9 "$@" 9< {plain.directory}/filter'
        return "sh", "-c", script, "sh"

    return words


@pytest.mark.parametrize("call", ["socket", "connect"])
def test_queue_status_and_explain_answer_afresh_and_run_says_that_it_cannot_wait(
    plain, sandbox, call
):
    def inside(*arguments, **options):
        return plain.run(*sandbox(call), "governor", *arguments, **options)

    assert inside("run", "true").stderr == ""
    plain.start_daemon(limit=0)
    assert inside("queue").stdout == "no jobs\n"
    plain.governor("submit", "echo", "later")
    plain.marker("x")
    until(lambda: len(plain.jobs()) == 2)
    listed = inside("queue").stdout
    assert "the limit is 0" in listed and "echo x" in listed and "echo later" in listed
    assert "limit 0" in inside("status").stdout
    assert "so far" in inside("explain").stdout
    assert "without waiting its turn" in inside("run", "true").stderr
    assert inside("run", "true", env={"LOAD": "quiet"}).stderr == ""
    assert plain.run(*sandbox(call), "governor-run", "true").stderr == ""  # it runs compilers
    assert "forbids Unix sockets" in inside("rm", "--all", status=1).stderr
    plain.kill_daemon()
    assert "no daemon answers" in inside("status", status=1).stderr


def test_an_agents_command_learns_of_its_own_compilers_wait(plain, sandbox):
    need_programs("cc")
    plain.start_daemon(limit=0)
    plain.run("mkfifo", "gate.c")  # or the compiler could end before it is caught
    script = "cc -pipe -S -o - gate.c & until governor queue | grep -q queued; do :; done"
    script += "; governor explain"
    said = plain.governor("shell", "--", *sandbox(), "sh", "-c", script, cwd=plain.work).stdout
    assert "In this terminal:" in said and "cc in" in said


def test_roots_daemon_shows_each_user_only_their_own(plain, sandbox, users):
    plain.start_daemon(limit=0)
    for uid in users[:2]:
        plain.marker(f"secret-of-{uid}", uid=uid)
    listed = plain.run(*sandbox(), "governor", "queue", "--json", uid=users[0]).stdout
    assert len(json.loads(listed)) == 2
    assert f"secret-of-{users[0]}" in listed and f"secret-of-{users[1]}" not in listed
    everything = plain.run("grep", "-rsh", "secret", plain.spool, uid=users[2], status=None)
    assert everything.stdout == ""


def test_a_sandbox_that_hides_the_spool_is_named_as_the_cause(plain, sandbox):
    plain.start_daemon()
    job = plain.submit("true")
    until(lambda: list(plain.state_directory.glob("history-*")))
    home = plain.env["HOME"]
    hidden = sandbox(more=f"--tmpfs {plain.directory} --ro-bind {home} {home} --chdir /")
    inside = ("shell", "--", *hidden, "governor")
    assert "let the sandbox read" in plain.governor(*inside, "queue", status=1).stderr
    assert "without waiting its turn" in plain.governor(*inside, "run", "true").stderr
    assert "sh in" in plain.governor(*inside, "explain", job.pid).stdout


def test_a_named_program_is_held_although_its_shim_cannot_ask(plain, sandbox):
    plain.start_daemon(limit=0)
    plain.start("governor", "shell", "--wrap", "sleep", "--", *sandbox(), "sh", "-c", "sleep 99; :")
    [pid] = until(lambda: plain.in_state("queued"))
    assert plain.jobs()[pid]["program"] == "sleep"


def test_a_flood_of_knocks_gets_few_answers_and_a_later_knock_gets_its_own(tmp_path):
    wakes = []

    class Counted(AnswerFiles):
        def _answer(self, *arguments):
            wakes.append(time.monotonic())
            return super()._answer(*arguments)

    async def flood():
        nothing = SimpleNamespace(queue=lambda _: [], of=lambda _: [])
        with closing(Counted(tmp_path, nothing, nothing, dict)) as files:
            files.open()
            began = time.monotonic()
            for _ in range(2000):
                (files.directory / answers.KNOCK).read_bytes()
                await asyncio.sleep(0)
            assert 0 < len(wakes) <= 2 + (time.monotonic() - began) / LEAST_REST_S
            for _ in range(3):
                assert await asyncio.to_thread(answers.refresh, tmp_path, PATIENCE_S)

    asyncio.run(flood())
