"""`governor hook`, with stand-ins that follow each agent's documented format."""

import json
import signal
import subprocess

import pytest

from tests.machine import ROOMY, until

# It runs a call and then the hook that the settings name for the event, as its vendor describes.
AGENT = """
import json, re, subprocess, sys
settings, event, tool, command = json.loads(sys.argv[1]), *sys.argv[2:]
subprocess.run(["bash", "-c", command], start_new_session=True)
given = {"session_id": "s", "cwd": ".", "hook_event_name": event, "tool_name": tool}
given |= {"tool_input": {"command": command}, "tool_response": "\u00e9" * 10**6}
[group] = settings["hooks"][event]
[handler] = group["hooks"]
assert re.fullmatch(group["matcher"], tool) and handler["type"] == "command"
for _ in range(2):
    subprocess.run(handler["command"], shell=True, input=json.dumps(given).encode(), check=True)
"""


def has_waited(machine, count=1):
    until(
        lambda: sum(bool(j["waited"] > 1 and j["delay"]) for j in machine.jobs().values()) == count
    )


@pytest.mark.parametrize(
    ("name", "event", "tool", "advice"),
    [
        ("claude", "PostToolUse", "Bash", "Nothing is wrong"),
        ("claude", "PostToolUseFailure", "Bash", "a longer timeout"),
        ("codex", "PostToolUse", "Bash", "Nothing is wrong"),
        ("gemini", "AfterTool", "run_shell_command", "Nothing is wrong"),
    ],
)
def test_each_agent_is_told_of_a_wait_once(plain, name, event, tool, advice):
    plain.start_daemon(limit=0)
    settings = plain.governor("hook", "--settings", name).stdout
    call = "governor run true; :"
    agent = plain.start("python", "-c", AGENT, settings, event, tool, call, stdout=subprocess.PIPE)
    has_waited(plain)
    plain.ask("set", limit=ROOMY)
    answer = json.loads(agent.communicate()[0])
    told = answer["hookSpecificOutput"].pop("additionalContext")
    assert answer == {"hookSpecificOutput": {"hookEventName": event}} and agent.returncode == 0
    assert "true in" in told and "the limit is 0" in told and advice in told


def test_a_call_that_timed_out_in_the_queue_is_told_so_and_no_other_agent_is(shells):
    api, web = shells.agent("api", "-L 0"), shells.agent("web")
    assert "run it again" in api.call("timeout 2 governor run true")["told"]
    assert web.call("true")["told"] == api.call("true")["told"] == ""


def test_a_call_is_not_told_of_another_that_runs_beside_it(plain):
    plain.start_daemon(limit=0)
    agent = """
import subprocess, sys
subprocess.Popen(sys.argv[1], shell=True, start_new_session=True, stdout=subprocess.DEVNULL)
input()
subprocess.run(["governor", "hook"], input=b'{"hook_event_name": "AfterTool"}')
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    started = plain.start("python", "-c", agent, "governor run true; sleep 99; :", **pipes)
    has_waited(plain)
    plain.ask("set", limit=ROOMY)
    until(lambda: plain.ask("history"))
    assert started.communicate(b"\n")[0] == b""


@pytest.mark.parametrize("daemon", ["none", "running", "stopped"])
def test_it_never_fails_a_call(plain, daemon):
    if daemon != "none":
        plain.start_daemon().send_signal(signal.SIGSTOP if daemon == "stopped" else 0)
    after = '{"hook_event_name": "PostToolUse"'
    for event in (
        "",
        "[1]",
        "\udcff",
        "{}",
        "[" * 10**5,
        after + "}",
        after + ', "duration_ms": -1}',
    ):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        hook = plain.start("governor", "hook", **pipes)
        assert hook.communicate(event.encode(errors="surrogateescape")) == (b"", b"")
        assert hook.returncode == 0


def test_typed_at_a_terminal_it_says_what_it_is_for(plain):
    plain.terminal(f"{plain.prefix}/bin/governor", "hook").expect("--settings")
