"""A job runs as its own `submit` would have run it, whichever came first."""

import os

import psutil
import pytest

from tests.batch.conftest import GATE, Queue
from tests.batch.test_crashes import kill_all
from tests.conftest import need_programs, need_root
from tests.machine import ROOMY, lines, until

REPORT = (
    "ulimit -Hf; ulimit -Sf; ulimit -Hn; nice; ionice; chrt -p 0 | cut -d: -f2; id -G;"
    " grep NoNewPrivs /proc/self/status; readlink /proc/self/ns/net /proc/self/ns/user"
)
RESTRICTED = (
    *("prlimit", "--fsize=9000000:10000000", "--nofile=200", "nice", "-n", "3"),
    *("ionice", "-c2", "-n6", "chrt", "--batch", "0", "setpriv", "--no-new-privs"),
)
SANDBOXED = ("unshare", "--user", "--map-current-user", "--net")


@pytest.fixture
def own(plain, users):
    need_programs("prlimit", "ionice", "chrt", "setpriv", "unshare")
    return Queue(plain, users[0])


def run(queue, *argv):
    return queue.machine.run(*argv, **queue.options).stdout


def submit(queue, prefix, script, *flags):
    """Return the job's id, and what its script prints when it is run directly."""
    both = '(eval "$0") > direct; governor submit "$@" sh -c "$0"'
    id_ = run(queue, *prefix, "sh", "-c", both, script, *flags).strip()
    return id_, (queue.machine.work / "direct").read_text()


def end_runners(queue):
    until(lambda: not queue.directory.posts(), "the runners to end")


@pytest.mark.parametrize("first", [(), RESTRICTED, SANDBOXED], ids=["plain", "limits", "sandbox"])
def test_each_job_inherits_from_its_own_submit(plain, own, first):
    plain.start_daemon(config="nice = 0")
    run(own, *first, "governor", "submit", "sh", "-c", GATE)
    expected = dict(submit(own, prefix, REPORT) for prefix in ((), RESTRICTED, SANDBOXED))
    own("wait", *expected)
    assert {id_: own("log", id_) for id_ in expected} == expected
    assert len(set(expected.values())) == 3


def test_jobs_of_different_runners_start_in_order(plain, own):
    plain.start_daemon(limit=0, config="[[rule]]\nprogram = 'sh'\nat_once = 1")
    for n in range(8):
        run(own, "nice", "-n", n % 2, "governor", "submit", "sh", "-c", f"echo {n} >> log")
        until(lambda n=n: len(own.runners()) > n % 2)
    plain.ask("set", limit=ROOMY)
    own("wait")
    assert lines(plain.log) == list("01234567")


def test_a_restricted_daemon_gives_way_to_a_free_one_and_keeps_its_jobs_and_limit(plain, queue):
    need_programs("prlimit", "ionice", "chrt", "setpriv")
    run(queue, *RESTRICTED, "governor", "submit", "sh", "-c", GATE)
    pid, restricted = queue.pid("b1", "running"), plain.ask("status")["pid"]
    queue("ctl", "set", "-L", 0)
    queue.submit("true")
    queue.pid("b2", "queued")
    status = plain.ask("status")
    daemon = psutil.Process(status["pid"])
    assert daemon.pid != restricted and status["limit"] == 0 and plain.state(pid) == "running"
    assert os.sched_getscheduler(daemon.pid) == os.sched_getscheduler(0)
    assert daemon.rlimit(psutil.RLIMIT_FSIZE)[1] == psutil.Process().rlimit(psutil.RLIMIT_FSIZE)[1]


def test_a_job_that_outlives_its_runner_keeps_its_limits_but_never_leaves_its_sandbox(plain, own):
    plain.start_daemon(config="nice = 0")
    own.submit(GATE)
    limited, expected = submit(own, RESTRICTED, REPORT, "--after", "b1")
    sandboxed, _ = submit(own, SANDBOXED, REPORT, "--after", "b1")
    until(lambda: len(own.runners()) == 3)
    # An idle supervisor would start another runner, in the same sandbox.
    busy, runners = psutil.Process(own.pid("b1", "running")).ppid(), own.runners()
    until(lambda: all(psutil.Process(pid).children() for pid in runners))
    idle = {child.pid for pid in runners for child in psutil.Process(pid).children()} - {busy}
    kill_all([*idle, *runners])
    own.open_gate()
    own("wait", limited)
    assert own("log", limited) == expected
    assert "namespace of its submission has gone" in own.refusal("wait", sandboxed, status=125)
    own("retry", sandboxed)
    own("wait", sandboxed)


def test_a_restricted_runner_leaves_the_jobs_of_a_free_one_alone(plain, own):
    plain.start_daemon(limit=0, config="nice = 0")
    id_, expected = submit(own, (), REPORT)
    own("ctl", "freeze", id_)
    end_runners(own)
    plain.ask("set", limit=ROOMY)
    run(own, *RESTRICTED, "governor", "ctl", "thaw", id_)
    until(lambda: "that the jobs should not have" in own.directory.obstacle())
    own("wait")
    assert own("log", id_) == expected


def test_a_submit_from_another_pid_namespace_is_refused_with_the_cause(plain, queue):
    need_root()
    need_programs("unshare")
    queue.submit(GATE)
    command = ("unshare", "--pid", "--fork", "--mount-proc", "governor", "submit", "true")
    assert "another pid namespace" in plain.run(*command, status=1).stderr


def test_a_job_has_the_cgroup_limits_of_its_submission_or_fails(plain, queue, memory_cgroup):
    small = memory_cgroup(500)
    plain.start_daemon()
    queue.submit(f"cat /proc/self/cgroup; {GATE}", cgroups=[small])
    queue.submit("true", "--after", "b1", cgroups=[small])
    queue.submit("cat /proc/self/cgroup")
    queue("wait", "b3")
    until(lambda: small.name in queue("log", "b1"))
    assert small.name not in queue("log", "b3")

    queue("ctl", "freeze", "b2")
    queue.open_gate()
    end_runners(queue)
    queue("ctl", "thaw", "b2")
    assert "cannot be kept under" in queue.refusal("wait", "b2", status=125)
    queue("retry", "b2")
    queue("wait", "b2")
