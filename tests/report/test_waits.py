"""The notice of a long wait reaches whoever waits, and nobody else."""

import re
import subprocess
from pathlib import Path

import pexpect
import pytest

from tests.conftest import need_programs
from tests.machine import ROOMY, until

AGENT = ("python", str(Path(__file__).parents[1] / "agent.py"))
VERBOSE = {"LOAD": "verbose"}
IMPATIENT = "from governor import __main__; from governor.report import waits;"
IMPATIENT += "waits.LONG_WAIT_S = 0; __main__.main()"
# `LOAD=verbose` makes a shim print `queued`, which these tests are not about.
WAITS = "governor run true 2>/dev/null; :"


@pytest.fixture
def paused(plain):
    plain.start_daemon(limit=0, command=("python", "-c", IMPATIENT))
    return plain


def heard(machine, number=0):
    path = machine.work / f"stderr.{number}"
    return path.read_text() if path.exists() else ""


def test_each_of_an_agents_commands_hears_from_the_shell_above_it(paused):
    command = ("governor", "shell", "--", *AGENT, WAITS, WAITS)
    shell = paused.start(*command, env=VERBOSE, stderr=subprocess.PIPE)
    for number in (0, 1):
        line = until(lambda number=number: heard(paused, number))
        assert re.fullmatch(rf"{shell.pid} governor: true .* the limit is 0; .*explain`\n", line)
        paused.ask("thaw", *paused.jobs())
    assert shell.communicate()[1] == b""


@pytest.mark.parametrize(
    ("command", "env"),
    [
        ((*AGENT, WAITS), {}),
        ((*AGENT, f"exec 3>&2 2>log; {WAITS}"), VERBOSE),
        ((*AGENT, "cc -c a.c"), VERBOSE),
        (("ninja",), VERBOSE),
    ],
    ids=["not verbose", "a file", "a compiler", "a build tool's pipe"],
)
def test_otherwise_only_the_shell_speaks(paused, command, env):
    need_programs("cc", "ninja")
    (paused.work / "a.c").write_text('#include "gate"\n')
    (paused.work / "build.ninja").write_text(f"rule r\n  command = {WAITS}\nbuild a: r\n")
    paused.run("mkfifo", "gate")  # or the compiler could end before it is caught
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    shell = paused.start("governor", "shell", "--", *command, env=env, **pipes)
    assert "the limit is 0" in shell.stderr.readline()
    paused.ask("rm", *paused.jobs())
    assert "has waited" not in shell.communicate()[0] + heard(paused)
    assert not paused.log.exists() or paused.log.read_text() == ""


def test_an_agents_screen_is_left_as_it_is(paused):
    governor = f"{paused.prefix}/bin/governor"
    terminal = paused.terminal(governor, "shell", "--", *AGENT, WAITS, f"LOAD=verbose {WAITS}")
    until(lambda: any(job["delay"] for job in paused.jobs().values()))  # the same round tells
    paused.ask("thaw", *paused.jobs())
    until(lambda: heard(paused, 1))
    paused.ask("set", limit=ROOMY)
    terminal.expect(pexpect.EOF)
    assert "has waited" not in terminal.before
