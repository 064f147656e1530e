"""`--after-each`, jobs that replace others, and `--max-fails`."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor.batch.store import store
from governor.batch.store.directory import Directory
from governor.batch.store.job import ENDED, UNSUCCESSFUL, Options, Result, State, Submission
from tests.batch.conftest import GATE
from tests.batch.test_store import CONTEXT, end_or_retry, ready, steps_to
from tests.machine import lines, until


def test_a_failed_sample_skips_only_its_own_later_stages_until_it_is_retried(plain, queue):
    plain.start_daemon()
    first = f"test {{}} != c || {GATE}; test {{}} != b -o -e fixed"
    queue.submit(first, "--name", "one", "--array", "a,b,c")
    queue.submit("echo 2{} >> log", "--name", "two", "--after-each", "one", "--array", "c,b,a")
    queue.submit("echo 3{} >> log", "--name", "three", "--after-each", "two", "--array", "a,b,c")
    queue("wait", "b7")
    assert lines(plain.log) == ["2a", "3a"]
    assert queue.listed()["b4"]["reason"] == "it comes after b3"
    queue.open_gate()
    queue("wait", status=1)
    skipped = {k: job["reason"] for k, job in queue.ended().items() if job["outcome"] == "skipped"}
    assert skipped == {"b5": "b2 did not succeed", "b8": "b5 did not succeed"}
    assert "kept b1-b3" in queue.refusal("clean", "one")
    (plain.work / "fixed").touch()
    queue("retry", "--failed")
    queue("wait")
    assert lines(plain.log) == ["2a", "3a", "2c", "3c", "2b", "3b"]
    assert "deleted 9 jobs" in queue("clean")


def test_stages_are_paired_by_the_arrays_that_they_share(queue):
    queue.submit("test {lr} = 1", "--name", "data", "--array", "lr=1,2")
    grid = "--array", "seed=1,2", "--array", "lr=1,2"
    queue.submit(": {lr} {seed}", "--name", "train", "--after-each", "data", *grid)
    queue.submit(": {lr}", "--after-each", "train", "--array", "lr=1,2")
    queue("wait", status=1)
    assert {k for k, each in queue.outcomes().items() if each == "skipped"} == {"b4", "b6", "b8"}
    later = "submit", "--after-each", "data", "--array"
    assert "has lr=3" in queue.refusal(*later, "lr=2,3", "echo", "{lr}", status=2)
    assert "same name" in queue.refusal(*later, "1,2", "echo", "{}", status=2)


@settings(max_examples=40)
@given(st.data())
def test_a_paired_job_is_ready_or_skipped_exactly_as_the_jobs_before_it_say(data):
    values = [{b"": b"%d" % n} for n in range(3)]
    with (
        tempfile.TemporaryDirectory() as scratch,
        store.opened(Directory(Path(scratch, "batch/host")), create=True) as jobs,
    ):
        needs, stages = {}, {}
        for action in "s" + data.draw(st.text("ssffxxr", max_size=25)):
            if action == "s":
                some = (
                    st.lists(st.sampled_from(sorted(stages)), max_size=2) if stages else st.just([])
                )
                each, whole, name = data.draw(some), data.draw(some)[:1], f"s{len(stages)}"
                wanted = Submission([[b"x"]] * 3, b"/", Options(name), values, whole, (), each)
                stages[name] = jobs.submit(wanted, CONTEXT)
                for at, number in enumerate(stages[name]):
                    needs[number] = [stages[s][at] for s in each] + [
                        n for s in whole for n in stages[s]
                    ]
            else:
                end_or_retry(jobs, action, data)

            states = {job.number: job.state for job in jobs.named(needs)}
            due = {job.number for job in ready(jobs)}
            for number, before in needs.items():
                earlier = {states[each] for each in before}
                assert (states[number] is State.SKIPPED) == bool(earlier & set(UNSUCCESSFUL))
                is_ready = states[number] is State.QUEUED and earlier <= {State.FINISHED}
                assert (number in due) == is_ready
        assert jobs.with_dependents([1]) >= {n for n in needs if 1 in needs[n]}
        deleted = set(jobs.forget(jobs.in_state(*ENDED)))
        assert all(deleted.isdisjoint(needs[number]) for number in needs.keys() - deleted)


def test_a_job_that_was_submitted_again_no_longer_counts(plain, queue):
    queue.submit("test -e fixed", "--name", "one")
    queue.submit("echo old >> log", "--name", "two", "--after", "one")
    queue("wait", status=1)
    (plain.work / "fixed").touch()
    queue.submit("test -e fixed", "--name", "one")
    queue("wait", queue.submit("echo new >> log", "--after", "one"), "one")
    assert "failed" not in queue("queue") and "queued 0 jobs" in queue("retry", "--failed", "one")
    assert queue.ended()["b1"]["replaced_by"] == "b3" and "replaced by b3" in queue(
        "history", "one"
    )
    queue("wait", "b1", status=1)
    assert lines(plain.log) == ["new"]
    queue("retry", "two")
    queue("wait")
    assert lines(plain.log) == ["new", "old"]
    assert "b1-b4" in queue("clean", "one", "two", "b4")


@pytest.mark.parametrize("difference", ["name", "directory", "command", "values", "time"])
def test_a_job_is_replaced_only_by_its_like_and_only_once_it_has_ended(plain, queue, difference):
    script, flags = (
        f"test $GOVERNOR_JOB != b1 || {{ {GATE}; false; }}",
        ["--name", "one", "--array", "1"],
    )
    queue.submit(script, *flags)
    if difference != "time":
        queue.open_gate()
        queue("wait", status=1)
    flags[1] += "x" * (difference == "name")
    flags[3] += "0" * (difference == "values")
    place = {"cwd": plain.directory} if difference == "directory" else {}
    queue.submit(script + ";" * (difference == "command"), *flags, **place)
    queue.open_gate()
    assert "b1 failed" in queue.refusal("wait", "one")


@pytest.mark.parametrize("work", [":", "sleep 0.05"], ids=["brief", "lasting"])
@pytest.mark.parametrize("name", [(), ("--name", "sweep")], ids=["unnamed", "named"])
def test_after_max_fails_the_rest_is_skipped_until_a_retry(plain, queue, work, name):
    plain.start_daemon(limit=1)
    script = f"echo {{}} >> log; {work}; test {{}} -le 2 -o -e fixed"
    queue.submit(script, "--array", "1-30", "--max-fails", 3, "--cpus", 1, *name)
    queue.submit("echo after >> log", "--after", "b30")
    queue("wait", queue.submit("true"))
    queue("wait", status=1)
    assert lines(plain.log) == [*"12345"]
    assert queue.ended()["b6"]["reason"] == "--max-fails 3 was reached"
    (plain.work / "fixed").touch()
    queue("retry", "--failed")
    queue("wait")
    assert sorted(lines(plain.log)[5:]) == sorted([*map(str, range(3, 31)), "after"])


def test_max_fails_counts_no_earlier_failure_and_no_try_but_the_last(plain, queue):
    queue("wait", queue.submit("false", "--name", "sweep"), status=1)
    flags = "--name", "sweep", "--at-once", 1, "--retries", 1, "--max-fails", 2
    queue.submit("echo {} >> log; false", "--array", "1-5", *flags)
    queue("wait", status=1)
    assert lines(plain.log) == [*"1122"]
    assert [queue.ended()[f"b{n}"]["tries"] for n in (1, 2, 4)] == [1, 2, 0]


def test_the_end_of_an_earlier_job_does_not_bring_back_what_max_fails_has_skipped(plain, queue):
    plain.start_daemon()
    queue.submit(f"test {{}} = 1 || {GATE}", "--name", "one", "--array", "1-2")
    queue.submit("echo {} >> log; false", "--after-each", "one", "--array", "1-2", "--max-fails", 1)
    until(lambda: queue.outcomes().get("b4") == "skipped")
    queue.open_gate()
    queue("wait", status=1)
    assert lines(plain.log) == ["1"]


def test_the_cost_of_an_end_does_not_grow_with_the_stages_after_it(tmp_path):
    def end_two(jobs):
        with jobs.transaction():
            jobs.end(jobs.named([1]), Result(State.FINISHED, 1.0))
            jobs.end(jobs.named([2]), Result(State.FAILED, 1.0))

    steps = []
    for count in (10, 1000):
        directory = Directory(tmp_path / f"{count}/batch/host")
        stage = Submission(
            [[b"x"]] * count, b"/", Options(), [{b"": b"%d" % n} for n in range(count)]
        )
        with store.opened(directory, create=True) as jobs:
            jobs.submit(stage._replace(options=Options("one")), CONTEXT)
            jobs.submit(stage._replace(after_each=["one"]), CONTEXT)
            jobs.submit(stage._replace(after_any=["one"]), CONTEXT)
        steps.append(steps_to(end_two, directory))
    assert steps[1] < 1.5 * steps[0]


def test_a_failure_counts_again_if_its_replacement_is_removed(queue):
    queue("wait", queue.submit("false", "--name", "one"), status=1)
    queue("rm", queue.submit("false", "--name", "one", "--at", "+1h"))
    assert "b1 failed" in queue.refusal("wait", "one")


def test_a_job_waits_for_every_job_of_the_group_that_has_its_values(plain, queue):
    plain.start_daemon()
    for script in (GATE, "true", "false"):
        queue.submit(
            script, "--name", "one", "--array", "a", *["--at", "+1h"] * (script == "false")
        )
    queue("rm", "b3")
    queue("wait", "b2")
    queue.submit("true", "--after-each", "one", "--array", "a")
    assert queue.listed()["b4"]["reason"] == "it comes after b1"
    queue.open_gate()
    queue("wait", "b4")


def test_retry_brings_back_what_a_replaced_job_had_skipped(plain, queue):
    script, one = "test {} != 2 -o -e fixed", ("--name", "one", "--at-once", 1)
    queue.submit(script, *one, "--array", "1-3", "--max-fails", 1)
    queue.submit("echo {} >> log", "--after-each", "one", "--array", "1-3")
    queue.submit("echo mail >> log", "--name", "one", "--after-any", "one")
    queue("wait", status=1)
    assert sorted(lines(plain.log)) == ["1", "mail"]
    queue("wait", queue.submit(script, *one, "--array", "2"), status=1)
    (plain.work / "fixed").touch()
    queue("wait", queue.submit(script, *one, "--array", "2"))
    queue("retry", "--failed")
    queue("wait")
    assert sorted(lines(plain.log)) == [*"123", "mail"]
