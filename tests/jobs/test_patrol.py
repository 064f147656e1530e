import os
import signal
import subprocess

import pytest

from governor.core.job import State
from governor.jobs.patrol import Patrol
from tests.jobs.conftest import eventually
from tests.machine import BURN, is_stopped, lines


async def frozen(bench, *script):
    patrol = Patrol(bench.registry, bench.guardian, lambda: None)
    bench.registry.observers.append(patrol)
    job = bench.start(*script)
    bench.registry.preempt(job, "for the test")
    await eventually(lambda: bench.registry.freezer.is_frozen(job))
    return patrol, job


async def test_a_frozen_job_runs_its_handler_and_is_frozen_again(bench):
    patrol, job = await frozen(bench, f"trap 'echo handled > log' USR1; echo; {BURN}")
    os.kill(job.pid, signal.SIGUSR1)
    patrol.round()
    await eventually(lambda: lines(bench.directory / "log") and is_stopped(job.pid))
    assert job.state is State.FROZEN


@pytest.mark.parametrize("number", [signal.SIGCHLD, signal.SIGWINCH, signal.SIGALRM])
async def test_a_routine_signal_waits_for_the_jobs_turn(bench, number):
    patrol, job = await frozen(bench, f"trap : {number.value}; echo; {BURN}")
    os.kill(job.pid, number)
    patrol.round()
    assert is_stopped(job.pid)


async def test_a_job_that_someone_else_continued_is_frozen_again(bench):
    patrol, job = await frozen(bench)
    os.kill(job.pid, signal.SIGCONT)
    assert not is_stopped(job.pid)
    patrol.round()
    await eventually(lambda: is_stopped(job.pid))


async def test_a_frozen_job_is_thawed_when_something_waits_for_its_lock(bench):
    _, job = await frozen(bench, "exec 9> lock; flock 9; echo; exec sleep 1000")
    waiter = subprocess.Popen(["flock", "lock", "true"], cwd=bench.directory)
    try:
        await eventually(lambda: job.state is State.RUNNING)
    finally:
        waiter.kill()
        waiter.wait()
    assert "holds a lock" in job.reason


async def test_the_rounds_and_the_guardians_alarm_stop_when_no_job_waits(bench):
    patrol, job = await frozen(bench)
    patrol.round()
    assert patrol.timer.is_set and bench.guardian.pulse.armed
    bench.registry.admit(job, "for the test")
    patrol.round()
    assert not (patrol.timer.is_set or bench.guardian.pulse.armed)
