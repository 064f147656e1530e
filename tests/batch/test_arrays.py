"""Grids and lists of files."""

import io
import os
import subprocess
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from governor.batch import array
from governor.batch.template import Template
from governor.core.errors import Problem
from tests.machine import lines

NAMES = [b"a b", b"it's", b'"q"', b"$(touch x)", b"new\nline", b"\xff\xfe", b"{}", b"-n", b"*"]


def filled(*argv, **values):
    values = {name.strip("_").encode(): value for name, value in values.items()}
    [command] = Template([os.fsencode(word) for word in argv], values).commands([values])
    return command


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ("08-10", "08 09 10"),
        ("0-20:10, a-b", "0 10 20 a-b"),
        ("0.1-0.5:0.1", "0.1 0.2 0.3 0.4 0.5"),
        ("0-1:.25", "0.00 0.25 0.50 0.75 1.00"),
        ("1..3", "1 2 3"),
        ("01..10..4", "01 05 09"),
        ("-1..1", "-1 0 1"),
        ("-3--2", "-3 -2"),
        ("1e-3..3e-3:1e-3", "0.001 0.002 0.003"),
        ("1e-3,1e-4,-5,0.5", "1e-3 1e-4 -5 0.5"),
        ("2030-01-31,12:30,../up,v1..v2,3.11.2-1", "2030-01-31 12:30 ../up v1..v2 3.11.2-1"),
    ],
)
def test_a_list_has_ranges_and_words(given, values):
    assert array.values(given) == values.split()


@pytest.mark.parametrize(
    "given",
    [
        "0.1-0.5",
        "1e-4-1e-2",
        "3-1",
        "3-1:0",
        "1-3:0",
        "3..1..-1",
        "{1..3}",
        "a..e",
        "1 - 3",
        "1..",
        "",
    ],
)
def test_what_is_nearly_a_range_is_refused_with_the_right_spelling(given):
    with pytest.raises(Problem, match=r"1-100|0\.1-0\.5:0\.1"):
        array.values(given)


@pytest.mark.parametrize(
    "content",
    [
        b"a b\nc\n",
        b"a b\r\nc",
        b"a b\n\xef\xbb\xbfc",
        b"\xef\xbb\xbfa b\r\n\r\n \r\nc\r\n\r\n",
        b" a b\t\nc \n",
        b"a b\0c\0\n",
    ],
)
def test_a_list_as_people_save_it_reads_like_a_clean_one(content):
    assert array.from_file(io.BytesIO(content), "list") == (b"", [b"a b", b"c"])


def test_spaces_around_a_line_stay_if_a_file_has_that_name(tmp_path):
    (path := tmp_path / "a ").touch()
    assert array.from_file(io.BytesIO(bytes(path) + b"\n"), "list")[1] == [bytes(path)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *(("a.wav\r\nb.wav\r\n".encode(f"utf-16{order}"), "UTF-16") for order in ("", "le", "be")),
        (b"a\rb\r", "CR alone"),
        (b"\n \n", "no values"),
        (b"a\0" * 100_001, "over 100,000"),
    ],
    ids=range(6),
)
def test_a_list_that_cannot_be_read_is_refused_with_the_cause(content, cause):
    with pytest.raises(Problem, match=cause):
        array.from_file(io.BytesIO(content), "list")


@pytest.mark.parametrize(
    ("path", "parts"),
    [
        ("a.d/b.tar.gz", "a.d/b.tar b.tar.gz b.tar a.d"),
        ("a.d/b", "a.d/b b b a.d"),
        (".rc", ".rc .rc .rc ."),
        ("/a/b/", "/a/b/ b b /a"),
        ("/a", "/a a a /"),
    ],
)
def test_the_parts_of_a_path(path, parts):
    assert filled("{.}", "{/}", "{/.}", "{//}", _=path.encode()) == parts.encode().split()


def test_a_brace_that_names_no_array_stays():
    words = "{print $1}", "{{lr}}", "${lr}", "{lr2}", "{lr.}", "{}"
    assert filled(*words, lr=b"0.1") == [b"{print $1}", b"{0.1}", b"${lr}", b"{lr2}", b"0", b"{}"]


