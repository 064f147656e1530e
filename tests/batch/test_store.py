"""The store and the job file, with no process."""

import io
import itertools
import os
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor.batch import job_file
from governor.batch.run import runner
from governor.batch.run.stock import Stock
from governor.batch.store import schema, store
from governor.batch.store.attempt import Intent, Start
from governor.batch.store.context import Context
from governor.batch.store.directory import Directory
from governor.batch.store.job import (
    ENDED,
    MOST_LANES,
    UNSUCCESSFUL,
    Options,
    Result,
    State,
    Submission,
)
from governor.batch.store.journal import Journal
from governor.batch.store.post import own_key
from governor.core.errors import Problem
from governor.linux import proc

CONTEXT = Context(b"A=1\0", 0o022, 0, [0], {}, [])
VERSION_1 = Path(__file__).parent.parent / "stored/batch-1.sql"


@pytest.fixture
def directory(tmp_path):
    return Directory(tmp_path / "batch/host")


def submit(jobs, after=(), command=(b"true",)):
    [number] = jobs.submit(
        Submission([list(command)], b"/", Options(), after=[f"b{n}" for n in after]), CONTEXT
    )
    return number


def ready(jobs):
    found = (job for _, first in jobs.lanes() for job in jobs.ready(first, 99))
    return sorted(found, key=lambda job: job.position)


def end_or_retry(jobs, action, data):
    """Finish ("f") or fail ("x") a ready job, or retry ("r") a failed one, if there is one."""
    due, failed = ready(jobs), jobs.in_state(State.FAILED)
    with jobs.transaction():
        if action in "fx" and due:
            result = Result(State.FINISHED if action == "f" else State.FAILED, 1.0)
            jobs.end([data.draw(st.sampled_from(due))], result)
        elif action == "r" and failed:
            jobs.retry([data.draw(st.sampled_from(failed))], CONTEXT)


@settings(max_examples=40)
@given(st.data())
def test_a_job_is_ready_or_skipped_exactly_as_its_dependencies_say(data):
    with (
        tempfile.TemporaryDirectory() as scratch,
        store.opened(Directory(Path(scratch, "batch/host")), create=True) as jobs,
    ):
        needs = {submit(jobs): set()}
        for action in data.draw(st.lists(st.sampled_from("ssfxr"), max_size=15)):
            if action == "s":
                after = data.draw(st.sets(st.sampled_from(sorted(needs)), max_size=2))
                command = b"true", b"%d" % len(needs)  # the same one would replace a failed job
                needs[submit(jobs, after, command)] = after
            else:
                end_or_retry(jobs, action, data)

            assert jobs.backlog() == len(jobs.in_state(State.QUEUED))
            states = {job.number: job.state for job in jobs.named(needs)}
            for number, after in needs.items():
                is_blocked = any(states[each] in UNSUCCESSFUL for each in after)
                assert (states[number] is State.SKIPPED) == is_blocked
            assert [job.number for job in ready(jobs)] == [
                number
                for number, after in needs.items()
                if states[number] is State.QUEUED
                and all(states[each] is State.FINISHED for each in after)
            ]


def test_a_retry_does_not_bring_back_a_skipped_job_that_has_been_replaced(directory):
    with store.opened(directory, create=True) as jobs:
        first = submit(jobs)
        skipped = submit(jobs, [first])
        with jobs.transaction():
            jobs.end(jobs.named([first]), Result(State.FAILED, 1.0))
        newer = submit(jobs)
        with jobs.transaction():
            jobs.retry(jobs.named([first]), CONTEXT)
        [old] = jobs.named([skipped])
        assert (old.state, old.replaced_by) == (State.SKIPPED, newer)
        assert {job.number for job in ready(jobs)} == {first, newer}


def test_an_attempt_either_starts_or_is_withdrawn(directory):
    with store.opened(directory, create=True) as jobs:
        submit(jobs)
        start = Start("an earlier boot", (os.getpid(), proc.find(os.getpid()).start), (1, 1), 1, 0)
        [(job, _)], lock = jobs.offer(lambda: ready(jobs)[:1])
        assert jobs.attempt(job).withdraw()
        with pytest.raises(FileExistsError):
            jobs.attempt(job).claim(start)
        os.close(lock)
        jobs.settle()

        [(job, _)], lock = jobs.offer(lambda: ready(jobs)[:1])
        jobs.attempt(job).claim(start)
        assert not jobs.attempt(job).withdraw()
        os.close(lock)
        jobs.settle()
        [job] = jobs.named([1])
        assert job.result.describe() == "interrupted: the machine was restarted"


@pytest.mark.parametrize(
    ("boot", "is_spawned", "state"),
    [
        (proc.THIS_BOOT, False, State.QUEUED),
        (proc.THIS_BOOT, True, State.INTERRUPTED),
        ("an earlier boot", False, State.INTERRUPTED),
    ],
    ids=["killed before the spawn", "killed after it", "a power cut"],
)
def test_a_job_is_queued_again_only_if_it_surely_has_not_run(directory, boot, is_spawned, state):
    with store.opened(directory, create=True) as jobs:
        submit(jobs)
        [(job, _)], lock = jobs.offer(lambda: ready(jobs))
        supervised = jobs.attempt(job)
        assert supervised.take_over()
        supervised.write(Intent(boot, (1, 1)))
        directory.trigger((1, 1)).write_bytes(b"" if is_spawned else bytes(job.number))
        assert not jobs.attempt(job).withdraw()
        supervised.let_go()
        os.close(lock)
        jobs.settle()
        assert jobs.named([1])[0].state is state


