import os
import shutil
import signal

from governor.core.job import State
from governor.freezer import Freezer
from governor.jobs.job_processes import JobProcesses
from governor.jobs.registry import Registry
from governor.linux import proc
from tests.jobs.conftest import FakeGuardian, eventually
from tests.machine import is_stopped


async def test_a_freeze_is_recorded_before_it_is_made_and_a_thaw_after(bench, monkeypatch):
    job = bench.start()
    steps = []
    send = proc.send

    def spy(pid, start, *numbers):
        steps.append((numbers[0], bench.recorded()[pid], job in bench.guardian.noted))
        send(pid, start, *numbers)

    monkeypatch.setattr(proc, "send", spy)
    bench.registry.preempt(job, "for the test")
    await eventually(lambda: is_stopped(job.pid))
    bench.registry.admit(job, "for the test")
    assert steps == [(signal.SIGSTOP, State.FROZEN, True), (signal.SIGCONT, State.FROZEN, True)]
    assert (bench.recorded(), bench.guardian.noted) == ({job.pid: State.RUNNING}, set())


async def test_a_job_whose_record_cannot_be_written_keeps_running(bench):
    job = bench.start()
    shutil.rmtree(bench.spool.jobs)
    assert not bench.registry.hold(job)
    assert (job.state, job.preemptible) == (State.RUNNING, False)
    assert not proc.pending_signals(job.pid) and not is_stopped(job.pid)


async def test_an_exit_ends_the_job_once_and_removes_its_record(bench):
    ended = []
    bench.registry.before_end = ended.append
    job = bench.start()
    bench.registry.hold(job)
    os.kill(job.pid, signal.SIGKILL)
    await eventually(lambda: ended)
    bench.registry.finish(job)
    assert ended == [job]
    assert not (bench.recorded() or bench.registry.paused or bench.registry.per_user[job.uid])


async def test_a_hold_undoes_a_pin(bench):
    job = bench.start()
    bench.registry.admit(job, "for the test", pin=True)
    assert job.pinned
    assert bench.registry.hold(job)
    assert (job.state, job.pinned, bench.registry.running) == (State.HELD, False, set())


async def test_a_held_job_that_is_removed_gets_its_signal(bench):
    job = bench.start()
    bench.registry.hold(job)
    bench.registry.remove(job)
    await eventually(lambda: job not in bench.registry)
    assert bench.children[job.pid].wait() == -signal.SIGTERM


async def test_a_new_registry_restores_live_jobs_and_drops_the_rest(bench):
    held, dead = bench.start(), bench.start()
    bench.registry.hold(held)
    await bench.registry.close()
    bench.children[dead.pid].kill()
    bench.children[dead.pid].wait()
    successor = Registry(bench.spool, Freezer(JobProcesses()), FakeGuardian())
    for _, _, job in list(bench.spool.records()):
        successor.restore(job)
    assert bench.recorded() == {held.pid: State.HELD}
    await eventually(lambda: is_stopped(held.pid))
    successor.admit(successor.jobs[held.pid], "for the test")
    assert not is_stopped(held.pid)


async def test_inner_jobs_are_found_at_any_depth(bench):
    outer, _ = bench.start(), bench.start()
    middle = bench.start(outer=outer.pid, seniority=outer.seniority)
    inner = bench.start(outer=middle.pid, seniority=outer.seniority)
    assert bench.registry.with_inner([outer]) == [outer, middle, inner]


async def test_a_stop_that_is_slow_to_take_effect_is_not_sent_twice(bench, monkeypatch):
    """The second could stay pending, pass for the user's, and leave the job stopped for good."""
    job, sent = bench.start(), []
    monkeypatch.setattr(proc, "send", lambda pid, start, *numbers: sent.extend(numbers))
    monkeypatch.setattr(proc, "pending_signals", lambda pid: sum(map(proc.bit, set(sent))))
    bench.registry.preempt(job, "for the test")
    bench.registry.freeze(job)
    assert sent == [signal.SIGSTOP]