@settings(max_examples=150)
@given(
    st.sampled_from(["sh", "bash"]),
    st.lists(
        st.sampled_from([*"'\"`\\$#(){}<* \n;", "$(", "<<", "${x}", "{}", "echo "]), max_size=6
    ),
)
@example("sh", ["# "])
@example("sh", ['"$(echo ', "{}", ')"'])
@example("bash", ["$'", "{}", "'"])
def test_no_script_runs_a_value_as_code(shell, pieces):
    value = b"'\"\\\n;echo RAN$((1+1))\n`echo RAN$((1+1))`$(echo RAN$((1+1)))'\""
    for end in ("", "'", '"', ")", "`"):
        try:
            command = filled(shell, "-c", f"set -f; echo {''.join(pieces)}{{}}{end}", _=value)
        except Problem:
            continue
        result = subprocess.run(command, capture_output=True, cwd="/proc", stdin=subprocess.DEVNULL)
        assert b"RAN2" not in result.stdout + result.stderr


@pytest.mark.parametrize("shell", [("sh", "-c"), ("env", "bash", "-ceo", "pipefail", "--")])
@pytest.mark.parametrize("name", NAMES)
def test_a_value_is_one_word_of_a_script_in_any_quotes(shell, name):
    command = filled(*shell, """printf '[%s]' {} "x/{} y" 'x/{} y'""", _=name)
    assert subprocess.check_output(command) == b"[%s][x/%s y][x/%s y]" % (name, name, name)


@pytest.mark.parametrize(
    "argv",
    [
        ("bash", "-c", 'bash -c "echo {}"'),
        ("bash", "-c", "trap 'echo {}' EXIT"),
        ("sh", "-c", 'exec "$@"', "sh", "sh", "-c", "echo {}"),
    ],
)
def test_a_script_inside_another_runs_no_value(argv):
    with suppress(Problem):
        assert subprocess.check_output(filled(*argv, _=b"x;echo ran")) == b"x;echo ran\n"


@pytest.mark.parametrize("given", ["1:10", "0.1:0.5:0.1", "1 2 3", "1-3:", "chr1-chr22", "[1,2]"])
def test_another_languages_list_is_not_taken_for_one_word(given):
    with pytest.raises(Problem, match="write 1-100"):
        array.values(given)


def test_the_arguments_of_a_script_file_are_not_quoted():
    assert filled("bash", "run.sh", "-c", "{}", _=b"a b")[-1] == b"a b"


def test_a_grid_has_every_combination_and_its_results_can_be_tabulated(plain, queue):
    script = "echo {lr}/{seed}/$GOVERNOR_INDEX_seed >> log"
    flags = "--array", "lr=0.1,0.01", "--array", "seed=1-3", "--at-once", 1
    assert queue.submit(script, *flags).split() == [f"b{n}" for n in range(1, 7)]
    queue("wait")
    grid = [{"lr": lr, "seed": seed} for lr in ("0.1", "0.01") for seed in "123"]
    assert lines(plain.log) == ["{lr}/{seed}/{seed}".format(**each) for each in grid]
    assert [(job["values"], job["tries"]) for job in queue.ended().values()] == [
        (v, 1) for v in grid
    ]
    assert "lr=0.01 seed=3" in queue("history")


def test_any_file_name_reaches_its_job_as_it_is(plain, queue):
    (source := plain.work / "in.d").mkdir()
    for name in NAMES:
        (source / os.fsdecode(name + b".wav")).write_bytes(name)
    submit = "find . -name '*.wav' -print0 | governor submit --array-from -"
    plain.run("sh", "-c", f"{submit} cp {{}} {{.}}.mp3 && {submit} sh -c 'cat < {{}} > ./{{/.}}'")
    queue("wait")
    for name in map(os.fsdecode, NAMES):
        copies = source / f"{name}.mp3", plain.work / name
        assert [each.read_bytes() for each in copies] == [os.fsencode(name)] * 2
    assert not (plain.work / "x").exists()
    assert {"value": "./in.d/\\xff\\xfe.wav"} in [job["values"] for job in queue.ended().values()]
    assert all(map(str.isprintable, (queue("history") + queue("show", "b5")).splitlines()))


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("--array 1-2 --array a,b echo {}", "name the others"),
        ("--array n=1 --array n=2 echo {n}", "n is given twice"),
        ("--array seed=1-2 echo {}", "write {seed}"),
        ("--array batch-size=1,2 echo", "cannot be a name"),
        ("--array a=1-1000 --array b=1-1000 echo {a}{b}", "1,000,000 jobs"),
        ("--array *,b sh -c `{}`", "after the script"),
        ("--after-each x echo", "give an array"),
    ],
)
def test_a_mistake_in_a_grid_queues_nothing(queue, words, remedy):
    assert remedy in queue.refusal("submit", *words.split(), status=2)
    assert not queue.directory.exists()


def test_words_with_equals_signs_are_still_a_list():
    assert array.from_option("lr=1,lr=2") == (b"", [b"lr=1", b"lr=2"])