@pytest.mark.parametrize("has_ended", [False, True])
def test_after_a_power_cut_a_reserved_job_is_not_run_again(directory, monkeypatch, has_ended):
    with store.opened(directory, create=True) as jobs:
        jobs.submit(Submission([[b"true"]] * 3, b"/", Options()), CONTEXT)
        [(first, _), *_], lock = jobs.offer(lambda: ready(jobs))
        jobs.attempt(first).reserve([1, 2])
        if has_ended:
            jobs.attempt(first).end_reservation()
        os.close(lock)
        monkeypatch.setattr(proc, "THIS_BOOT", "the next boot")
        jobs.settle()
        assert [job.number for job in ready(jobs)] == ([1, 2, 3] if has_ended else [3])


@given(st.lists(st.tuples(st.sampled_from(["intent", "withdrawn"]), st.integers(1, 30))))
def test_a_journal_has_one_winner_however_its_lines_are_cut_or_read(writes):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        eager, whole = Journal(file.name), []
        for kind, length in writes:
            line = b'\n[7,"%s",true]' % kind.encode()
            whole += [kind] * (length >= len(line))
            for part in (line[: length // 2], line[length // 2 : length]):
                file.write(part)
                eager.catch_up()
        (late := Journal(file.name)).catch_up()
    assert list(eager.notes.get(7, ())) == list(late.notes.get(7, ())) == whole[:1]


def test_old_jobs_are_forgotten_unless_a_remaining_one_comes_after_them(directory):
    with store.opened(directory, create=True) as jobs:
        old, needed, recent = submit(jobs), submit(jobs), submit(jobs)
        with jobs.transaction():
            jobs.end(jobs.named([old, needed]), Result(State.FAILED, 1.0))
            jobs.end(jobs.named([recent]), Result(State.FINISHED, time.time()))
        skipped = submit(jobs, [needed])
        assert jobs.forget(jobs.ended_before(time.time() - runner.KEPT_S)) == [old]
        assert [job.number for job in jobs.in_state(*ENDED)] == [needed, recent, skipped]
        assert jobs.forget(jobs.in_state(*ENDED)) == [needed, recent, skipped]


def test_the_first_format_opens_and_a_newer_one_is_left_alone(directory):
    directory.create()
    with closing(sqlite3.connect(directory.database)) as connection:
        connection.executescript(VERSION_1.read_text())
    with store.opened(directory) as jobs:
        failed, skipped, held = jobs.named([1, 2, 3])
        assert (failed.result.status, failed.options.name, failed.argv[0]) == (3, "trial", b"sh")
        assert (skipped.state, held.state) == (State.SKIPPED, State.HELD)
        assert jobs.context(held).umask == 0o022 and jobs.unmet([skipped]) == {2: [1]}
        assert submit(jobs) == 4
        assert [job.number for job in ready(jobs)] == [4]
        with jobs.transaction():
            jobs.retry([failed], CONTEXT)
            jobs.set_state([held], State.QUEUED)
        assert [job.number for job in ready(jobs)] == [1, 3, 4] and jobs.backlog() == 4
        assert jobs.named([1])[0].lane[1:] == ("trial", "sh", 2, 2**30, "")
    with closing(sqlite3.connect(directory.database)) as connection:
        connection.execute(f"PRAGMA user_version = {schema.VERSION + 1}")
    with pytest.raises(Problem, match="newer release"), store.opened(directory):
        pass


def test_the_second_format_opens_and_is_then_closed_to_runners_that_know_no_gpus(directory):
    directory.create()
    with closing(sqlite3.connect(directory.database)) as connection:
        connection.executescript(VERSION_1.with_name("batch-2.sql").read_text())
        connection.executescript("UPDATE jobs SET item = 'é=1' WHERE id = 2")
    with store.opened(directory) as jobs:
        failed, queued = jobs.named([1, 2])
        assert (failed.result.status, queued.lane[1:]) == (3, ("trial", "true", 2, None, ""))
        assert (failed.values, queued.values) == ({}, {b"": "é=1".encode()})
        assert [job.number for job in ready(jobs)] == [2] and not queued.options.gpu_ask
    with closing(sqlite3.connect(directory.database)) as connection:
        assert connection.execute("PRAGMA user_version").fetchone()[0] > 2


def test_a_job_that_ran_out_of_memory_is_tried_again_with_more_room(directory):
    with store.opened(directory, create=True) as jobs:
        jobs.submit(Submission([[b"true"]], b"/", Options(retries=1)), CONTEXT)
        for state in (State.QUEUED, State.OUT_OF_MEMORY):
            [(job, _)], lock = jobs.offer(lambda: ready(jobs)[:1])
            jobs.attempt(job).write(Result(State.OUT_OF_MEMORY, 2.0, began=1.0, peak_memory=2**30))
            os.close(lock)
            jobs.settle()
            [job] = jobs.named([1])
            assert (job.state, job.lane.memory) == (state, 2**31)


def steps_to(work, directory):
    """Count SQLite's own instructions, which unlike time do not depend on the machine."""
    steps = itertools.count()
    with store.opened(directory) as jobs:
        jobs._database._connection.set_progress_handler(lambda: next(steps) < 0, 1)
        work(jobs)
    return next(steps)


def test_the_cost_of_a_job_does_not_grow_with_the_queue(tmp_path):
    def run_one(jobs):
        stock = Stock(jobs.directory, own_key())
        assert jobs.has_work() and jobs.backlog() and jobs.lanes()
        stock.refill(jobs, 1, (), Counter())
        [(job, _)] = stock.offers.values()
        stock.keep_only(())
        with jobs.transaction():
            jobs.end([job], Result(State.FAILED, 1.0))

    def clean(jobs):
        with jobs.transaction():
            jobs.end(jobs.named([1]), Result(State.FAILED, 1.0))
        jobs.forget(jobs.in_state(*ENDED))
        assert not jobs.in_state(*ENDED)

    costs = []
    for size in (20, 200):
        directory = Directory(tmp_path / f"batch/{size}")
        with store.opened(directory, create=True) as jobs:
            jobs._database.run("PRAGMA synchronous = OFF")
            first = submit(jobs)
            with jobs.transaction():
                jobs.set_state(jobs.named([first]), State.HELD)
            for number in range(first, size):
                submit(jobs, [number])
            jobs.submit(Submission([[b"true"]] * size, b"/", Options()), CONTEXT)
        costs.append((steps_to(run_one, directory), steps_to(clean, directory) / size))
    for small, large in zip(*costs, strict=True):
        assert large < 1.2 * small


def read(content):
    return [argv[-1] for argv in job_file.commands(io.BytesIO(content), "jobs")]


@given(
    scripts=st.lists(st.from_regex(rb"\A[a-z][^\0\r\n]{0,9}\Z"), min_size=1, max_size=5),
    mark=st.sampled_from([b"", b"\xef\xbb\xbf"]),
    ending=st.sampled_from([b"\n", b"\r\n"]),
    filler=st.lists(st.sampled_from([b"", b" \t", b"# note", b"  #"]), max_size=2),
    is_ended=st.booleans(),
)
def test_an_untidy_file_reads_like_a_clean_one(scripts, mark, ending, filler, is_ended):
    rows = [row for script in scripts for row in (*filler, script)]
    assert read(mark + ending.join(rows) + ending * is_ended) == scripts


@pytest.mark.parametrize(
    ("line", "program"),
    [
        ("./train --seed 1 > out 2>&1", "train"),
        ("  python3.12 a.py | gzip", "python3.12"),
        ("A=1 B='x y' C= nice \"$HOME/my bin/g++\" a.c", "g++"),
        ("cd 'a;b' && source env/bin/activate; echo go >&2; time train>out", "train"),
        ("(mkdir -p out && exec train)", "train"),
        ("n=3; 'train' $n", "train"),
        ("echo done; # a note", "echo"),
        ("echo x | wc", "echo"),
        ("nice -n 5 train", "nice"),
        ("for n in 1 2; do train; done", "sh"),
        ("$PROGRAM a", "sh"),
        ("A=$(date) train", "sh"),
        ("f() { train; }; f", "sh"),
        ("2>err train", "sh"),
        ("[ -e x ] || train", "sh"),
        ("'train", "sh"),
    ],
)
def test_a_line_is_known_by_its_first_program(line, program):
    assert job_file.program(line.encode()) == program.encode()


@given(st.lists(st.sampled_from([*"a/;& ()'\"\\=$\udcff", "cd ", "env ", "A="]), max_size=12))
def test_any_line_has_a_name(parts):
    name = job_file.program(os.fsencode("".join(parts)))
    assert name and b"/" not in name


def test_a_file_of_many_programs_has_few_lanes(directory):
    commands = [[b"/bin/sh", b"-c", b"./job%d" % n] for n in range(100)]
    with store.opened(directory, create=True) as jobs:
        jobs.submit(Submission(commands, b"/", Options(has_lines=True)), CONTEXT)
        programs = [lane.program for lane, _ in jobs.lanes()]
    assert programs == [*(f"job{n}" for n in range(MOST_LANES)), ""]


def test_a_lone_carriage_return_does_not_split_a_line():
    assert read(b"printf 'a\rb'\r\n# no\rrm x\n") == [b"printf 'a\rb'"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("true\n".encode("utf-16"), "UTF-16 .* UTF-8"),
        (b"\n" + b"x" * 2**17, "line 2 .* 128 KiB"),
        (b"true\rfalse\r", "CR alone"),
    ],
    ids=["UTF-16", "long line", "classic Mac"],
)
def test_a_line_that_cannot_be_a_command_is_refused(content, cause):
    with pytest.raises(Problem, match=cause):
        read(content)
