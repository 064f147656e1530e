import shlex

import pytest
import typer

from governor.cli import help_command
from governor.cli.app import app
from governor.cli.common import Command
from tests.machine import until

ROOT = typer.main.get_command(app)
COMMANDS = {**ROOT.commands, **{f"ctl {n}": c for n, c in ROOT.commands["ctl"].commands.items()}}


def test_every_command_is_in_a_group():
    grouped = [name for names in help_command.GROUPS.values() for name in names]
    assert sorted([*grouped, "help"]) == sorted(ROOT.commands)


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"ctl"}))
def test_every_command_has_examples_that_parse(name):
    examples = COMMANDS[name].help.partition("\b\n")[2].splitlines()[1:]
    assert examples
    for example in examples:
        words = shlex.split(example.partition(">")[0])[1:]
        length = 2 if words[0] == "ctl" else 1
        assert COMMANDS[" ".join(words[:length])].help == COMMANDS[name].help
        COMMANDS[name].make_context(name, words[length:])


@pytest.mark.parametrize("words", ["", "run", "shell", "ctl move"])
def test_help_is_the_same_as_the_option(plain, words):
    shown = plain.governor("help", *words.split()).stdout
    assert shown == plain.governor(*words.split(), "-h").stdout
    assert f"governor {words or 'shell'} " in shown.partition("\n")[2]
    assert ("Queue batch jobs:" in shown) == (not words)


@pytest.mark.parametrize(("typed", "meant"), [("kill 7", "rm"), ("list", "queue")])
def test_other_tools_names_point_to_ours(plain, typed, meant):
    assert f"use `governor {meant}`" in plain.refusal(*typed.split(), status=2)


def test_status_is_short_for_ctl_status(plain):
    plain.start_daemon()
    assert plain.json("status")["pid"] == plain.daemon.pid


def test_bash_completes_commands_and_job_ids(plain):
    def completions(line):
        words = shlex.join(line.split(" "))
        script = f'eval "$(governor completion bash)"; COMP_WORDS=({words});'
        script += (
            f"COMP_CWORD={line.count(' ')}; _governor_completion governor; echo ${{COMPREPLY[*]}}"
        )
        result = plain.run("bash", "-c", script)
        assert not result.stderr
        return result.stdout.split()

    assert completions("governor rm ") == completions("governor log ") == []
    plain.start_daemon()
    plain.governor("wait", plain.governor("submit", "true").stdout.strip())
    plain.ask("set", limit=0)
    job = plain.marker("x")
    plain.governor("submit", "true")
    until(lambda: len(plain.jobs()) == 2)
    assert completions("governor su") == ["submit"]
    assert completions("governor rm ") == completions("governor ctl move ") == [str(job.pid), "b2"]
    assert completions("governor log ") == ["b1", "b2"]
    assert completions("governor ctl freeze b") == ["b2"]


def test_the_common_options_of_submit_are_on_the_first_screen(plain):
    shown = plain.governor("submit", "--help", env={"COLUMNS": "80"}).stdout.splitlines()
    first = {word for line in shown[:24] for word in line.split()[:1]}
    assert first >= {"--name", "--cpus", "--memory", "--after", "--array", "--array-from"}
    assert max(map(len, shown)) <= 80


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("submit --name a --name b true", 2),
        ("submit --array-from a --array-from=b true", 2),
        ("run --cpus 1 --cpus 2 true", 125),
        ("shell --name a --name b true", 2),
        ("ctl set -L 1 --limit 2", 2),
        ("history --limit 1 --limit 2", 2),
    ],
)
def test_an_option_that_is_repeated_in_vain_is_refused(plain, words, status):
    assert "is given more than once" in plain.refusal(*words.split(), status=status)


def test_every_command_with_options_checks_for_that():
    root = typer.main.get_command(app)
    commands = [*root.commands.values(), *root.commands["ctl"].commands.values()]
    unchecked = {each.name for each in commands if not isinstance(each, Command)}
    assert unchecked == {"run", "ctl", "help", "completion"}
