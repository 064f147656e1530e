"""What a batch job keeps while it sleeps, with real processes."""

import pytest

from tests.machine import ROOMY, lines, until

ASLEEP = "echo began >> log; exec sleep 999"


def after_sleeping(queue, id_, seconds):
    """Return the queue once a job has slept for this long."""
    until(lambda: lines(queue.machine.log), "the job to begin")
    began = queue.listed()[id_]["ran"]
    until(lambda: queue.listed()[id_]["ran"] > began + seconds, "the job to have slept")
    return queue.listed()


def test_a_batch_job_that_has_yet_to_compute_keeps_its_cpu(queue):
    queue.machine.start_daemon(limit=1)
    first, second = queue.submit_lines(ASLEEP, ASLEEP)
    listed = after_sleeping(queue, first, 1)
    if listed[first]["ran"] < 30:  # on a very slow machine it has rightly given the CPU up
        assert (listed[first]["load"], listed[second]["state"]) == (1, "queued")
    queue("rm", first)
    queue.pid(second, "running")


@pytest.mark.parametrize(
    ("need", "limit", "seconds", "reason"),
    [("--cpus=2", 2, 1, "needs 2 CPUs"), ("--memory=999T", ROOMY, 9, "of memory")],
    ids=["cpus", "memory, for longer than a job waits for an idle one"],
)
def test_stated_needs_hold_while_it_sleeps_but_not_against_jobs_inside_it(
    queue, need, limit, seconds, reason
):
    queue.machine.start_daemon(limit=limit)
    first = queue.submit(f"governor run {need} true && {ASLEEP}", need)
    second = queue.submit(ASLEEP, need)
    queue.pid(second, "queued")
    assert reason in after_sleeping(queue, first, seconds)[second]["reason"]
    queue("rm", first)
    queue.pid(second, "running")
