"""The quick way into `submit` reads a command line as typer does, or leaves it to typer."""

import typer
from hypothesis import example, given, settings
from hypothesis import strategies as st

from governor.cli.app import app
from governor.cli.batch import quick_submit

SUBMIT = typer.main.get_command(app).commands["submit"]
OPTIONS = [name for parameter in SUBMIT.params for name in parameter.opts if name[0] == "-"]
ODD = ["", "-", "--", "-h", "--help", "--at-onc", "--name=", "-1", "a=b", "=", " 2", "\udcff"]
VALUES = ["0", "2", "1.5", "8G", "90s", "b1", "a b", "2999-01-01 06:00"]

option = st.sampled_from(OPTIONS)
word = st.sampled_from([*VALUES, *ODD, *OPTIONS])
value = st.just("2") | st.sampled_from(VALUES) | word
parts = st.one_of(
    st.tuples(option, value),
    st.tuples(option, value).map(lambda pair: ["=".join(pair)]),
    st.tuples(word),
)


@settings(max_examples=600)
@given(st.lists(parts, max_size=5))
@example([["--memory", "8G"], ["--at", "2999-01-01 06:00"], ["--cpus=1"], ["x", "--", "-h"]])
@example([["--after", "b1"], ["--after=b2"], ["--name", "--"], ["--", "--name", "--"]])
def test_what_it_reads_typer_reads_in_the_same_way(parts):
    words = [word for part in parts for word in part]
    if (quick := quick_submit.parse(words)) is None:
        return
    slow = SUBMIT.make_context("submit", list(words)).params
    assert not slow.pop("follow")
    slow = {key: list(each) if isinstance(each, tuple) else each for key, each in slow.items()}
    assert {key: each for key, each in slow.items() if each not in (None, [])} == {
        key: each for key, each in quick.items() if each != []
    }


def test_it_knows_every_option_but_follow():
    assert {*quick_submit.READERS, "--follow"} == set(OPTIONS)


def test_a_submit_to_a_running_queue_imports_nothing_slow(plain):
    plain.start_daemon(limit=0)
    plain.governor("submit", "true")
    command = "python", "-X", "importtime", "-m", "governor", "submit", "--after", "b1", "true"
    result = plain.run(*command)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert result.stdout == "b2\n" and "sqlite3" in imported
    assert not imported & {"typer", "psutil", "logging", "asyncio", "subprocess", "dataclasses"}
