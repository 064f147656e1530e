import pytest

from tests.batch.conftest import queue  # noqa: F401
from tests.machine import ROOMY, lines, until

BARRIER = ": > $1; until [ -e 0 -a -e 1 -a -e 2 -a -e 3 ]; do :; done"


@pytest.mark.parametrize("variable", ["PMIX_RANK", "LOCAL_RANK"])
def test_ranks_that_spin_for_each_other_finish(machine, variable):
    machine.allow_freezing()
    machine.start_daemon(limit=1)
    rank = f"""{variable}=$n sh -c 'governor run sh -c "$0" sh $1; :' "$0" $n"""
    machine.run("sh", "-c", f"for n in 0 1 2 3; do {rank} & done; wait", BARRIER)


@pytest.mark.parametrize(
    ("need", "limit", "wait"),
    [
        ("--cpus=2", 2, "governor submit --follow {}"),
        ("--cpus=2", 2, "governor wait $(governor submit {})"),
        ("--memory=999T", ROOMY, "governor log --follow $(governor submit {})"),
    ],
)
def test_a_batch_job_lends_to_the_job_that_it_waits_for(plain, queue, need, limit, wait):  # noqa: F811
    plain.start_daemon(limit=limit)
    inner = f"{need} sh -c 'echo inner >> log'"
    queue("wait", queue.submit(f"{wait.format(inner)} && echo outer >> log", need))
    assert lines(plain.log) == ["inner", "outer"]


def test_the_jobs_that_a_sweep_waits_for_pass_the_rest_of_it(plain, queue):  # noqa: F811
    plain.start_daemon(limit=1)
    script = "echo outer >> log; governor submit --follow sh -c 'echo inner >> log'"
    queue.submit(script, "--cpus=1", "--array=1-50")
    until(lambda: "inner" in lines(plain.log))
    assert lines(plain.log).index("inner") < 10
